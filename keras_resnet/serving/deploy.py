"""Keep the server's model root ready, and say how to start the server."""

import shlex
from importlib import resources
from pathlib import Path
from urllib.parse import quote

from keras_resnet.errors import UserError
from keras_resnet.files import locked, write_text

OLDEST_SERVER = "2.20.0"
CONFIG = "models.config"
MOUNT = "/models"
# An hour in place of the server's 30 seconds, so that the client's timeout decides.
REST_TIMEOUT = "--rest_api_timeout_in_ms=3600000"


def is_model_root(folder: Path) -> bool:
    """Server files go only where they are at home, never among a user's other files."""
    return folder.name == "saved_models" or (folder / CONFIG).is_file() or not folder.exists()


def register(base: Path) -> None:
    """List the model in its root's models.config, and add whichever server files the root lacks."""
    root = base.parent
    with locked(root, wait_seconds=-1):
        for template in resources.files(__package__).joinpath("deployment").iterdir():
            if not (root / template.name).exists():
                write_text(root / template.name, template.read_text(encoding="utf-8"))
        before = (root / CONFIG).read_bytes().decode("utf-8")
        if (after := with_model(before, base.name, root / CONFIG)) != before:
            write_text(root / CONFIG, after)


def with_model(text: str, name: str, path: Path) -> str:
    """The config with an entry for `name`. The text is edited, not rewritten, so comments and order stay."""
    from google.protobuf import text_format
    from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

    try:
        wanted = text_format.Parse(text, ModelServerConfig())
    except text_format.ParseError as error:
        raise UserError(f"{path} is not a valid server config ({error}). Fix it, then export again.") from None
    if any(entry.name == name for entry in wanted.model_config_list.config):
        return text
    entry = wanted.model_config_list.config.add(name=name, base_path=f"{MOUNT}/{name}", model_platform="tensorflow")
    block = f"  config {{\n{text_format.MessageToString(entry, indent=4)}  }}\n"
    # The list ends at the last brace that isn't in a comment: the parser says which that is.
    braces = [at for at, character in enumerate(text) if character in "}>"]
    for candidate in [
        *(text[:at] + block + text[at:] for at in braces[::-1]),
        f"{text}\nmodel_config_list {{\n{block}}}\n",
    ]:
        try:
            if text_format.Parse(candidate, ModelServerConfig()) == wanted:
                return candidate
        except text_format.ParseError:
            continue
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
