"""Model cards, and --push_to_hub against a mock of the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants

from samestep.utils import UserError
from tests.engine import toy
from tests.support.runs import logged


def test_a_card_has_the_base_data_options_and_scores_and_no_private_path(tmp_path):
    data = (str(tmp_path / "private/shop.csv"), "some-org/some-set", "http://me:secret@127.0.0.1/a.tar?key=secret")
    options = {"train_data": data, "pretrained_weights": "some-org/base-1.5b", "ema_decay": 0.9}
    toy.train(tmp_path / "a", **options)
    losses = logged(tmp_path / "a", "val/loss")
    card = ModelCard.load(tmp_path / "a/model/README.md")
    assert card.data.base_model == ["some-org/base-1.5b"]
    assert "Training data: `shop.csv`, `some-org/some-set`, `a.tar`" in card.text
    assert f"| loss | {losses[0]:.4g} | {losses[9]:.4g} |" in card.text
    assert "| ema_decay | `0.9` |" in card.text
    assert not any(word in card.content for word in ("private", "secret", str(tmp_path)))

    toy.train(tmp_path / "b", save_every=2, log_every=4, **options)
    toy.train(tmp_path / "b", start_epoch=1, **options | {"train_data": "moved.csv"})
    for name in ("model/README.md", "best/README.md"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path:
            return self.send(200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.server.files])
        self.send(404 if self.server.private is None else 200, {"id": "me/toy", "private": self.server.private})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{hub.server_port}/me/toy"
        if hub.refuses and hub.refuses in self.path:
            self.send(403, {"error": "no rights"})
        elif self.path == "/api/repos/create":
            if hub.private is None:  # a repository that exists keeps its visibility
                hub.private = json.loads(body).get("visibility") == "private"
            self.send(200, {"url": address})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.send(200, {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {each["path"]: base64.b64decode(each["content"]) for each in files}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.send(200, {"commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.send(200, {})

    def send(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private, server.files, server.refuses = None, {}, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": address, "HF_TOKEN": "hf_mock", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        # The client has read its environment already.
        for name, value in {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


def test_the_best_model_is_uploaded_privately_and_a_failed_upload_can_be_repeated(hub, tmp_path):
    hub.refuses = "/commit/"
    with pytest.raises(UserError, match="tries the upload again"):
        toy.train(tmp_path, push_to_hub="toy")
    hub.refuses = None
    toy.train(tmp_path, push_to_hub="toy")
    assert hub.private is True
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "best").iterdir()}
    assert "README.md" in hub.files


def test_an_upload_removes_an_earlier_models_files_and_nothing_else(hub, tmp_path):
    hub.files = dict.fromkeys(
        ("adapter/adapter_config.json", "adapter_model.safetensors", "LICENSE", "demo/app.py"), b""
    )
    toy.train(tmp_path, push_to_hub="toy", max_steps=1)
    assert set(hub.files) == {"LICENSE", "demo/app.py", *(path.name for path in (tmp_path / "best").iterdir())}


def test_a_public_repository_or_a_missing_login_is_refused_before_training(hub, tmp_path):
    toy.train(tmp_path / "public", push_to_hub="me/toy", hub_public=True, max_steps=1)
    assert hub.private is False
    with pytest.raises(UserError, match="Add --hub_public"):
        toy.train(tmp_path / "private", push_to_hub="me/toy")
    hub.refuses = "/create"
    hub.private = None
    with pytest.raises(UserError, match="hf auth login"):
        toy.train(tmp_path / "private", push_to_hub="me/toy")
    assert not (tmp_path / "private/checkpoints").exists()
