"""A stand-in for the Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Hub:
    def __init__(self, endpoint, home):
        self.environment = {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        self.cache = home / "hub"
        self.revisions = {}  # (repo, branch or commit) -> (commit, {path: bytes})
        self.downloads = []  # The path of each whole file that was sent.
        self.seconds_for_weights = 0.0

    def publish(self, repo, folder, branch="main"):
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[repo, branch] = self.revisions[repo, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        about = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)", path)
        match = about or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        found = match and hub.revisions.get((match[1], unquote(match[2])))
        if not found:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        commit, files = found
        if about:
            info = {"id": match[1], "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self.reply(200, json.dumps(info).encode(), {})
        return self.send_file(unquote(match[3]), files, commit)

    do_HEAD = do_GET

    def send_file(self, name, files, commit):
        if name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, is_large = files[name], name.endswith(".safetensors")
        etag = (hashlib.sha256 if is_large else hashlib.sha1)(data).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if span := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, data[: int(span[1]) + 1], headers)
        if self.command == "GET":
            self.server.hub.downloads.append(name)
            time.sleep(self.server.hub.seconds_for_weights * is_large)
        return self.reply(200, data, headers)

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in_hub(home):
    """The client reads its settings on import, so give `environment` to a new process."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}", Path(home))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
