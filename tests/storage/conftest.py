import contextlib
import hashlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.hub import stand_in_hub


@pytest.fixture
def serve():
    """Starts a server on loopback for a handler, with its `url`."""
    with contextlib.ExitStack() as servers:

        def start(handler):
            quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
            server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), quiet))
            server.url = f"http://127.0.0.1:{server.server_port}"
            server.handle_error = lambda *_: None  # Clients hang up on purpose.
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            servers.callback(server.shutdown)
            return server

        yield start


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        web = self.server
        data = web.files.get(unquote(urlsplit(self.path).path[1:]))
        if status := web.status or (404 if data is None else None):
            return self.send_error(status)
        start, end = 0, len(data)
        span = web.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and int(span[1]) >= len(data):
            return self.send_error(416)
        self.send_response(206 if span else 200)
        if span:
            start, end = int(span[1]), min(end, int(span[2]) + 1)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
        if web.names_sizes:
            self.send_header("Content-Length", end - start)
        self.send_header("ETag", f'"{hashlib.md5(data).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            web.ranges.append((start, end))
            body = data[start:end][: web.cut_after]
            for at in range(0, len(body), 100_000):
                self.wfile.write(body[at : at + 100_000])
                time.sleep(web.pause)
        return None

    do_HEAD = do_GET


@pytest.fixture
def web(serve):
    """A web server of `files`, which records the `ranges` that it begins to send."""
    server = serve(_Files)
    vars(server).update(files={}, ranges=[], serves_ranges=True, names_sizes=True)
    vars(server).update(status=None, cut_after=None, pause=0)
    return server


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, with the storage `options` for it. `commit` writes to org/set."""
    from huggingface_hub import get_session

    def stay_here(request):
        if request.url.host != "127.0.0.1":
            pytest.fail(f"a request was about to go to {request.url.host}")

    hooks = get_session().event_hooks
    monkeypatch.setitem(hooks, "request", [stay_here, *hooks["request"]])
    with stand_in_hub(tmp_path / "home") as hub:
        hub.options = {"endpoint": hub.endpoint, "token": False}

        def publish(files):
            for name, data in files.items():
                (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "set" / name).write_bytes(data)
            return hub.publish("org/set", tmp_path / "set")

        hub.commit = publish
        yield hub
