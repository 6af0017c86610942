"""A process has one backend, so a model from JAX is exported by a new one."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import keras

from keras_resnet.config.model import ModelInterface
from keras_resnet.console import note
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import UserError
from keras_resnet.runtime import processes
from keras_resnet.serving.memory import check_child
from keras_resnet.serving.request import ExportRequest

NOTES = "notes.txt"


def export_in_new_process(request: ExportRequest, base: Path, kind: str, int8: bool, data: DataLike | None) -> Path:
    if not isinstance(data, str | os.PathLike | None):
        raise UserError("On JAX, give `data` as a path: save the arrays to an .npz file.")
    with tempfile.TemporaryDirectory() as scratch:
        request.model.save(Path(scratch) / "model.keras")
        # The model is loaded without its loss, which may be the user's own code, so the loss's meaning goes along.
        fields = {name: value for name, value in vars(request).items() if name not in ("model", "interface")}
        message = [fields, request.interface.model_dump(mode="json"), str(base), kind, int8, data and str(data)]
        (Path(scratch) / NOTES).touch()
        (Path(scratch) / "request.json").write_text(json.dumps(message), encoding="utf-8")
        environment = processes.environment(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="")
        done = subprocess.run(processes.command(__name__, scratch), env=environment, capture_output=True, text=True)
        for line in (Path(scratch) / NOTES).read_text(encoding="utf-8").splitlines():
            note(line)
    check_child(done.returncode, done.stderr)
    if done.returncode:
        raise UserError((done.stderr.strip().splitlines() or [f"The export ended with status {done.returncode}."])[-1])
    return base / done.stdout.splitlines()[-1]


def _serve_request(scratch: Path) -> None:
    from keras_resnet.serving.version import add_version

    fields, interface, base, *options = json.loads((scratch / "request.json").read_bytes())
    model = keras.saving.load_model(scratch / "model.keras", compile=False)
    request = ExportRequest(model, interface=ModelInterface.of(interface), **fields)
    try:
        # Apart from TensorFlow's own logging, which goes to the real standard error.
        with (scratch / NOTES).open("w", encoding="utf-8") as notes, redirect_stderr(notes):
            print(add_version(request, Path(base), *options).name)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve_request(Path(sys.argv[1]))
