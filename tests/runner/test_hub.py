"""Models from the Hub, against a stand-in for it on this machine."""

import hashlib
import json
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_url

from kvexp.errors import KvexpError
from kvexp.models import snapshots

COMMIT = "ab" * 20


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()} | {"consolidated.safetensors": b"again"}
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if server.silent:
                ended.wait()
                return
            if "/tree/" in path:
                entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "own/tiny", "sha": COMMIT}).encode()
            else:
                server.fetched.add(name := path.rpartition("/")[2])
                body = files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.silent, server.fetched, server.cache = False, set(), tmp_path / "cache"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    assert hf_hub_url("own/tiny", "config.json").startswith(endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(snapshots, "HUB_SECONDS", 0.5)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    ended.set()
    server.shutdown()
    server.server_close()


def test_a_timeout_that_means_never_does_not_stop_a_download(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    assert (snapshots.fetch("own/tiny", ["config.json"], what="model").folder / "config.json").is_file()


def test_a_cached_model_needs_no_hub_and_shows_no_bar(job, hub, no_mlflow, loads, capsys):
    model = "model.name=own/tiny"
    first = job.run(model, "ratio=0.25")
    assert "model.safetensors" in hub.fetched and "consolidated.safetensors" not in hub.fetched
    capsys.readouterr()
    job.run(model, "ratio=0.25")
    assert capsys.readouterr().err == "Every result is stored already; recompute=true computes them again.\n"

    hub.silent = True
    assert list(job.run(model, "ratio=0.25")["run"]) == list(first["run"]) and len(loads) == 1

    hub.shutdown()
    hub.server_close()
    assert list(job.run(model)["status"]) == ["complete"] * 4 and len(loads) == 2
    with pytest.raises(KvexpError, match="model: own/other is neither a folder nor a reachable Hub repository"):
        job.run("model.name=own/other")


def test_a_snapshot_sent_to_another_machine_fetches_its_files_there(hub):
    snapshot = snapshots.fetch("own/tiny", ["config.json"], what="model")
    sent = pickle.dumps(snapshot)
    shutil.rmtree(hub.cache)
    arrived = pickle.loads(sent)
    assert arrived.digest == COMMIT and [path.name for path in arrived.folder.iterdir()] == ["config.json"]
