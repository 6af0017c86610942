"""Images that arrive as arrays: `.npz` files, arrays from Python, and the embedded digits."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.data.dataset import Dataset, Split, digest
from keras_resnet.data.readers.numbers import FEW_NUMBERS, which_task
from keras_resnet.data.readers.paths import SPLIT_WORDS
from keras_resnet.data.targets import Labels, Numbers
from keras_resnet.errors import UserError

EXPECTED = "x_train and y_train, and optionally x_val, y_val, x_test, y_test and class_names"


def digits() -> Dataset:
    from sklearn.datasets import load_digits

    source = load_digits()
    data = from_arrays({"x_train": source.images * (255 / 16), "y_train": source.target}, "digits")
    everything = data.splits["train"]
    # A fifth of each class, which is the same for every seed and in every release.
    rng, test = np.random.default_rng(0), np.zeros(len(everything), bool)
    for label in range(10):
        rows = np.flatnonzero(source.target == label)
        test[rng.permutation(rows[np.argsort(everything.digests[rows])])[1 : 1 + round(0.2 * len(rows))]] = True
    return replace(data.with_splits(train=everything.take(~test), test=everything.take(test)), named=True)


def read_npz(path: Path, task: str | None) -> Dataset:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} can't be read ({error}). Write it with numpy.savez, with no object arrays.") from None
    return from_arrays(arrays, str(path.resolve()), task)


def from_arrays(given: Mapping[str, Any], source: str, task: str | None = None) -> Dataset:
    """`task` is that of the user or of a model, if either has one."""
    arrays = {key.lower(): np.asarray(value) for key, value in given.items()}
    # A column of a data frame with mixed types holds its numbers as objects.
    arrays |= {key: np.array(y.tolist()) for key, y in arrays.items() if key.startswith("y_") and y.dtype == object}
    images, labels = {}, {}
    task = task or task_of_labels(
        [y for key, y in arrays.items() if key.startswith("y_")], "class_names" in arrays, source
    )
    for suffix, part in SPLIT_WORDS.items():
        x, y = f"x_{suffix}", f"y_{suffix}"
        if (x in arrays) != (y in arrays):
            raise UserError(f"{source} has only one of {x} and {y}. It needs {EXPECTED}.")
        if x in arrays and part in images:
            raise UserError(f"{source} has two arrays of {part} images, one of them {x}. Keep one.")
        if x in arrays:
            images[part], labels[part] = as_pixels(arrays[x], x), as_label_array(arrays[y], y, task)
            if len(images[part]) != len(labels[part]):
                raise UserError(f"{x} has {len(images[part])} images but {y} has {len(labels[part])} labels.")
    if not images:
        raise UserError(f"{source} holds {', '.join(given) or 'nothing'}. It needs {EXPECTED}.")
    shapes = {part: x.shape[1:] for part, x in images.items()}
    if len(set(shapes.values())) > 1:
        raise UserError(f"The splits of {source} differ in image shape: {shapes}. Give them one shape.")
    return labelled(images, labels, arrays.get("class_names"), source, np.array(list(shapes.values())[:1]))


def labelled(
    images: Mapping[str, Any], labels: dict[str, np.ndarray], names: np.ndarray | None, source: str, shapes: np.ndarray
) -> Dataset:
    """From each split's pixels and checked labels. `shapes` has the images' shapes as rows."""
    several = any(y.ndim == 2 and ((y.sum(1) != 1).any() or y.min() < 0) for y in labels.values())
    task = "regress" if any(y.dtype.kind == "f" for y in labels.values()) else "multilabel" if several else "classify"
    if task != "classify":
        class_names, indices = _label_columns(labels, names, task)
    else:
        single = {part: y.argmax(1) if y.ndim == 2 else y for part, y in labels.items()}
        class_names, indices = _classes(single, names)
    named = names is not None or any(y.dtype.kind == "U" for y in labels.values())
    splits = {
        part: Split.whole(x, indices[part], (f"x_{part}[{i}]" for i in range(len(x))), (digest(i.tobytes()) for i in x))
        for part, x in images.items()
    }
    return Dataset(source, class_names, splits, shapes[:, :2], int(shapes[:, 2].max()), task, named=named)


def as_pixels(x: np.ndarray, name: str) -> np.ndarray:
    """Check a batch of images, and return it as uint8 of shape (N, H, W, C)."""
    x = check_pixel_shape(x, name)
    check_pixel_range(float(x.min()), float(x.max()), name)
    return np.rint(x, out=np.empty(x.shape, np.uint8), casting="unsafe") if x.dtype != np.uint8 else x


def check_pixel_shape(x: np.ndarray, name: str) -> np.ndarray:
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim != 4 or x.shape[-1] not in (1, 3) or not x.size:
        hint = " Move the channels last: x.transpose(0, 2, 3, 1)." if x.ndim == 4 and x.shape[1] in (1, 3) else ""
        raise UserError(f"{name} has shape {x.shape}; it needs (N, H, W), (N, H, W, 1) or (N, H, W, 3).{hint}")
    if x.dtype.kind not in "buif":
        raise UserError(f"{name} holds {x.dtype} values; it needs pixels from 0 to 255.")
    return x


def check_pixel_range(low: float, high: float, name: str) -> None:
    if not 0 <= low <= high <= 255:
        raise UserError(f"{name} has values from {low:g} to {high:g}; it needs raw pixels from 0 to 255.")
    if 0 < high <= 1:
        raise UserError(f"{name} is scaled to 0..1. Multiply it by 255: the model normalises pixels itself.")


def _has_decimals(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool((np.floor(y) < y).any())


def task_of_labels(labels: list[np.ndarray], named: bool, source: str) -> str | None:
    """Decimals in any split mean regression. Class numbers leave few gaps."""
    if any(map(_has_decimals, labels)):
        if any(y.ndim == 2 and y.shape[1] > 1 and np.allclose(y.sum(1), 1) for y in labels):
            raise UserError(f"{source} has labels that add up to 1. Give one class an image, or --task regress.")
        return "regress"
    seen = np.unique(np.concatenate([[], *(y.ravel() for y in labels if y.dtype.kind in "uif")]))
    if not named and len(seen) > FEW_NUMBERS and np.ptp(seen) >= 2 * len(seen):
        raise UserError(which_task(f"{source} labels its images with", seen.tolist()))
    return None


def as_label_array(y: np.ndarray, name: str, task: str | None) -> np.ndarray:
    """Only numbers to predict are floats, in a column for each target."""
    if y.dtype.kind in "buif" and y.ndim in (1, 2) and task == "regress":
        y = y.reshape(len(y), -1).astype(float)
        if np.isinf(y).any() or np.isnan(y).all(1).any():
            raise UserError(f"{name} has an infinite value, or an image with only NaN. Leave those images out.")
        return y
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1, -1)).all():
        # -1 is unsure, unless it is the only way to say no.
        return y.astype(np.int8) if (y == 0).any() else (y == 1).astype(np.int8)
    if y.ndim != 1:
        raise UserError(f"{name} has shape {y.shape}; it needs one label, or one row of 0 and 1, per image.")
    if y.dtype.kind in "USO":
        return y.astype(str)
    if not (np.isfinite(y) & (y == np.floor(y)) & (y >= 0)).all():
        raise UserError(f"{name} must hold class names, or whole numbers from 0 up.")
    return y.astype(np.int64)


def _label_columns(
    labels: dict[str, np.ndarray], given: np.ndarray | None, task: str
) -> tuple[tuple[str, ...], dict[str, Any]]:
    shapes = {y.shape[1:] for y in labels.values()} | (set() if given is None else {(given.size,)})
    if len(shapes) > 1:
        raise UserError("With several labels an image, or numbers, each split needs a column for each of class_names.")
    names = _classes({"columns": np.arange(shapes.pop()[0])}, given)[0]

    def target(row: Any) -> Numbers | Labels:
        return Numbers.of(row) if task == "regress" else Labels(np.flatnonzero(row > 0), np.flatnonzero(row < 0))

    return names, {part: list(map(target, y)) for part, y in labels.items()}


def _classes(labels: dict[str, np.ndarray], given: np.ndarray | None) -> tuple[tuple[str, ...], dict[str, Any]]:
    if len({y.dtype.kind for y in labels.values()}) > 1:
        raise UserError("The labels are names in one split and numbers in another. Use one kind.")
    seen = np.unique(np.concatenate(list(labels.values())))
    names = tuple((seen if given is None else given).astype(str).ravel().tolist())
    if len(set(names)) < len(names):
        raise UserError("class_names holds a name twice. Give each class its own name.")
    if given is not None and seen.dtype.kind == "i":
        if seen[-1] >= len(names):
            raise UserError(f"The labels go up to {seen[-1]}, but class_names has {len(names)} names, counted from 0.")
        return names, labels
    if unknown := set(seen.astype(str).tolist()) - set(names):
        raise UserError(f"The label {min(unknown)!r} is not in class_names.")
    position = {name: index for index, name in enumerate(names)}
    return names, {part: [position[name] for name in y.astype(str).tolist()] for part, y in labels.items()}
