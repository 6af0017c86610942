"""What is measured on a sample of the training images: their range, their mean, and whether they may be mirrored."""

import numpy as np

from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.console import tracked
from keras_resnet.data.dataset import Split
from keras_resnet.data.parallel import each_image
from keras_resnet.data.targets import images_by_class
from keras_resnet.data.views import centre_view, resample
from keras_resnet.errors import UnreadableImage, UserError

RANGE_IMAGES, STRAY_PIXELS = 1000, 0.001
# Mirroring is judged on small grey pictures.
SMALL = Preprocessing(height=32, width=32, channels=1)
IMAGES_PER_CLASS, MAX_CLASSES, LEAST_IMAGES = 60, 50, 10
DIRECTIONS = 8
# A class is one-sided if this share of its images lean the way of the others, beyond chance by this z-score.
AGREEMENT, SIGNIFICANCE = 0.75, 3
# The share of one-sided classes that rules mirroring out. Among photos, a few are common, such as printed packets.
ONE_SIDED_SMALL, ONE_SIDED_LARGE = 0.2, 0.5


def centre_views(split: Split, preprocessing: Preprocessing) -> tuple[np.ndarray, Split]:
    """The views of the images that can be decoded, and those images' rows."""
    views = each_image(lambda index: centre_view(split.image(index), preprocessing), range(len(split)))
    views = tracked("Reading images", views, len(split))
    usable = {index: view for index, view in enumerate(views) if not isinstance(view, UnreadableImage)}
    if not usable:
        raise UserError("None of the images could be decoded.")
    return np.stack(list(usable.values())), split.take(list(usable))


def sample_views(split: Split, preprocessing: Preprocessing, count: int) -> np.ndarray:
    return centre_views(split.sample(count), preprocessing)[0]


def measure_normalisation(split: Split, preprocessing: Preprocessing) -> Normalisation:
    count = max(16, 5_000_000 // (preprocessing.height * preprocessing.width))
    pixels = sample_views(split, preprocessing, count).reshape(-1, preprocessing.channels)
    mean, deviation = pixels.mean(0), np.maximum(pixels.std(0), 1)
    return Normalisation.of({"mean": mean.round(2).tolist(), "deviation": deviation.round(2).tolist()})


def measure_pixel_range(split: Split) -> tuple[int, int] | None:
    """One range for all the 16-bit images. Dead pixels, saturated ones and no-data fill don't widen it much."""

    def limits(index: int) -> np.ndarray | None:
        if (image := sample.image(index)).dtype != np.uint16:
            return None
        values = image[:: 1 + image.shape[0] // 512, :: 1 + image.shape[1] // 512].ravel()
        measured = values[(values > 0) & (values < 65535)]
        usual = np.quantile(measured, (STRAY_PIXELS, 1 - STRAY_PIXELS)) if measured.size else (np.nan, np.nan)
        return np.array([image.min(), *usual, image.max()])

    sample = split.sample(RANGE_IMAGES)
    measured = tracked("Measuring the 16-bit range", each_image(limits, range(len(sample))), len(sample))
    found = np.array([each for each in measured if isinstance(each, np.ndarray)])
    if not found.size or np.isnan(found[:, 1]).all():
        return None
    low, high = np.nanmin(found[:, 1]), np.nanmax(found[:, 2])
    margin = (high - low) / 4 if high > low else 65535
    low, high = int(max(found[:, 0].min(), low - margin)), int(min(found[:, 3].max(), high + margin))
    return (low, high) if low < high else None


def may_mirror(train: Split, *, large: bool) -> bool:
    """No, where many classes differ from their mirror images, as digits, letters and arrows do."""
    if not train.target_type.survives_mirror:
        return False
    if train.target_type.has_places:
        train = _objects(train.sample(MAX_CLASSES * LEAST_IMAGES))
    classes = [rows for rows in images_by_class(train.labels).values() if len(rows) >= LEAST_IMAGES]
    judged = np.random.default_rng(0).permutation(len(classes))[:MAX_CLASSES]
    samples = (train.take(classes[index]).sample(IMAGES_PER_CLASS) for index in judged)
    by_class = [_asymmetries(centre_views(sample, SMALL)[0][..., 0]) for sample in samples]
    if len(by_class) < 2:
        # With too few images to tell, small ones are more often writing than photos.
        return large
    # A lean that all classes of photos share, such as leaves laid out one way, tells none from another.
    shared = np.median([each.mean(0) for each in by_class], 0) if large else 0
    one_sided = [_is_one_sided(each) and _is_one_sided(each - shared) for each in by_class]
    return bool(np.mean(one_sided) < (ONE_SIDED_LARGE if large else ONE_SIDED_SMALL))


def _objects(split: Split) -> Split:
    """Each object as an image of its class."""
    crops, labels = [], []
    for index, target in enumerate(split.labels):
        image = split.image(index)
        for region, label in list(target.objects())[:LEAST_IMAGES]:
            crops.append(resample(image, 32, 32, SMALL, tuple(region * np.tile(image.shape[1::-1], 2))))
            labels.append(label)
    return Split.whole(crops, labels, [""] * len(crops), [""] * len(crops))


def _asymmetries(images: np.ndarray) -> np.ndarray:
    differences = _edge_histograms(images) - _edge_histograms(images[:, :, ::-1])
    return differences / (np.linalg.norm(differences, axis=1, keepdims=True) + 1e-3)


def _is_one_sided(asymmetries: np.ndarray) -> bool:
    """If mirror images were as likely as originals, the asymmetries would point in no common direction."""
    products = asymmetries @ asymmetries.T
    np.fill_diagonal(products, 0)
    beyond_chance = products.sum() > SIGNIFICANCE * np.sqrt(2 * (products**2).sum())
    return bool(beyond_chance and (products.sum(1) > 0).mean() >= AGREEMENT)


def _edge_histograms(images: np.ndarray) -> np.ndarray:
    """Edge strength by direction, in grids of 1, 2 and 4 cells a side. Light on dark counts as dark on light."""
    down, across = np.gradient(images.astype(np.float32), axis=(1, 2))
    angles = np.arctan2(down, across)[..., None] - np.pi * np.arange(DIRECTIONS) / DIRECTIONS
    edges = np.hypot(down, across)[..., None] * np.cos(angles) ** 8
    grids = [edges.reshape(len(images), n, 32 // n, n, 32 // n, -1).sum((2, 4)) for n in (1, 2, 4)]
    return np.sqrt(np.hstack([grid.reshape(len(images), -1) for grid in grids]) / (edges.sum((1, 2, 3))[:, None] + 1))
