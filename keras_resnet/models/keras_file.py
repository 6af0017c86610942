"""Open a .keras file without running code from it."""

import json
import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_resnet.errors import UserError
from keras_resnet.runtime.private import safe_mode


def is_keras_file(path: Path) -> bool:
    return path.suffix == ".keras" and not path.is_dir()


def read_keras_file(path: Path) -> keras.Model:
    """The model with its loss, which says how to read its output, and without its optimizer."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is damaged, or not from Keras 3." if path.exists() else f"There is no {path}.")
    try:
        with safe_mode(), zipfile.ZipFile(path) as archive:
            model = keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
            if loss := (json.loads(archive.read("config.json")).get("compile_config") or {}).get("loss"):
                model.loss = _loss(loss)
    # Each layer's own code reads its config, so any error can come.
    except Exception as error:
        raise UserError(
            f"{path} can't be opened in Keras's safe mode: {_cause(error)} If it holds a Lambda or a layer of your "
            "own and you trust it, load it with keras.saving.load_model, and pass the model in Python."
        ) from None
    if not isinstance(model, keras.Model):
        raise UserError(f"{path} holds no Keras model.")
    return model


def _loss(config: Any) -> Any:
    try:
        loss = keras.saving.deserialize_keras_object(config, safe_mode=True)
        return keras.tree.map_structure(lambda each: each and keras.losses.get(each), loss)
    except (TypeError, ValueError):
        return _users_own_loss


def _users_own_loss(targets: Any, outputs: Any) -> None:
    """Stands for a loss whose code is not in the file. Unlike no loss, it leaves the output's meaning open."""


def _cause(error: BaseException) -> str:
    """The first sentence of the innermost error. Keras's own go on to print the whole config."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return " ".join(str(error).split()).split(". ")[0][:200].rstrip(".") + "."
