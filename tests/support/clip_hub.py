"""The stand-in hub, with the requests that an upload makes. Weights go by Git LFS."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.support.hub import Hub, _Handler

TOKEN = "made-up-token"


class WritableHub(Hub):
    def __init__(self, endpoint, home):
        super().__init__(endpoint, home)
        self.endpoint = endpoint
        self.environment |= {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"}
        self.private = {}  # By repository.
        self.blobs = {}

    def files(self, repo):
        return self.revisions.get((repo, "main"), (None, {}))[1]


class _UploadHandler(_Handler):
    @property
    def authorized(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_GET(self):
        hub = self.server.hub
        for repo, private in hub.private.items():
            if private and f"/{repo}" in self.path and not self.authorized:
                return self.reply(401, b"", {})
            if self.path == f"/api/models/{repo}":
                return self.answer({"id": repo, "private": private})
        return super().do_GET()

    do_HEAD = do_GET

    def do_PUT(self):
        data = self.body()
        self.server.hub.blobs[hashlib.sha256(data).hexdigest()] = data
        self.reply(200, b"", {})

    def do_POST(self):
        hub, body = self.server.hub, self.body()
        if not self.authorized:
            return self.reply(401, b"", {})
        if "/commit/" in self.path:
            return self.commit("/".join(self.path.split("/")[3:5]), body)
        request = json.loads(body)
        if self.path == "/api/repos/create":
            repo = f"{request['organization']}/{request['name']}"
            status = 409 if repo in hub.private else 200
            private = request.get("private") or request.get("visibility") == "private"
            hub.private.setdefault(repo, private)
            return self.answer({"url": f"{hub.endpoint}/{repo}"}, status)
        if "/preupload/" in self.path:
            modes = {True: "lfs", False: "regular"}
            files = [
                {**file, "uploadMode": modes[file["path"].endswith(".bin")], "shouldIgnore": False}
                for file in request["files"]
            ]
            return self.answer({"files": files})
        actions = {"upload": {"href": f"{hub.endpoint}/blobs"}}
        return self.answer({"objects": [{**o, "actions": actions} for o in request["objects"]]})

    def commit(self, repo, body):
        hub, files = self.server.hub, {}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = hub.blobs[line["value"]["oid"]]
        commit = hashlib.sha1(body).hexdigest()
        hub.revisions[repo, "main"] = hub.revisions[repo, commit] = commit, files
        self.answer({"commitOid": commit, "commitUrl": f"{hub.endpoint}/{repo}/commit/{commit}"})

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, value, status=200):
        self.reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def reply(self, status, body, headers):
        super().reply(status, body, headers)
        if self.command == "POST":
            self.wfile.write(body)


@contextmanager
def writable_hub(home):
    with ThreadingHTTPServer(("127.0.0.1", 0), _UploadHandler) as server:
        server.hub = WritableHub(f"http://127.0.0.1:{server.server_port}", Path(home))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
