"""The real hub client against a mock hub on loopback."""

import hashlib
import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

import keras_resnet as kr
from keras_resnet.models.pretrained.hub import REVISIONS, WEIGHTS_FILE, read_hub

NAME = "timm/resnet18.a1_in1k"
PINNED, LATEST = REVISIONS[NAME], "f" * 40
TENSORS = {
    "conv1.weight": np.zeros((4, 3, 7, 7), "float32"),
    "layer1.0.conv1.weight": np.zeros((4, 4, 3, 3), "float32"),
}


def files(crop_fraction):
    return {
        WEIGHTS_FILE: safetensors.numpy.save(TENSORS),
        "config.json": json.dumps({"pretrained_cfg": {"crop_pct": crop_fraction}}).encode(),
        "README.md": b"---\nlicense: mit\n---\n",
    }


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, file = self.path.split("/")[-2:]
        commit = self.server.main if revision == "main" else revision
        content = self.server.commits[commit].get(file, b"")
        self.server.requests += 1
        self.send_response(self.server.status or (200 if content else 404))
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


def use_endpoint(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def server(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    # The client reads the proxy variables when it opens its session.
    huggingface_hub.close_session()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.commits, mock.main, mock.status, mock.requests = {PINNED: files(0.95), LATEST: files(0.5)}, LATEST, None, 0
        use_endpoint(monkeypatch, f"http://127.0.0.1:{mock.server_port}")
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()
    huggingface_hub.close_session()


def failure(name=NAME):
    start = time.monotonic()
    with pytest.raises(kr.UserError, match=f"hf download {name}") as caught:
        read_hub(name)
    assert time.monotonic() - start < 5
    return str(caught.value)


def test_default_weights_stay_at_their_revision_and_then_need_no_request(server):
    assert read_hub("other/model").record.preprocessing.crop_fraction == 0.5
    assert read_hub(NAME).record.preprocessing.crop_fraction == 0.95
    server.requests = 0
    assert (read_hub(NAME).record.licence, server.requests) == ("mit", 0)


@pytest.mark.parametrize(
    ("status", "advice"), [(401, "HF_TOKEN"), (403, "403"), (404, "Check the name"), (429, "Wait"), (503, "later")]
)
def test_a_refusal_is_explained_after_one_request(server, status, advice):
    server.status = status
    assert advice in failure()
    assert server.requests == 1


@pytest.mark.parametrize("proxy", ["http://me:secret@127.0.0.1:{mock}", "http://127.0.0.1:{closed}", "ftp://127.0.0.1"])
def test_a_failing_proxy_is_named_without_its_password(server, monkeypatch, proxy):
    use_endpoint(monkeypatch, f"https://127.0.0.1:{server.server_port}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", proxy.format(mock=server.server_port, closed=closed.getsockname()[1]))
        message = failure()
    assert "the proxy in HTTPS_PROXY" in message and "secret" not in message


def test_a_silent_hub_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_endpoint(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "Timeout" in failure()


def test_offline_a_missing_config_stops_and_a_missing_card_does_not(server, monkeypatch, capsys):
    for file in WEIGHTS_FILE, "config.json":
        huggingface_hub.hf_hub_download(NAME, file, revision=PINNED)
    huggingface_hub.hf_hub_download("other/model", WEIGHTS_FILE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert failure("other/model").startswith("config.json of other/model is not in the cache")
    assert read_hub(NAME).record.preprocessing.crop_fraction == 0.95
    assert "licence is not recorded" in capsys.readouterr().err


def test_a_repository_without_a_config_is_known_as_such_offline(server, monkeypatch, capsys):
    del server.commits[LATEST]["config.json"]
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert read_hub("other/model").record.preprocessing.crop_fraction == 0.875
        assert "has no config.json" in capsys.readouterr().err


@pytest.mark.parametrize(("main", "crop_fraction"), [(PINNED, 0.95), (LATEST, 0.5)])
def test_a_cache_filled_from_main_serves_offline(server, monkeypatch, capsys, main, crop_fraction):
    server.main = main
    for file in server.commits[main]:
        huggingface_hub.hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_hub(NAME).record.preprocessing.crop_fraction == crop_fraction
    assert (LATEST in capsys.readouterr().err) == (main == LATEST)
