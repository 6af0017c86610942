"""A model with its class names and preprocessing."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, overload

import keras
import numpy as np
from PIL import Image

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.config.model import ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.stored import Precision
from keras_resnet.console import note, tracked
from keras_resnet.data.batches import Batches
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoding import ImageSource, from_pillow, full_size, load_pixels
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.readers.arrays import as_pixels
from keras_resnet.data.views import centre_view, to_8_bit
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.familiarity import Familiarity
from keras_resnet.inference.inputs import OneOrMore, file_of, listed
from keras_resnet.inference.precision import Network, beside_float32, in_float32, use_bfloat16
from keras_resnet.inference.predict import NOT_FINITE, answer, is_finite
from keras_resnet.models.heads import FEATURES
from keras_resnet.runs import Run
from keras_resnet.runtime.gpus import find_gpus
from keras_resnet.tasks import ImageLevel, require, task_of
from keras_resnet.tasks.base import Prediction

Item = TypeVar("Item")
Images = np.ndarray | Split | Batches | OneOrMore

# The most images and pixels in a batch. On a GPU that is 128 photos of 224 pixels.
CPU_BATCH, GPU_BATCH, FOLDED_BATCH = (256, 2**19), (1024, 128 * 224**2), (256, 16 * 224**2)
# Below this many pixels in a call, folding would take longer than it saves.
FOLDING_PAYS = 100 * 224**2


def batch_size(preprocessing: Preprocessing, limits: tuple[int, int] = CPU_BATCH) -> int:
    return max(1, min(limits[0], limits[1] // (preprocessing.height * preprocessing.width)))


def run_batch(model: keras.Model, images: np.ndarray, size: int) -> Any:
    """A short batch is padded, because a new shape would be traced or compiled again."""
    count = len(images)
    if count < size:
        images = np.pad(images, [(0, size - count)] + [(0, 0)] * (images.ndim - 1))
    # A model with declared inputs casts them on its device, so a quarter of the bytes go there.
    if images.dtype != np.uint8 or not getattr(model, "inputs", None):
        images = images.astype(np.float32)
    return keras.tree.map_structure(lambda rows: rows[:count], model.predict_on_batch(images))


def _one_ahead(batches: Iterator[list[Item]]) -> Iterator[list[Item]]:
    """Prepare the next batch while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, list[Item]())
        while batch := coming.result():
            coming = pool.submit(next, batches, list[Item]())
            yield batch


class Engine(NamedTuple):
    """How a known number of images is to be run."""

    network: Network
    batch_size: int
    # The same in float32, where the network is not.
    exact: Network | None = None
    # The same with one more column, which is 1 for an image that is unlike the training data. None if that is unknown.
    flagging: Network | None = None


