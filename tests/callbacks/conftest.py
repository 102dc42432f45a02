import http.server
import json
import threading

import pytest


@pytest.fixture
def mail(monkeypatch):
    """A loopback server. The path says how it answers."""
    received, released = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if self.path == "/silent":
                released.wait(30)
            else:
                self.send_response(int(self.path[1:]))
                self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        released.set()
        server.shutdown()


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The real package, offline."""
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return pytest.importorskip("wandb")
