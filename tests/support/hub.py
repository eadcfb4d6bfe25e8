"""A stand-in for the Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

ROUTE = re.compile(
    r"(/api/models|/api/datasets|/datasets)?/(?P<repo>[^/]+/[^/]+)"
    r"(/(?P<action>revision|resolve|tree)/(?P<revision>[^/]+)(/(?P<name>.*))?)?"
)


class Hub:
    def __init__(self, endpoint, home):
        self.endpoint = endpoint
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
        self.rule = lambda path: None  # Or the status to answer with.
        self.serves_ranges = True

    def publish(self, repo, folder, branch="main"):
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[repo, branch] = self.revisions[repo, commit] = commit, files
        return commit


def _tree(files):
    folders = {str(folder) for path in files for folder in Path(path).parents[:-1]}
    return [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)] + [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in files.items()
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        if status := hub.rule(url.path):
            return self.reply(status, b"", {})
        route = ROUTE.fullmatch(url.path)
        revision = route and unquote(route["revision"] or "main")
        if not (found := route and hub.revisions.get((route["repo"], revision))):
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        (commit, files), name = found, unquote(route["name"] or "")
        if route["action"] == "resolve":
            return self.send_file(name, files, commit)
        if route["action"] == "tree":
            is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            head = name and f"{name}/"
            answer = [
                each
                for each in _tree(files)
                if each["path"].startswith(head)
                and (is_deep or "/" not in each["path"][len(head) :])
            ]
            if not answer:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            siblings = [{"rfilename": file} for file in files]
            answer = {"id": route["repo"], "sha": commit, "siblings": siblings}
        return self.reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def send_file(self, name, files, commit):
        if name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, is_large = files[name], name.endswith(".safetensors")
        etag = (hashlib.sha256 if is_large else hashlib.sha1)(data).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.hub.serves_ranges:
            return self.reply(206, data[int(span[1]) : int(span[2]) + 1], headers)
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
    """The client reads its settings on import, so give `environment` to a new process.

    For `hf://` URLs, the storage option `endpoint` is enough.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}", Path(home))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
