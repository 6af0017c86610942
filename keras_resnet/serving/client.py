"""A client of TF Serving's REST API."""

import base64
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import requests

from keras_resnet.console import note
from keras_resnet.data.decoding import opened
from keras_resnet.data.parallel import in_batches
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.predictions import NOT_FINITE, Result
from keras_resnet.inference.runtimes import OK
from keras_resnet.serving.deploy import REST_TIMEOUT
from keras_resnet.tasks import Task, task_of_reply

FILES_PER_REQUEST = 8
# The output that names every class, where "labels" has only the best few.
CLASS_NAMES = "class_names"
NO_ANSWER = f"the server can't decode it (send JPEG, PNG or still WebP), or {NOT_FINITE}"
UNNAMED = "This export names only its {} best classes, so the others go by number. Export the run again for names."


def predict_remotely(server: str, model: str, files: Sequence[Path], top: int, timeout: float) -> Iterator[Result]:
    """`server` is the REST port's address, or a model's whole URL, which can name a version."""
    url = (server if "://" in server else f"http://{server}").rstrip("/").removesuffix(":predict")
    if "/v1/models/" not in url:
        name = Path(model)
        is_version = name.name.isdigit() and name.parent.name
        url += "/v1/models/" + (f"{quote(name.parent.name)}/versions/{name.name}" if is_version else quote(name.name))
    with requests.Session() as session:
        post = functools.partial(_post, session, f"{url}:predict", timeout)
        note_once = functools.cache(note)
        for batch in in_batches(files, FILES_PER_REQUEST):
            for file, row in zip(batch, _rows(post, batch), strict=True):
                if isinstance(row, str):
                    yield Result.failed(file, row)
                elif task := _task_of(row):
                    yield Result.of(task, file, task.served_prediction(_top(row, top, note_once), top), row)


def _rows(post: Callable[[list[bytes]], list[Any]], files: list[Path]) -> Iterator[dict[str, Any] | str]:
    """Each file's row of the reply, or the reason that it has none."""
    contents, unreadable = [], {}
    for file in files:
        try:
            # Files that are no images never leave this machine.
            with opened(file):
                contents.append(file.read_bytes())
        except UnreadableImage as error:
            unreadable[file] = str(error)
    rows = iter(post(contents) if contents else ())
    for file in files:
        if file in unreadable or not (row := next(rows))[OK]:
            yield unreadable.get(file, NO_ANSWER)
        else:
            # Exports before format version 4 call such a row ok.
            yield row if _is_strict_json(row) else NOT_FINITE


def _is_strict_json(row: dict[str, Any]) -> bool:
    try:
        return bool(json.dumps(row, allow_nan=False))
    except ValueError:
        return False


def _task_of(row: dict[str, Any]) -> type[Task] | None:
    return task_of_reply({name: row[name] for name in row if name != CLASS_NAMES})


def _top(row: dict[str, Any], top: int, warn: Callable[[str], None]) -> dict[str, Any]:
    """A row of probabilities, with at least `top` labels and scores."""
    if "probabilities" not in row:
        return row
    probabilities, served = row["probabilities"], len(row["labels"])
    more = np.argsort(np.negative(probabilities), kind="stable")[served:top].tolist()
    if more and CLASS_NAMES not in row:
        warn(UNNAMED.format(served))
    names = [row[CLASS_NAMES][index] if CLASS_NAMES in row else f"class {index}" for index in more]
    return row | {"labels": row["labels"] + names, "scores": row["scores"] + [probabilities[index] for index in more]}


def _post(session: requests.Session, url: str, timeout: float, contents: list[bytes]) -> list[Any]:
    body = {"instances": [{"b64": base64.b64encode(content).decode()} for content in contents]}
    try:
        response = session.post(url, json=body, timeout=timeout)
    except requests.Timeout:
        raise UserError(
            f"{url} did not answer within {timeout:g} seconds. Check the server, or raise --timeout."
        ) from None
    except (requests.RequestException, ValueError) as error:
        raise UserError(
            f"Can't reach {url} ({type(error).__name__}). Is the server up, and is that its REST port?"
        ) from None
    try:
        reply = response.json()
        if response.status_code == requests.codes.gateway_timeout:
            raise UserError(
                f"{url} reached the server's own time limit before --timeout ({reply['error']}). "
                f"Start the server with {REST_TIMEOUT}."
            )
        if not response.ok:
            raise UserError(f"{url} answered {response.status_code}: {reply['error']}")
        rows = reply["predictions"]
        if len(rows) == len(contents) and all(OK in row and _task_of(row) for row in rows):
            return rows
    except (requests.JSONDecodeError, KeyError, TypeError):
        pass
    raise UserError(f"{url} answered {response.status_code}, but not as TF Serving does for a keras-resnet export.")
