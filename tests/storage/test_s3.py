import io
import json
import os
import re
from http.server import BaseHTTPRequestHandler

import pytest

from pipeline.errors import RefusedError, ReplacedError, StorageError
from pipeline.storage import Storage
from pipeline.storage.s3 import AWS_ENDPOINT, PART_BYTES
from tests.support.s3 import KEY, SECRET, client


class InstanceMetadata(BaseHTTPRequestHandler):
    """A stand-in for EC2's metadata service, which is busy for its first `misses` look-ups."""

    def do_GET(self):
        if self.path.endswith("/security-credentials/"):
            self.server.misses -= 1
            if self.server.misses >= 0:
                return self.send_error(503)
        keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}
        role = json.dumps({**keys, "Expiration": "2100-01-01T00:00:00Z"})
        body = (role if self.path.endswith("/role") else "role").encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body)

    do_PUT = do_GET


@pytest.fixture
def instance(serve, s3, monkeypatch, tmp_path):
    """This process has no credentials but those of the stand-in."""
    server = serve(InstanceMetadata)
    server.entry = Storage().put(f"{s3}/a.tar", b"a")
    for name in [name for name in os.environ if re.match("AWS_(?!ENDPOINT|DEFAULT)", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    server.options = {"config_kwargs": {"user_agent_extra": tmp_path.name}}  # For a new client.
    return server


def test_a_missed_fetch_of_instance_credentials_passes(instance):
    instance.misses = 2
    assert Storage(instance.options).open(instance.entry).read() == b"a"
    assert instance.misses == -1


def test_a_node_without_credentials_says_so_and_may_still_get_them(instance, monkeypatch):
    monkeypatch.setattr("pipeline.storage.retry.CREDENTIALS_SECONDS", 0)
    storage, instance.misses = Storage(instance.options, patience=300), 1
    with pytest.raises(StorageError, match="instance role") as caught:
        storage.read(instance.entry.url)
    assert not isinstance(caught.value, RefusedError)
    assert storage.read(instance.entry.url) == b"a"


def test_with_the_instance_role_turned_off_missing_credentials_last(instance, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(RefusedError, match="credentials"):
        Storage(instance.options).read(instance.entry.url)


def checksum_headers(proxy):
    return {name for each in proxy.requests for name in each.headers if "checksum" in name}


def test_only_aws_gets_botocores_checksums_and_other_stores_a_signed_body(s3, proxy, monkeypatch):
    storage = Storage(proxy.options["output"])
    storage.read(storage.put(f"{s3}/a.tar", b"a").url)
    assert not checksum_headers(proxy)
    assert proxy.requests[0].headers["x-amz-content-sha256"].startswith("ca978112")

    assert AWS_ENDPOINT.fullmatch("https://s3.us-west-2.amazonaws.com")
    assert not AWS_ENDPOINT.fullmatch("https://amazonaws.com.storage.example.com")
    monkeypatch.setattr("pipeline.storage.s3.AWS_ENDPOINT", re.compile(proxy.endpoint))
    storage.put(f"{s3}/a.tar", b"a")
    assert "x-amz-checksum-crc32" in checksum_headers(proxy)


def test_the_users_own_choice_of_checksums_is_kept(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    Storage(proxy.options["output"]).put(f"{s3}/a.tar", b"a")
    assert "x-amz-checksum-crc32" in checksum_headers(proxy)


def test_a_store_that_ignores_if_none_match_is_found_out(serve, s3_endpoint):
    class Careless(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Length", 0)
            self.end_headers()

        protocol_version = "HTTP/1.1"

    storage = Storage({"endpoint_url": serve(Careless).url})
    assert storage.create("s3://bucket/lease", b"mine")
    assert not storage.honours_exclusive_create("s3://bucket/lease", b"mine")


@pytest.mark.parametrize("size", [10, 2 * PART_BYTES + 5])
def test_a_move_gives_the_new_version_and_passes_no_byte_through_us(s3, s3_endpoint, proxy, size):
    old = Storage().put(f"{s3}/a.tar", io.BytesIO(data := os.urandom(size)))
    faults = ["lose-reply", 503]
    proxy.rule = lambda request: faults.pop() if faults and request.method == "PUT" else None
    new = Storage(proxy.options["output"]).move(old, f"{s3}/trash/a.tar")
    assert Storage().list(s3) == {"trash/a.tar": new}
    assert (Storage().read(new.url) == data, faults) == (True, [])
    # An ETag ends in its number of parts. Its digest is each store's own for several of them.
    assert new.version.split("-")[2:] == old.version.split("-")[2:]
    assert "GET" not in {request.method for request in proxy.requests}
    assert max(int(each.headers.get("content-length", 0)) for each in proxy.requests) in range(999)
    assert not client(s3_endpoint).list_multipart_uploads(Bucket=s3[5:]).get("Uploads")


@pytest.mark.parametrize("moment", ["PUT", "HEAD"], ids=["before the copy", "after it"])
def test_an_object_that_is_replaced_during_its_move_stays(s3, proxy, moment):
    def replace_it(request):
        if request.method == moment and request.path.endswith("b.tar"):
            Storage().put(f"{s3}/a.tar", b"new")

    old, proxy.rule = Storage().put(f"{s3}/a.tar", b"old"), replace_it
    with pytest.raises(ReplacedError):
        Storage(proxy.options["output"]).move(old, f"{s3}/b.tar")
    assert Storage().read(f"{s3}/a.tar") == b"new"