class Classifier(ABC):
    precision: Precision = "float32"

    def __init__(self, interface: ModelInterface, run: Run | None = None) -> None:
        """`run` is the one that trained the model, where that is known."""
        interface.preprocessing.check_grey_or_colour()
        self.interface, self.run, self.task = interface.interface, run, task_of(interface)
        self.class_names, self.preprocessing = list(interface.class_names), interface.preprocessing
        self.batch_size, self._compared = batch_size(self.preprocessing), False

    def view(self, image: np.ndarray) -> np.ndarray:
        """What the model is given of a decoded image."""
        return centre_view(image, self.preprocessing)

    @abstractmethod
    def probabilities(self, views: list[np.ndarray]) -> np.ndarray: ...

    def engine(self, count: int) -> Engine:
        return Engine(self.probabilities, self.batch_size)

    def stream(
        self, read: Callable[[Item], ImageSource], items: Sequence[Item], *, flagged: bool = False
    ) -> Iterator[Any]:
        """Each item's answer, in order, or the reason that it has none. See `Engine.flagging` for `flagged`."""
        return self._answers(each_image, read, items, flagged)

    def finish(self, row: Any, size: tuple[int, int]) -> Any:
        """An image's answer, from its row of the network's output and its height and width."""
        return self.task.answer(row, size)

    def _answers(
        self,
        each: Callable[..., Iterator[Any]],
        read: Callable[[Any], ImageSource],
        items: Sequence[Any],
        flagged: bool,
    ) -> Iterator[Any]:
        sizes = {}

        def view(index: int) -> np.ndarray:
            pixels = load_pixels(source := read(items[index]), self.preprocessing.jpeg_dct)
            sizes[index] = full_size(source, pixels)
            return self.view(pixels)

        for index, row in enumerate(self._rows(each(view, range(len(items))), len(items), flagged)):
            if flagged and not isinstance(row, UnreadableImage) and not is_finite(row):
                row = UnreadableImage(NOT_FINITE)
            yield row if isinstance(row, UnreadableImage) else self.finish(row, sizes.pop(index))

    def _rows(self, views: Iterable[Any], count: int, flagged: bool = False) -> Iterator[np.ndarray | UnreadableImage]:
        def usable(batch: list[Any]) -> list[np.ndarray]:
            return [view for view in batch if not isinstance(view, UnreadableImage)]

        network, size, exact, flagging = self.engine(count)
        batches = _one_ahead(in_batches(views, size))
        if exact and not self._compared:
            first = list(itertools.islice(batches, 2))
            if sample := list(filter(None, map(usable, first))):
                note(beside_float32(self.task, network, exact, sample))
                self._compared = True
            batches = itertools.chain(first, batches)
        network = flagging if flagged and flagging else network
        for batch in batches:
            rows = iter(network(good) if (good := usable(batch)) else ())
            yield from (view if isinstance(view, UnreadableImage) else next(rows) for view in batch)

    @overload
    def predict(self, images: Images, *, labels: Literal[False] = False, verbose: int = 1) -> np.ndarray: ...
    @overload
    def predict(self, images: Images, *, labels: Literal[True], top: int = 5, verbose: int = 1) -> list[Prediction]: ...
    def predict(
        self, images: Images, *, labels: bool = False, top: int = 5, verbose: int = 1
    ) -> np.ndarray | list[Prediction]:
        """Probabilities of shape (N, classes) for pixels from 0 to 255, PIL images, files, folders or `data.val`.

        With `labels`, each image's line of `keras-resnet predict --json`: its "file", "labels" and "scores".
        Without it, a detector gives each image's `Boxes`, also those under its threshold.
        `verbose=0` hides the progress bar, as in Keras.
        """
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        return self.predict_all(images, "Predicting" if verbose else None, top if labels else None)

    def predict_all(self, images: Images, title: str | None, top: int | None = None) -> Any:
        """`predict` under a progress bar with this title. With `top`, it gives labels."""
        (items, read), labels = self._readable(images), top is not None
        indices, rows = range(len(items)), list[Any]()
        if isinstance(items, np.ndarray | Split) and _are_small_pixels(items):
            # Handing such an image to a thread takes longer than its view.
            stream = self._answers(map, read, indices, labels)
        else:
            stream = self.stream(read, indices, flagged=labels)
        names = items.names if isinstance(items, Split) else items
        for index, row in enumerate(tracked(title, stream, len(indices)) if title else stream):
            if isinstance(row, UnreadableImage):
                raise UnreadableImage(f"{names[index]}: {row}")
            rows.append(row if top is None else answer(file_of(names[index]), self.task, row, top)[0])
        return rows if labels else self.task.collect(rows)

    def embed(self, images: Images) -> np.ndarray:
        """What the last dense layer reads of each image, with shape (N, features). It takes what `predict` does."""
        require(self.task, ImageLevel, "embed")
        items = self._readable(images)[0]
        if not len(items):
            raise UserError("There are no images to embed.")
        return self.embedder.predict(items)

    def explain(self, images: Images) -> list[Image.Image]:
        """Each image under a Grad-CAM heat map for its predicted class. It takes what `predict` does."""
        from keras_resnet.inference.overlays import Overlays

        overlays, (items, read), dct = Overlays(self), self._readable(images), self.preprocessing.jpeg_dct
        return list(overlays.draw(overlays.prepared(load_pixels(read(index), dct)) for index in range(len(items))))

    @cached_property
    def embedder(self) -> "Classifier":
        """A classifier whose rows are features, in place of probabilities."""
        raise UserError("This classifier gives no embeddings.")

    def _readable(self, images: Images) -> tuple[Any, Callable[[int], ImageSource]]:
        """The images as a sequence, and how to read each."""
        if isinstance(images, Batches):
            (images,) = images.originals.splits.values()
        if not isinstance(images, np.ndarray | Split):
            images = listed(images)
        elif isinstance(images, np.ndarray) and images.dtype.kind not in "UO":
            # One picture in colour, which would otherwise read as grey images three pixels wide.
            images = self._checked(images[None] if images.ndim == 3 and images.shape[-1] == 3 else images, "The batch")
        return images, images.source if isinstance(images, Split) else lambda index: self._source(images[index])

    def _source(self, image: Any) -> ImageSource:
        if isinstance(image, str | os.PathLike):
            return Path(image)
        if isinstance(image, Image.Image):
            return from_pillow(image)
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 3 and image.shape[-1] in (1, 3):
            return image
        return self._checked(np.asarray(image)[None], "An image")[0]

    def _checked(self, batch: np.ndarray, name: str) -> np.ndarray:
        """A model that was trained on 16-bit files also takes their raw values."""
        ranged = self.preprocessing.pixel_range and batch.dtype == np.uint16
        return as_pixels(to_8_bit(batch, self.preprocessing.pixel_range) if ranged else batch, name)


