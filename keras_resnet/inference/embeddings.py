"""Files of embeddings: what a model's last dense layer reads of each image."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_resnet.console import note, tracked
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import replacing
from keras_resnet.inference.predict import is_finite

if TYPE_CHECKING:
    from keras_resnet.inference.classifier import Classifier

# The archive's comment. Only a file that has it is ever replaced.
MARK = b"keras-resnet embeddings"


def check_embeddings_target(path: Path) -> None:
    if path.suffix.lower() != ".npz":
        raise UserError(f"--embeddings writes a NumPy archive. Give a name that ends in .npz, not {path}.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(zipfile.BadZipFile, IsADirectoryError), zipfile.ZipFile(path) as archive:
        if archive.comment == MARK:
            return
    raise UserError(f"{path} exists and is not a file of embeddings. Give --embeddings another name.")


def write_embeddings(path: Path, embedder: "Classifier", files: Sequence[Path]) -> None:
    """Row i of "embeddings" belongs to name i of "files". Files without finite features are in neither."""
    found = zip(files, tracked("Computing embeddings", embedder.stream(Path, files), len(files)), strict=True)
    rows = [(str(file), row) for file, row in found if not isinstance(row, UnreadableImage) and is_finite(row)]
    if not rows:
        raise UserError(f"No image could be read, so {path} is not written.")
    embeddings = np.array([row for _, row in rows], np.float32)
    with replacing(path) as scratch:
        with scratch.open("wb") as file:
            np.savez(file, embeddings=embeddings, files=np.array([name for name, _ in rows]))
        with zipfile.ZipFile(scratch, "a") as archive:
            archive.comment = MARK
    note(f"Wrote {len(embeddings)} embeddings of {embeddings.shape[1]} numbers to {path}")
