import numpy as np
import pytest

from keras_resnet import UserError
from keras_resnet.data.sources import open_data
from keras_resnet.data.splitting import check_classes
from tests.helpers import first_labels, stripes

X, Y = stripes(20)


def test_digits_are_scaled_and_keep_the_test_split_of_the_first_release():
    data = open_data("digits")
    assert (data.splits["train"].store.max(), data.record().counts) == (255, {"train": 1438, "test": 359})
    assert data.record().fingerprint == "322b6ff36a89037eb8a3c6c3afa030b2"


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
    np.testing.assert_array_equal(first_labels(split), Y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": X / 255}, "scaled to 0..1"),
        ({"x_train": X - 128.0}, "raw pixels"),
        ({"x_train": X * np.nan}, "raw pixels"),
        ({"x_train": X.reshape(20, -1)}, r"shape \(20, 64\)"),
        ({"x_train": X.transpose(0, 3, 1, 2)}, "channels last"),
        ({"y_train": Y[:5]}, "20 images but y_train has 5"),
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
        check_classes(open_data(tmp_path / "data.npz"))
