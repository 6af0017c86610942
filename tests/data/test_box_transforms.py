"""A box follows its object through each transform, and back to the original's pixels."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.data import augmentation
from keras_resnet.data.cache import CachedViews
from keras_resnet.data.dataset import Split
from keras_resnet.data.targets import DIFFICULT, PLAIN, Boxes
from keras_resnet.data.views import centre_view, placement
from keras_resnet.tasks.detect import Detect

SIDES = st.integers(64, 160)
INPUTS = st.builds(Preprocessing, height=SIDES, width=SIDES, pad=st.booleans())


@st.composite
def pictures(draw):
    """A red object on black, and its box."""
    height, width = draw(st.integers(60, 200)), draw(st.integers(60, 200))
    left, top = draw(st.integers(0, width // 2)), draw(st.integers(0, height // 2))
    right, bottom = draw(st.integers(left + width // 4, width)), draw(st.integers(top + height // 4, height))
    image = np.zeros((height, width, 3), np.uint8)
    image[top:bottom, left:right, 0] = 255
    return image, Boxes.from_pixels([left, top, right, bottom], [0], (height, width))


def assert_around_the_object(boxes, view):
    red = view[..., 0].astype(int) - view[..., 1] > 127
    if red.any():
        rows, columns = np.flatnonzero(red.any(1)), np.flatnonzero(red.any(0))
        np.testing.assert_allclose(boxes.pixels[0], [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], atol=1.01)
    else:
        assert not len(boxes.classes) or np.min(boxes.pixels[0, 2:] - boxes.pixels[0, :2]) < 2


def cached(image, boxes, preprocessing):
    return CachedViews(Split.whole([image], [boxes], ["a"], ["a"]), preprocessing, None, [])[0]


@given(pictures(), INPUTS)
def test_a_box_follows_resizing_and_padding_and_comes_back(picture, preprocessing):
    (image, boxes), task = picture, Detect(["a"], preprocessing=preprocessing)
    view, moved = (
        centre_view(image, preprocessing),
        boxes.moved(placement(boxes.size, preprocessing), preprocessing.shape[:2]),
    )
    assert_around_the_object(moved, view)
    np.testing.assert_array_equal(centre_view(cached(image, boxes, preprocessing), preprocessing), view)
    back = task.answer(np.array([[*moved.corners[0], 0, 0, 1]], np.float32), boxes.size)
    np.testing.assert_allclose(back.pixels, boxes.pixels, atol=1e-3)


@given(pictures(), INPUTS, st.tuples(*[st.floats(0, 0.999)] * 4), st.booleans())
def test_a_box_follows_zooming_cropping_and_mirroring(picture, preprocessing, draws, flipped):
    image, boxes = picture
    image, view = cached(image, boxes, preprocessing), np.empty(preprocessing.shape, np.uint8)
    crop = augmentation.zoom(image.shape, preprocessing, Recipe.model_construct(zoom=1.5), draws)
    crop.draw(image, view, flipped)
    moved = boxes.moved(crop.region(image.shape, view.shape), view.shape[:2], flipped)
    assert_around_the_object(moved, view)


def test_a_box_that_a_crop_mostly_hides_is_ignored_and_one_outside_is_gone():
    boxes = Boxes.from_pixels([[0, 0, 60, 10], [0, 0, 200, 10], [0, 0, 30, 10]], [0, 1, 2], (100, 200))
    cropped = boxes.moved((-1 / 3, 0, 1, 1), (100, 150))
    assert (cropped.classes.tolist(), cropped.marks.tolist()) == ([0, 1], [DIFFICULT, PLAIN])
