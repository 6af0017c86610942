"""Pictures to try a model on where there is no data."""

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.views import centre_view


def sample_images(preprocessing: Preprocessing) -> list[np.ndarray]:
    """Smooth random pictures: one of the input's size, a wider one and a taller one."""
    rng = np.random.default_rng(0)
    sizes = [
        (preprocessing.width, preprocessing.height),
        (2 * preprocessing.width + 3, preprocessing.height + 9),
        (preprocessing.width + 5, 2 * preprocessing.height),
    ]
    pictures = (Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)) for _ in sizes)
    return [np.asarray(each.resize(size, Image.Resampling.BICUBIC)) for each, size in zip(pictures, sizes, strict=True)]


def synthetic_views(preprocessing: Preprocessing) -> np.ndarray:
    return np.stack([centre_view(image, preprocessing) for image in sample_images(preprocessing)])