def _are_small_pixels(images: np.ndarray | Split) -> bool:
    store = images.store if isinstance(images, Split) else images
    return isinstance(store, np.ndarray) and store.ndim == 4 and max(store.shape[1:3]) <= SMALL_IMAGE


class KerasClassifier(Classifier):
    """Runs the model as it is."""

    def __init__(self, model: keras.Model, interface: ModelInterface, run: Run | None = None) -> None:
        super().__init__(interface, run)
        self.model, self.on_gpu = model, bool(find_gpus())
        self.familiarity = Familiarity.read(run.folder) if run else None
        self.batch_size = batch_size(self.preprocessing, GPU_BATCH if self.on_gpu else CPU_BATCH)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self._run(self.model, 1, views)

    def engine(self, count: int) -> Engine:
        size = max(1, min(count, self.batch_size))
        flagging = partial(self._flagged, lambda views: self._run(self._with_features, size, views))
        return Engine(partial(self._run, self.model, size), size, flagging=flagging if self.familiarity else None)

    @cached_property
    def embedder(self) -> Classifier:
        from keras_resnet.inference.features import keras_embedder

        return keras_embedder(self)

    @cached_property
    def _with_features(self) -> keras.Model:
        both = keras.Model(self.model.input, [self.model.output, self.model.get_layer(FEATURES).output])
        both.jit_compile = self.model.jit_compile
        return both

    def _flagged(self, both: Callable[[list[np.ndarray]], Any], views: list[np.ndarray]) -> np.ndarray:
        assert self.familiarity
        probabilities, features = both(views)
        return np.column_stack([probabilities, self.familiarity.unfamiliar(features)])

    def folding_pays(self, count: int) -> bool:
        many = count * self.preprocessing.height * self.preprocessing.width >= FOLDING_PAYS
        # On JAX and on a GPU, XLA fuses batch norm by itself.
        return many and keras.backend.backend() == "tensorflow" and not self.on_gpu

    def folded(self, precision: Precision, *, with_exact: bool = False) -> Engine:
        from keras_resnet.inference.graph.bfloat16 import in_bfloat16
        from keras_resnet.inference.graph.frozen import freeze
        from keras_resnet.inference.graph.winograd import with_winograd

        with in_float32(self.model):
            frozen = freeze(self.model, self.preprocessing.shape)
        size = batch_size(self.preprocessing, FOLDED_BATCH)
        both = (with_winograd if precision == "float32" else in_bfloat16)(frozen).runner()
        exact = with_winograd(frozen).network() if with_exact and precision != "float32" else None
        return Engine(
            lambda views: both(views)[0], size, exact, partial(self._flagged, both) if self.familiarity else None
        )

    def _run(self, model: keras.Model, size: int, views: list[np.ndarray]) -> np.ndarray:
        size = max(size, len(views))
        # XLA compiles each shape, so calls with few images share the powers of two.
        if model.jit_compile and size < self.batch_size:
            size = min(self.batch_size, 1 << (size - 1).bit_length())
        return run_batch(model, np.stack(views), size)


class LoadedClassifier(KerasClassifier):
    """Folds the model for each call with many images, so that it follows any change to the model's weights."""

    def __init__(self, model: keras.Model, interface: ModelInterface, run: Run | None, precision: Precision) -> None:
        super().__init__(model, interface, run)
        self.precision = precision
        if precision == "bfloat16":
            use_bfloat16(model)

    def engine(self, count: int) -> Engine:
        if self.folding_pays(count):
            return self.folded(self.precision, with_exact=not self._compared)
        engine = super().engine(count)
        if self.precision == "float32" or self._compared:
            return engine
        # The same layers, with a compiled function of their own.
        twin = keras.Model(self.model.input, self.model.output)

        def exact(views: list[np.ndarray]) -> np.ndarray:
            with in_float32(twin):
                return self._run(twin, engine.batch_size, views)

        return engine._replace(exact=exact)
