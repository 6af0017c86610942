"""A model with its task and preprocessing, over any runtime."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar, overload

import keras
import numpy as np
from PIL import Image

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.config.model import ModelInterface
from keras_resnet.console import note, tracked
from keras_resnet.data.batches import Batches
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoding import ImageSource, from_pillow, full_size, load_pixels
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.readers.arrays import as_pixels
from keras_resnet.data.readers.paths import files_under, is_image
from keras_resnet.data.readers.streams import is_stream
from keras_resnet.data.views import to_8_bit
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.activation import Activation
from keras_resnet.inference.explain import HeatMaps
from keras_resnet.inference.keras_runtime import KerasRuntime
from keras_resnet.inference.predictions import NOT_FINITE, Result, Row, result_of
from keras_resnet.inference.runtimes import FEATURES, OK, OUTPUT, Network, Runtime
from keras_resnet.models.introspection import last_dense
from keras_resnet.runs import Run
from keras_resnet.tasks import Classify, ImageLevel, require, task_of
from keras_resnet.tasks.base import UNFAMILIAR, Prediction

Item = TypeVar("Item")
Images = np.ndarray | Split | Batches | str | os.PathLike[str] | Image.Image | Sequence[Any]

# bfloat16 moves a calibrated logit by far less than this.
ROUNDING_MARGIN = 0.2


class OwnModel(NamedTuple):
    """The user's Keras model, what is applied to its output, and whether its classes have names."""

    model: keras.Model
    activation: Activation
    named: bool


class Predictor:
    def __init__(
        self, runtime: Runtime, interface: ModelInterface, run: Run | None = None, own: OwnModel | None = None
    ) -> None:
        """`run` is the one that trained the model, where that is known."""
        interface.preprocessing.check_grey_or_colour()
        self.runtime, self.interface, self.run, self.own = runtime, interface.interface, run, own
        self.task, self.class_names = task_of(interface), list(interface.class_names)
        self.preprocessing, self.precision, self.view = interface.preprocessing, runtime.precision, runtime.view
        self._compared = False

    @classmethod
    def of(cls, model: keras.Model, interface: ModelInterface) -> Self:
        """For a model whose output is the task's already."""
        return cls(KerasRuntime(model, interface), interface)

    @property
    def model(self) -> keras.Model:
        if not isinstance(self.runtime, KerasRuntime):
            raise AttributeError("An export has no Keras model.")
        return self.runtime.model

    @overload
    def predict(self, images: Images, *, labels: Literal[False] = False, verbose: int = 1) -> np.ndarray: ...
    @overload
    def predict(self, images: Images, *, labels: Literal[True], top: int = 5, verbose: int = 1) -> list[Prediction]: ...
    def predict(
        self, images: Images, *, labels: bool = False, top: int = 5, verbose: int = 1
    ) -> np.ndarray | list[Prediction]:
        """An answer for each image, from pixels from 0 to 255, PIL images, files, folders or `data.val`.

        Probabilities have the shape (N, classes). A detector gives each image's `Boxes`, also those under its
        threshold. With `labels`, each image's line of `keras-resnet predict --json`, such as its "file", "labels"
        and "scores". `verbose=0` hides the progress bar, as in Keras.
        """
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        found = []
        for name, row in self.rows(images, UNFAMILIAR if labels else OUTPUT, "Predicting" if verbose else None):
            answer, file = row[self.task.output], os.fspath(name) if isinstance(name, str | os.PathLike) else None
            # An array can show its NaN, but labels and boxes would hide it.
            if not row[OK] and (labels or not isinstance(answer, np.ndarray)):
                raise UnreadableImage(f"{file or 'An image'}: {NOT_FINITE}")
            found.append(result_of(self.task, file, row, top).line if labels else answer)
        return found if labels else self.task.collect(found)

    def embed(self, images: Images) -> np.ndarray:
        """What the last dense layer reads of each image, with shape (N, features). It takes what `predict` does."""
        require(self.task, ImageLevel, "embed")
        if not (rows := [row for _, row in self.rows(images, FEATURES, "Computing embeddings")]):
            raise UserError("There are no images to embed.")
        if not all(row[OK] for row in rows):
            raise UserError(f"An image is too large for an export's `embed` signature, or {NOT_FINITE}.")
        return np.array([row[FEATURES] for row in rows])

    def explain(self, images: Images) -> list[Image.Image]:
        """Each image under a Grad-CAM heat map for its prediction. It takes what `predict` does."""
        maps, (items, read) = self.heat_maps(), self._readable(images)
        photos = (maps.prepare(load_pixels(read(index), self.preprocessing.jpeg_dct)) for index in range(len(items)))
        return [picture for batch in in_batches(photos, 16) for picture in maps.draw(batch)]

    def heat_maps(self) -> HeatMaps:
        task = require(self.task, ImageLevel, "Grad-CAM")
        if isinstance(self.runtime, KerasRuntime):
            return HeatMaps(self.runtime, task)
        if not self.run:
            raise UserError("Grad-CAM needs gradients, which an export lacks. Give the run or the Keras model.")
        return HeatMaps(KerasRuntime(self.run.load_model(), self.run.record.model), task)

    def results(self, files: Sequence[Path], top: int) -> Iterator[Result]:
        """A file that fails gives its error, and the others go on."""
        rows = self.stream(Path, files, UNFAMILIAR)
        return (result_of(self.task, file, row, top) for file, row in zip(files, rows, strict=True))

    def stream(
        self, read: Callable[[Item], ImageSource], items: Sequence[Item], wanted: str = OUTPUT, *, threads: bool = True
    ) -> Iterator[Row | UnreadableImage]:
        """Each item's named outputs, in order, or why it can't be read. `wanted` is as for `Runtime.network`.

        The answer has the name `task.output`. A runtime that lacks what is wanted fails here, before any is read.
        """
        network, count = self.runtime.network(len(items), wanted), len(items)

        def view_and_size(item: Item) -> tuple[np.ndarray, tuple[int, int]]:
            pixels = load_pixels(source := read(item), self.preprocessing.jpeg_dct)
            return self.view(pixels), full_size(source, pixels)

        def rows_of(images: list[Any]) -> Iterator[Row]:
            views = [view for view, _ in images]
            if wanted != FEATURES and not self._compared:
                self._compare_with_float32(network, count, views)
            outputs = network(views)
            numbers = (rows.reshape(len(views), -1) for rows in outputs.values() if rows.dtype.kind == "f")
            ok = outputs.get(OK, np.True_) & np.all([np.isfinite(rows).all(1) for rows in numbers], axis=0)
            for index, (_, size) in enumerate(images):
                row = {name: rows[index] for name, rows in outputs.items()} | {OK: ok[index]}
                yield row if wanted == FEATURES else row | {self.task.output: self.runtime.answer(self.task, row, size)}

        def in_order() -> Iterator[Row | UnreadableImage]:
            images = each_image(view_and_size, items) if threads else map(view_and_size, items)
            for batch in _one_ahead(in_batches(images, self.runtime.batch_size(count))):
                rows = rows_of([image for image in batch if not isinstance(image, UnreadableImage)])
                yield from (image if isinstance(image, UnreadableImage) else next(rows) for image in batch)

        return in_order()

    def _compare_with_float32(self, network: Network, count: int, views: list[np.ndarray]) -> None:
        self._compared = True
        if not (exact := self.runtime.float32_network(count)):
            return
        outputs, milliseconds = [], []
        for run in network, exact:
            # The first call compiles.
            run(views)
            start = time.perf_counter()
            outputs.append(run(views)[OUTPUT])
            milliseconds.append(1000 * (time.perf_counter() - start) / len(views))
        same, gap = self.task.agreement(*outputs)
        note(
            f"bfloat16 takes {milliseconds[0]:.2f} ms an image (float32: {milliseconds[1]:.2f}). "
            f"Same prediction as float32 on {same:.1%} of the first batch, with outputs within {gap:.2g}."
        )

    def rows(self, images: Images, wanted: str, title: str | None) -> Iterator[tuple[Any, Row]]:
        """Each image's name, or else the image, with its outputs. One that can't be read is an error."""
        items, read = self._readable(images)
        names, store = (items.names, items.store) if isinstance(items, Split) else (items, items)
        # Handing a small image to a thread takes longer than its view.
        small = isinstance(store, np.ndarray) and store.ndim == 4 and max(store.shape[1:3]) <= SMALL_IMAGE
        rows = self.stream(read, range(len(items)), wanted, threads=not small)
        for name, row in zip(names, tracked(title, rows, len(items)) if title else rows, strict=True):
            if isinstance(row, UnreadableImage):
                raise UnreadableImage(f"{name}: {row}")
            yield name, row

    def _readable(self, images: Images) -> tuple[Any, Callable[[int], ImageSource]]:
        """The images as a sequence, and how to read each."""
        if isinstance(images, Batches):
            (images,) = images.originals.splits.values()
        if not isinstance(images, np.ndarray | Split):
            images = _listed(images)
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


