"""Grad-CAM heat maps drawn on the user's photos, and the files that hold them."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.dataset import digest
from keras_resnet.data.decoding import load_pixels
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.views import centre_view, to_8_bit
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import replacing
from keras_resnet.inference.classifier import Classifier, KerasClassifier
from keras_resnet.inference.explain import explainer
from keras_resnet.inference.load import load
from keras_resnet.inference.predict import Result, predictions
from keras_resnet.reports.run_report import with_heat

SUFFIX = ".gradcam.jpg"
# An overlay's JPEG comment is this and a digest of its photo's path. Only such a file is ever replaced.
MARK = b"keras-resnet Grad-CAM "
SMALLEST_SIDE, LARGEST_SIDE = 224, 1024
# File systems allow 255, and a file being written has a prefix.
MAX_STEM_BYTES = 180


class Overlays:
    """Draws where a classifier found the class that it predicts."""

    def __init__(self, classifier: Classifier) -> None:
        if not isinstance(classifier, KerasClassifier):
            if not classifier.run:
                raise UserError("Grad-CAM needs gradients, which an export lacks. Give the run or the Keras model.")
            classifier = load(classifier.run)
        assert isinstance(classifier, KerasClassifier)
        self.classifier, self.heats = classifier, explainer(classifier.model, classifier.preprocessing.shape)

    def prepared(self, pixels: np.ndarray) -> tuple[np.ndarray, Image.Image, tuple[int, int]]:
        """The network's view of a photo, the photo at the overlay's size, and its own height and width."""
        preprocessing = self.classifier.preprocessing
        flat = to_8_bit(pixels, preprocessing.pixel_range)
        photo = Image.fromarray(flat[..., 0] if flat.shape[-1] == 1 else flat)
        longer = min(max(*photo.size, SMALLEST_SIDE), LARGEST_SIDE)
        photo = photo.resize([max(1, side * longer // max(photo.size)) for side in photo.size], reducing_gap=3)
        return centre_view(pixels, preprocessing), photo.convert("RGB"), pixels.shape[:2]

    def draw(self, prepared: Iterable[tuple[np.ndarray, Image.Image, tuple[int, int]]]) -> Iterator[Image.Image]:
        classifier = self.classifier
        for batch in in_batches(prepared, min(classifier.batch_size, 16)):
            views = [view for view, _, _ in batch]
            heats = self.heats(np.stack(views), classifier.task.explained_class(classifier.probabilities(views)))
            for heat, (_, photo, size) in zip(heats, batch, strict=True):
                yield with_heat(photo, _on_photo(heat, classifier.preprocessing, size, photo.size))

    def write(self, files: Sequence[Path], folder: Path) -> Iterator[tuple[Path, Path]]:
        """Each file that can be read, with its overlay."""
        dct, readable = self.classifier.preprocessing.jpeg_dct, []

        def usable() -> Iterator[tuple[np.ndarray, Image.Image, tuple[int, int]]]:
            found = each_image(lambda file: self.prepared(load_pixels(file, dct)), files)
            for file, each in zip(files, found, strict=True):
                if not isinstance(each, UnreadableImage):
                    readable.append(file)
                    yield each

        for index, overlay in enumerate(self.draw(usable())):
            file = readable[index]
            mark = MARK + digest(os.fsencode(file.resolve())).encode()
            path = next(each for each in _names(file, folder) if not os.path.lexists(each) or _comment(each) == mark)
            with replacing(path) as scratch:
                overlay.save(scratch, "JPEG", quality=90, comment=mark)
            yield file, path


def explained_predictions(
    classifier: Classifier, files: Sequence[Path], top: int, folder: Path
) -> tuple[list[Path], Iterator[Result]]:
    """The photos among the files, and their predictions, each with the path of its overlay as "explanation"."""
    overlays, inside = Overlays(classifier), folder.resolve()
    # The folder may lie among the photos, with the overlays of an earlier call.
    photos = [file for file in files if not (file.resolve().parent == inside and _is_overlay(file))]

    def results() -> Iterator[Result]:
        for batch in in_batches(zip(photos, predictions(classifier, photos, top), strict=True), 16):
            paths = dict(overlays.write([file for file, (_, task) in batch if task], folder))
            for file, (row, task) in batch:
                yield row | ({"explanation": str(paths[file])} if file in paths else {}), task

    return photos, results()


def _is_overlay(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and _comment(path).startswith(MARK)


def _comment(path: Path) -> bytes:
    with suppress(OSError), Image.open(path, formats=["JPEG"]) as image:
        return image.info.get("comment", b"")
    return b""


def _names(file: Path, folder: Path) -> Iterator[Path]:
    """The photo's name, then with its folder's name, and then with a number too."""
    longer = f"{file.stem}-{file.resolve().parent.name}"
    short, longer = (os.fsencode(each)[:MAX_STEM_BYTES].decode(errors="ignore") for each in (file.stem, longer))
    stems = itertools.chain((short, longer), (f"{longer}-{number}" for number in itertools.count(2)))
    return (folder / f"{stem}{SUFFIX}" for stem in stems)


def _on_photo(
    heat: np.ndarray, preprocessing: Preprocessing, original: tuple[int, int], size: tuple[int, int]
) -> np.ndarray:
    """Undo the view's crop, stretch or bars. What the network never saw is cold."""
    (rows, columns), height, width = preprocessing.resized(*original), preprocessing.height, preprocessing.width
    on_view = Image.fromarray(heat.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    box = ((width - columns) / 2, (height - rows) / 2, (width + columns) / 2, (height + rows) / 2)
    return np.asarray(on_view.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR))
