import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_resnet import UserError
from keras_resnet.data.dataset import Split
from keras_resnet.data.sources import open_data
from keras_resnet.data.splitting import for_training, stratified_part, usual_val_fraction
from tests.helpers import stripes

X, Y = stripes(20)


def test_digits_are_scaled_split_and_never_flipped():
    data = for_training(open_data("digits"), seed=0)
    assert sum(map(len, data.splits.values())) == 1797
    assert (data.splits["train"].store.max(), data.flip, data.copies()) == (255, False, [])
    other = for_training(open_data("digits"), seed=1)
    assert list(other.splits["test"].names) == list(data.splits["test"].names)
    assert list(other.splits["val"].names) != list(data.splits["val"].names)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X_train": X[..., 0], "Y_Train": Y[:, None]},
        {"x_train": X.astype(np.float64), "y_train": np.eye(2)[Y]},
        {"x_train": X.astype(int), "y_train": Y.astype(float) + 1},
        {"x_train": X, "y_train": np.array(["a", "b"])[Y]},
    ],
)
def test_other_forms_of_the_same_arrays(arrays, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    split = open_data(tmp_path / "data.npz").splits["train"]
    np.testing.assert_array_equal(split.store, X)
    np.testing.assert_array_equal(split.labels, Y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": X / 255}, "scaled to 0..1"),
        ({"x_train": X - 128.0}, "raw pixels"),
        ({"x_train": X * np.nan}, "raw pixels"),
        ({"x_train": X.reshape(20, -1)}, r"shape \(20, 64\)"),
        ({"x_train": X.transpose(0, 3, 1, 2)}, "channels last"),
        ({"y_train": Y[:5]}, "20 images but y_train has 5"),
        ({"y_train": Y / 2}, "whole numbers"),
        ({"y_train": Y * 0}, "one class"),
        ({"class_names": ["only"]}, "go up to 1"),
        ({"x_test": X}, "only one of x_test and y_test"),
        ({"x_test": X, "y_test": Y + 1}, "'2' is in test"),
        ({"y_train": Y.astype(object)}, "no object arrays"),
    ],
)
def test_bad_arrays_are_named(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **{"x_train": X, "y_train": Y, **arrays})
    with pytest.raises(UserError, match=message):
        for_training(open_data(tmp_path / "data.npz"), 0)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=80), st.integers(0, 9))
def test_a_split_keeps_copies_together_and_every_class_in_training(items, seed):
    labels, contents = np.array([label for label, _ in items]), np.array([f"{a}-{b}" for a, b in items])
    held = stratified_part(Split.whole(labels, labels, contents, contents), 0.3, seed)
    assert not set(contents[held]) & set(contents[~held])
    assert set(labels[~held]) == set(labels)


def test_a_split_is_stratified():
    labels = np.repeat([0, 1, 2], [100, 50, 10])
    names = np.arange(160).astype(str)
    assert np.bincount(labels[stratified_part(Split.whole(labels, labels, names, names), 0.2, 0)]).tolist() == [
        20,
        10,
        2,
    ]


@pytest.mark.parametrize(
    ("images", "classes", "ranks", "held_out"),
    [(400, 5, False, 60), (50_000, 10, False, 2000), (50_000, 10, True, 5000), (1_000_000, 1000, False, 20_000)],
)
def test_a_large_set_gives_up_no_more_than_validation_needs(images, classes, ranks, held_out):
    assert round(usual_val_fraction(images, classes, ranks) * images) == held_out
