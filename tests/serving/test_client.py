import base64
import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.serving import client
from keras_resnet.serving.session import ServedModel
from tests.helpers import picture


@pytest.fixture(scope="module")
def server(served):
    """Follows the row format of TF Serving's REST specification, and runs the real export."""

    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "slow" in self.path:
                return released.wait(60)
            status, reply = 404, {"error": "Servable not found for request"}
            if "limited" in self.path:
                status, reply = 504, {"error": "Timed out waiting for notification"}
            if self.path in ("/v1/models/colours:predict", "/v1/models/colours/versions/1:predict"):
                outputs = served(image_bytes=[base64.b64decode(each["b64"]) for each in request["instances"]])
                rows = zip(*(value.tolist() for value in outputs.values()), strict=True)
                status, reply = 200, {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply, default=bytes.decode).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as double:
        threading.Thread(target=double.serve_forever).start()
        yield f"http://127.0.0.1:{double.server_port}"
        released.set()
        double.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("model", ["colours", "saved_models/colours/1"])
def test_the_client_gets_the_runs_answers(server, model, photo_run, photos, capsys):
    found = []
    for arguments in [model, "--server", server], [str(photo_run.folder)]:
        assert main(["predict", arguments[0], str(photos / "test"), "--json", *arguments[1:]]) == 0
        found.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert len(found[0]) == 12
    for remote, local in zip(*found, strict=True):
        assert [remote[key][0] for key in ("labels", "indices")] == [local[key][0] for key in ("labels", "indices")]
        assert remote["scores"] == pytest.approx(local["scores"], abs=0.02)


def test_top_ten_gives_ten_and_nan_is_no_answer(digits_version, tmp_path, monkeypatch, capsys):
    version, file = digits_version, tmp_path / "a.png"
    picture(8, 8).convert("L").save(file)
    outputs = ServedModel(version)(image_bytes=[file.read_bytes()])
    row = json.loads(json.dumps({name: rows.tolist()[0] for name, rows in outputs.items()}, default=bytes.decode))
    monkeypatch.setattr(client, "_post", lambda *_: [row])

    def ask(top, status=0):
        assert main(["predict", "digits", str(file), "--server", "127.0.0.1", "--json", "--top", str(top)]) == status
        output, errors = capsys.readouterr()
        return output and json.loads(output), errors

    (local,) = kr.load(version).predict(file, labels=True, top=10)
    for top in 3, 7, 10, 20:
        remote = ask(top)[0]
        assert (remote["labels"], remote["indices"]) == (local["labels"][:top], local["indices"][:top])
        assert remote["scores"] == pytest.approx(local["scores"][:top], abs=1e-4)
    assert len(row["labels"]) == 5 and len(remote["labels"]) == 10
    # As exports of 0.3.0 answer.
    del row["class_names"]
    older, errors = ask(10)
    assert older == remote | {"labels": remote["labels"][:5] + [f"class {n}" for n in remote["indices"][5:]]}
    assert "names only its 5 best" in errors
    row["scores"][0] = float("nan")
    output, errors = ask(1, status=1)
    assert not output and "NaN or infinite" in errors


def test_failures_are_one_clear_line(server, tmp_path, capsys):
    picture().save(tmp_path / "a.tiff")
    for model, url, message in [
        ("colours", server, "the server can't decode it"),
        ("absent", server, "404: Servable not found"),
        ("limited", server, "Start the server with --rest_api_timeout_in_ms"),
        ("slow", server, "within 0.5 seconds"),
        ("colours", f"127.0.0.1:{free_port()}", "Can't reach"),
    ]:
        assert (
            main(["predict", model, str(tmp_path), "--server", url, "--timeout", "0.5" if model == "slow" else "30"])
            == 1
        )
        assert message in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server on PATH")
def test_the_real_server(version, photos):
    """The server can't be told to bind to loopback, so it gets a network namespace with nothing else."""
    script = """
    ip link set lo up
    tensorflow_model_server --rest_api_port=8501 --model_name=colours --model_base_path="$1" >&2 &
    trap 'kill $!' EXIT
    for attempt in $(seq 60); do
        "$2" -m keras_resnet predict colours "$3" --server 127.0.0.1:8501 --json && exit
        sleep 1
    done
    exit 1
    """
    command = ["unshare", "--user", "--map-root-user", "--net", "sh", "-ec", script, "sh"]
    done = subprocess.run([*command, version.parent, sys.executable, photos / "test"], capture_output=True, check=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(rows) == 12 and all(row["labels"][0] == row["file"].split("/")[-2] for row in rows)