def pooled_features(model: keras.Model, interface: ModelInterface, images: Split, *, bfloat16: bool) -> np.ndarray:
    """What a model in training gives its last Dense layer, NaN included. `bfloat16` applies where it is folded."""
    predictor = Predictor(KerasRuntime(model, interface, "bfloat16" if bfloat16 else "float32"), interface)
    return np.array([row[FEATURES] for _, row in predictor.rows(images, FEATURES, "Computing features")])


def predict_quickly(predictor: Predictor, images: Split) -> np.ndarray:
    """float32's score in less time: bfloat16 for all images, and float32 again where rounding could matter."""
    task, runtime = predictor.task, predictor.runtime
    if not (isinstance(task, Classify) and isinstance(runtime, KerasRuntime) and runtime.folds(len(images))):
        return predictor.predict(images)
    kernel, bias = last_dense(runtime.model).layer.get_weights()
    logits = pooled_features(runtime.model, predictor.interface, images, bfloat16=True) @ kernel + bias
    probabilities = task.activate(logits)
    decisions = task.decisions(probabilities)
    close = ~task.hits(task.activate(logits + np.where(decisions, -ROUNDING_MARGIN, ROUNDING_MARGIN)), decisions)
    if close.any():
        probabilities[close] = predictor.predict(images.take(close))
    return probabilities


def _one_ahead(batches: Iterator[list[Item]]) -> Iterator[list[Item]]:
    """Prepare the next batch while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, list[Item]())
        while batch := coming.result():
            coming = pool.submit(next, batches, list[Item]())
            yield batch


def _listed(images: Any) -> list[Any]:
    """One item for each image. A folder stands for the images under it, in sorted order."""
    found: list[Any] = []
    for image in [images] if isinstance(images, str | os.PathLike | Image.Image) else images:
        if isinstance(image, tuple | dict) and is_stream(images):
            raise UserError(
                "predict takes images, and this data set has labels too. Give its files or pixels, a split from "
                "kr.dataset, or score it with kr.evaluate."
            )
        if isinstance(image, Image.Image):
            # Pillow reads lazily, and two threads must not load one image.
            image.load()
        if not (isinstance(image, str | os.PathLike) and Path(image).is_dir()):
            found.append(image)
        elif files := list(filter(is_image, files_under(Path(image)))):
            found += files
        else:
            raise UserError(f"There are no images in {image}.")
    return found
