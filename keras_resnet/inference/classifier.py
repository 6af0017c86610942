"""A model with its class names and preprocessing."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoding import ImageSource, load_pixels
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.readers.arrays import as_pixels
from keras_resnet.data.views import centre_view, to_8_bit
from keras_resnet.errors import UnreadableImage
from keras_resnet.runs import Run
from keras_resnet.tasks import task_of

Item = TypeVar("Item")


def batch_size(preprocessing: Preprocessing) -> int:
    return max(1, min(256, 2**19 // (preprocessing.height * preprocessing.width)))


def run_batch(model: keras.Model, images: np.ndarray, size: int) -> Any:
    """A short batch is padded, because a new shape would be traced or compiled again."""
    count = len(images)
    if count < size:
        images = np.pad(images, [(0, size - count)] + [(0, 0)] * (images.ndim - 1))
    return keras.tree.map_structure(lambda rows: rows[:count], model.predict_on_batch(images.astype(np.float32)))


class Classifier(ABC):
    def __init__(self, interface: ModelInterface, run: Run | None = None) -> None:
        """`run` is the one that trained the model, where that is known."""
        self.interface, self.run, self.task = interface.interface, run, task_of(interface)
        self.class_names, self.preprocessing = list(interface.class_names), interface.preprocessing
        self.batch_size = batch_size(self.preprocessing)

    def view(self, image: np.ndarray) -> np.ndarray:
        """What the model is given of a decoded image."""
        return centre_view(image, self.preprocessing)

    @abstractmethod
    def probabilities(self, views: list[np.ndarray]) -> np.ndarray: ...

    def stream(
        self, read: Callable[[Item], ImageSource], items: Iterable[Item]
    ) -> Iterator[np.ndarray | UnreadableImage]:
        """Each item's probabilities, in order, or the reason that it has none."""
        dct = self.preprocessing.jpeg_dct
        for batch in in_batches(
            each_image(lambda item: self.view(load_pixels(read(item), dct)), items), self.batch_size
        ):
            views = [view for view in batch if not isinstance(view, UnreadableImage)]
            rows = iter(self.probabilities(views) if views else ())
            yield from (view if isinstance(view, UnreadableImage) else next(rows) for view in batch)

    def predict(self, images: np.ndarray | Split | Sequence[Any] | str | os.PathLike[str], **_: Any) -> np.ndarray:
        """Probabilities of shape (N, classes) for a batch of pixels from 0 to 255, or for image files."""
        if isinstance(images, str | os.PathLike):
            images = [images]
        elif isinstance(images, np.ndarray) and images.dtype.kind not in "UO":
            # One picture in colour, which would otherwise read as grey images three pixels wide.
            images = self._checked(images[None] if images.ndim == 3 and images.shape[-1] == 3 else images, "The batch")
        read = images.source if isinstance(images, Split) else lambda index: self._source(images[index])
        rows = []
        for index, row in enumerate(self.stream(read, range(len(images)))):
            if isinstance(row, UnreadableImage):
                raise UnreadableImage(f"{(images.names if isinstance(images, Split) else images)[index]}: {row}")
            rows.append(row)
        return np.reshape(rows, (len(rows), len(self.class_names)))

    def _source(self, image: Any) -> ImageSource:
        if isinstance(image, str | os.PathLike):
            return Path(image)
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 3 and image.shape[-1] in (1, 3):
            return image
        return self._checked(np.asarray(image)[None], "An image")[0]

    def _checked(self, batch: np.ndarray, name: str) -> np.ndarray:
        """A model that was trained on 16-bit files also takes their raw values."""
        ranged = self.preprocessing.pixel_range and batch.dtype == np.uint16
        return as_pixels(to_8_bit(batch, self.preprocessing.pixel_range) if ranged else batch, name)


class KerasClassifier(Classifier):
    def __init__(self, model: keras.Model, interface: ModelInterface, run: Run | None = None) -> None:
        super().__init__(interface, run)
        self.model = model

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return run_batch(self.model, np.stack(views), self.batch_size)
