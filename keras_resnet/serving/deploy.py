"""Publish versions, keep the server's model root ready, and say how to start the server."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.files import PARTIAL, flush, locked, write_text
from keras_resnet.inference.runtimes import METADATA, versions
from keras_resnet.runs import is_run

OLDEST_SERVER = "2.20.0"
CONFIG = "models.config"
MOUNT = "/models"
# A server that has loaded a number never loads it again, even if its folder was deleted in between.
LAST_NUMBER = ".last-version"
# An hour in place of the server's 30 seconds, so that the client's timeout decides.
REST_TIMEOUT = "--rest_api_timeout_in_ms=3600000"
# Of protobuf's text format: comments, strings, the word that starts an entry, and brackets.
TOKENS = r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\bconfig\b|[{}<>]"""


def publish(base: Path, write: Callable[[Path], None], prefix: str = "") -> Path:
    """A version appears whole, under a new number. `write` fills and checks a folder that the server ignores."""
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


def publish_for_server(base: Path, write: Callable[[Path], None]) -> Path:
    named = Path(os.path.abspath(base))  # noqa: PTH100  (a link keeps the name that the user gave it)
    root, config = named.parent, named.parent / CONFIG
    # Server files go only where they are at home, never among a user's other files.
    is_model_root = root.name == "saved_models" or config.is_file() or not root.exists()
    if config.is_file():
        # A config that can't take the model stops the export before its work.
        with_model(config.read_text(encoding="utf-8"), named.name, config)
    version = publish(base, write)
    if is_model_root:
        register(named)
    return version


def register(base: Path) -> None:
    """List the model in its root's models.config, unlist deleted ones, and add any missing server files."""
    root = base.parent
    with locked(root, wait_seconds=-1):
        for template in resources.files(__package__).joinpath("deployment").iterdir():
            if not (root / template.name).exists():
                write_text(root / template.name, template.read_text(encoding="utf-8"))
        before = (root / CONFIG).read_bytes().decode("utf-8")
        if (after := with_model(without_deleted(before, root), base.name, root / CONFIG)) != before:
            write_text(root / CONFIG, after)


def _parsed(text: str, path: Path) -> Any:
    from google.protobuf import text_format
    from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

    try:
        return text_format.Parse(text, ModelServerConfig())
    except text_format.ParseError as error:
        raise UserError(f"{path} is not a valid server config ({error}). Fix it, then export again.") from None


def _first_meaning(wanted: Any, texts: Iterable[str]) -> str | None:
    """Configs are edited, not rewritten, so that comments and order stay. The parser says which edit is right."""
    for text in texts:
        with suppress(UserError):
            if _parsed(text, Path()) == wanted:
                return text
    return None


def _is_deleted(base_path: str, root: Path) -> bool:
    """Only what lies in the root can be judged from here. An empty folder that isn't ours may be a mount point."""
    for top in root, MOUNT:
        if Path(base_path).is_relative_to(top):
            base = root / Path(base_path).relative_to(top)
            return not os.path.lexists(base) or ((base / LAST_NUMBER).exists() and not versions(base))
    return False


def without_deleted(text: str, root: Path) -> str:
    """One entry whose folder is gone keeps the server from loading any model. It becomes a comment, with its policy."""
    wanted = _parsed(text, root / CONFIG)
    entries = wanted.model_config_list.config
    for entry in [each for each in entries if _is_deleted(each.base_path, root)]:
        note(f"{entry.name} is no longer in {root}, so its entry in {CONFIG} is commented out.")
        entries.remove(entry)
        text = _first_meaning(wanted, _commented_out(text)) or str(wanted)
    return text


def _commented_out(text: str) -> Iterator[str]:
    """The text with each entry in turn as a comment."""
    depth = start = 0
    for token in re.finditer(TOKENS, text):
        depth += (token[0] in "{<") - (token[0] in "}>")
        if token[0] == "config":
            start = token.start()
        elif token[0] in "}>" and depth == 1:
            rest = text[token.end() :].lstrip(",;").removeprefix("\n")
            yield text[:start] + "# " + text[start : token.end()].replace("\n", "\n  # ") + "\n" + rest


def with_model(text: str, name: str, path: Path) -> str:
    """The config with an entry for `name`."""
    from google.protobuf import text_format

    wanted = _parsed(text, path)
    if any(entry.name == name for entry in wanted.model_config_list.config):
        return text
    entry = wanted.model_config_list.config.add(name=name, base_path=f"{MOUNT}/{name}", model_platform="tensorflow")
    block = f"  config {{\n{text_format.MessageToString(entry, indent=4)}  }}\n"
    # The list ends at the last brace that isn't in a comment.
    braces = [at for at, character in enumerate(text) if character in "}>"]
    edits = [*(text[:at] + block + text[at:] for at in braces[::-1]), f"{text}\nmodel_config_list {{\n{block}}}\n"]
    if edited := _first_meaning(wanted, edits):
        return edited
    raise UserError(f"{path} has no model_config_list to which {name!r} can be added.")


def instructions(base: Path) -> list[str]:
    if (base.parent / CONFIG).is_file():
        start = ["docker", "compose", "-f", str(base.parent / "compose.yaml"), "up"]
        name = base.name
    else:
        name = "model"
        start = ["docker", "run", "--rm", "-p", "127.0.0.1:8501:8501", "-v", f"{base.resolve()}:{MOUNT}/{name}:ro"]
        start += [f"tensorflow/serving:{OLDEST_SERVER}", REST_TIMEOUT]
    url = f"http://127.0.0.1:8501/v1/models/{quote(name, safe='')}:predict"
    request = """printf '{"instances": [{"b64": "%s"}]}' "$(base64 < photo.jpg | tr -d '\\n')\""""
    return [
        "Start the server:",
        f"  {shlex.join(start)}",
        "Ask it:",
        f"  {request} | curl -sS -d @- {shlex.quote(url)}",
    ]
