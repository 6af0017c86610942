"""A process has one backend, so a model from JAX is exported by a new one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras

from keras_resnet import processes
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import UserError
from keras_resnet.serving.subject import Subject


def export_in_new_process(subject: Subject, base: Path, kind: str, int8: bool, data: DataLike | None) -> Path:
    if not isinstance(data, str | os.PathLike | None):
        raise UserError("On JAX, give `data` as a path: save the arrays to an .npz file.")
    with tempfile.TemporaryDirectory() as scratch:
        subject.model.save(Path(scratch) / "model.keras")
        request = [
            subject.class_names,
            dict(subject.preprocessing),
            subject.source,
            str(base),
            kind,
            int8,
            data and str(data),
        ]
        (Path(scratch) / "request.json").write_text(json.dumps(request), encoding="utf-8")
        environment = processes.environment(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="")
        done = subprocess.run(processes.command(__name__, scratch), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise UserError((done.stderr.strip().splitlines() or [f"The export ended with status {done.returncode}."])[-1])
    return base / done.stdout.splitlines()[-1]


def _serve_request(scratch: Path) -> None:
    from keras_resnet.serving.version import add_version

    names, how, source, base, *options = json.loads((scratch / "request.json").read_bytes())
    model = keras.saving.load_model(scratch / "model.keras", compile=False)
    try:
        print(add_version(Subject(model, names, Preprocessing.of(how), source), Path(base), *options).name)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve_request(Path(sys.argv[1]))
