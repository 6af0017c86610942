"""Make a version appear whole, under a number that was never used."""

import shutil
from collections.abc import Callable
from pathlib import Path

from keras_resnet.errors import UserError
from keras_resnet.files import PARTIAL, flush, locked, write_text
from keras_resnet.inference.exported import METADATA, versions
from keras_resnet.runs import is_run

# A server that has loaded a number never loads it again, even if its folder was deleted in between.
LAST_NUMBER = ".last-version"


def publish(base: Path, write: Callable[[Path], None], prefix: str = "") -> Path:
    """Exports to one base take turns. `write` fills and checks a folder that the server ignores."""
    if base.is_file() or is_run(base) or (base / METADATA).exists() or (base / "saved_model.pb").exists():
        raise UserError(f"{base} is not a folder of versions. Give a BASE such as saved_models/NAME.")
    with locked(base, wait_seconds=-1):
        staging = base / f"{PARTIAL}version"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            write(staging)
            for path in staging.rglob("*"):
                if path.is_file():
                    flush(path)
            last = int((base / LAST_NUMBER).read_text()) if (base / LAST_NUMBER).exists() else 0
            number = max(last, *versions(base), *versions(base, prefix), 0) + 1
            write_text(base / LAST_NUMBER, str(number))
            return staging.rename(base / f"{prefix}{number}")
        finally:
            shutil.rmtree(staging, ignore_errors=True)
