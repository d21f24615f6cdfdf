"""What the Hub's refusals become, against a stand-in for it on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_url

from kvexp.errors import KvexpError
from kvexp.models.snapshots import NotPublished, fetch


class Hub(BaseHTTPRequestHandler):
    """As the real one does, it describes a gated repository to anyone, and refuses only its files."""

    def do_GET(self):
        status, code, body = 200, None, {"id": "own/gated", "sha": "ab" * 20}
        if "/missing" in self.path:
            status, code = 404, "RepoNotFound"
        elif "/forbidden" in self.path:
            status = 403
        elif "/revision/old" in self.path:
            status, code = 404, "RevisionNotFound"
        elif "/tree/" in self.path:
            body = [{"type": "file", "path": "config.json", "size": 2, "oid": "a"}]
        elif "/resolve/" in self.path:
            status, code = 401, "GatedRepo"
        text = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(text if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    assert hf_hub_url("own/gated", "config.json").startswith(endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "revision", "kind", "message"),
    [
        ("own/gated", None, KvexpError, "model: own/gated is gated. Accept its terms .* `hf auth login`"),
        ("own/gated", "old", KvexpError, "has no revision old"),
        ("own/missing", None, NotPublished, "neither a folder nor on the Hub"),
        ("own/forbidden", None, KvexpError, "nor a reachable Hub repository"),
    ],
)
def test_each_refusal_is_named(hub, name, revision, kind, message):
    for _ in range(2):  # the first attempt leaves traces in the cache
        with pytest.raises(KvexpError, match=message) as raised:
            fetch(name, ["config.json"], what="model", revision=revision)
        assert raised.type is kind
