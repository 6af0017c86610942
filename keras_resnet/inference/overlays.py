"""Grad-CAM heat maps drawn on the user's photos."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.decoding import load_pixels
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.views import centre_view, to_8_bit
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.classifier import Classifier, KerasClassifier
from keras_resnet.inference.explain import explainer
from keras_resnet.inference.load import load
from keras_resnet.inference.picture_folder import PictureFolder
from keras_resnet.inference.predict import Result, predictions
from keras_resnet.reports.drawing import resized
from keras_resnet.reports.run_report import with_heat
from keras_resnet.tasks import ImageLevel, require

SUFFIX = ".gradcam.jpg"
MARK = b"keras-resnet Grad-CAM "
SMALLEST_SIDE, LARGEST_SIDE = 224, 1024


class Overlays:
    """Draws where a classifier found the class that it predicts."""

    def __init__(self, classifier: Classifier) -> None:
        self.task = require(classifier.task, ImageLevel, "Grad-CAM")
        if not isinstance(classifier, KerasClassifier):
            if not classifier.run:
                raise UserError("Grad-CAM needs gradients, which an export lacks. Give the run or the Keras model.")
            classifier = load(classifier.run)
        assert isinstance(classifier, KerasClassifier)
        self.classifier, self.heats = classifier, explainer(classifier.model, classifier.preprocessing.shape)

    def prepared(self, pixels: np.ndarray) -> tuple[np.ndarray, Image.Image, tuple[int, int]]:
        """The network's view of a photo, the photo at the overlay's size, and its own height and width."""
        preprocessing = self.classifier.preprocessing
        photo = resized(to_8_bit(pixels, preprocessing.pixel_range), SMALLEST_SIDE, LARGEST_SIDE)
        return centre_view(pixels, preprocessing), photo, pixels.shape[:2]

    def draw(self, prepared: Iterable[tuple[np.ndarray, Image.Image, tuple[int, int]]]) -> Iterator[Image.Image]:
        classifier = self.classifier
        for batch in in_batches(prepared, min(classifier.batch_size, 16)):
            views = [view for view, _, _ in batch]
            heats = self.heats(np.stack(views), self.task.explained_column(classifier.probabilities(views)))
            for heat, (_, photo, size) in zip(heats, batch, strict=True):
                yield with_heat(photo, _on_photo(heat, classifier.preprocessing, size, photo.size))

    def write(self, files: Sequence[Path], pictures: PictureFolder) -> Iterator[tuple[Path, Path]]:
        """Each file that can be read, with its overlay."""
        dct, readable = self.classifier.preprocessing.jpeg_dct, []

        def usable() -> Iterator[tuple[np.ndarray, Image.Image, tuple[int, int]]]:
            found = each_image(lambda file: self.prepared(load_pixels(file, dct)), files)
            for file, each in zip(files, found, strict=True):
                if not isinstance(each, UnreadableImage):
                    readable.append(file)
                    yield each

        for index, overlay in enumerate(self.draw(usable())):
            yield readable[index], pictures.save(overlay, readable[index])


def explained_predictions(
    classifier: Classifier, files: Sequence[Path], top: int, folder: Path
) -> tuple[list[Path], Iterator[Result]]:
    """The photos among the files, and their predictions, each with the path of its overlay as "explanation"."""
    overlays, pictures = Overlays(classifier), PictureFolder(folder, SUFFIX, MARK)
    photos = pictures.photos_among(files)

    def results() -> Iterator[Result]:
        for batch in in_batches(zip(photos, predictions(classifier, photos, top), strict=True), 16):
            paths = dict(overlays.write([file for file, (_, task) in batch if task], pictures))
            for file, (row, task) in batch:
                yield row | ({"explanation": str(paths[file])} if file in paths else {}), task

    return photos, results()


def _on_photo(
    heat: np.ndarray, preprocessing: Preprocessing, original: tuple[int, int], size: tuple[int, int]
) -> np.ndarray:
    """Undo the view's crop, stretch or bars. What the network never saw is cold."""
    (rows, columns), height, width = preprocessing.resized(*original), preprocessing.height, preprocessing.width
    on_view = Image.fromarray(heat.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    box = ((width - columns) / 2, (height - rows) / 2, (width + columns) / 2, (height + rows) / 2)
    return np.asarray(on_view.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR))
