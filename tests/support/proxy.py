"""A loopback proxy in front of the real S3 server, which adds latency and faults."""

import contextlib
import http.client
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown", 507: "XMinioStorageFull"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    offset: int
    headers: dict = field(default_factory=dict, compare=False)
    """By their names in lower case."""

    def reads(self, name):
        return self.method == "GET" and self.path.endswith(name)

    def writes(self, name):
        return self.method == "PUT" and self.path.endswith(name)


class Proxy(ThreadingHTTPServer):
    """`rule(request)` gives None, a status, or `reset`, `cut`, `hang` or `lose-reply`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.rule = lambda request: None
        self.latency = 0.0
        self.requests, self.faults = [], []
        self.closed = threading.Event()

    @property
    def options(self):
        return {side: {"endpoint_url": self.endpoint} for side in ("input", "output")}

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


@contextlib.contextmanager
def proxy_to(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closed.set()
            proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self.reset()
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(self.path), offset, headers)
        self.server.requests.append(request)
        time.sleep(self.server.latency)
        if fault := self.server.rule(request):
            self.server.faults.append(fault)
        if fault == "hang":
            self.server.closed.wait()
        if fault in ("reset", "hang"):
            return self.reset()
        if isinstance(fault, int):
            error = f"<Error><Code>{CODES[fault]}</Code><Message>{CODES[fault]}</Message></Error>"
            return self.reply(fault, [("Content-Length", len(error))], error.encode())
        status, headers, data = self.forward(body)
        if fault != "lose-reply":
            self.reply(status, headers, data[: len(data) // 2] if fault == "cut" else data)
        return self.reset() if fault else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            data = reply.read()
        headers = {name.title(): value for name, value in reply.getheaders()}
        headers.pop("Connection", None)
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(data)
        return reply.status, headers.items(), data

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()

    def log_message(self, *_):
        pass
