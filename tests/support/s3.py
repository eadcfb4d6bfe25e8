"""A real S3 server on loopback: SeaweedFS where `weed` is installed, else moto's."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import botocore.config
import botocore.session

from tests.support.commands import free_ports, wait_until

KEY, SECRET = "made-up-key-id", "made-up-secret-value"


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def client(endpoint):
    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )


def new_bucket(endpoint):
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    client(endpoint).create_bucket(Bucket=name)
    return f"s3://{name}"


def upload(folder, url):
    from pipeline.storage import Storage

    for path in Path(folder).rglob("*"):
        if path.is_file():
            Storage().put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    return url


def download(url, folder):
    from pipeline.storage import Storage

    for name, entry in Storage().list(url).items():
        Storage().put(str(Path(folder) / name), Storage().read(entry.url))
    return Path(folder)


def _weed_command(folder, port, others):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = ["s3.port.grpc"]
    ports += [
        f"{part}.port{end}" for part in ("master", "volume", "filer") for end in ("", ".grpc")
    ]
    return [
        *("weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", f"-s3.config={folder}/s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"),
        *("-volume.max=2000", "-master.volumeSizeLimitMB=64", "-volume.preStopSeconds=0"),
        "-master.resumeState=false",
        *(f"-dir={folder}", f"-filer.localSocket={folder}/f", f"-s3.localSocket={folder}/s"),
        *(f"-{name}={number}" for name, number in zip(ports, others, strict=True)),
    ]


def _writable(endpoint):
    try:
        for _ in range(2):
            bucket = new_bucket(endpoint).removeprefix("s3://")
            client(endpoint).put_object(Bucket=bucket, Key="probe", Body=b"probe")
        return True
    except Exception:
        return False


@contextlib.contextmanager
def s3_server():
    """Yields the endpoint."""
    port, *others = free_ports(8)
    with tempfile.TemporaryDirectory(prefix="s3-") as name:
        folder = Path(name)
        if shutil.which("weed"):
            command = _weed_command(folder, port, others)
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with open(folder / "log", "wb") as log:
            server = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=folder, env={**os.environ, "HOME": name}
            )
        try:
            endpoint = f"http://127.0.0.1:{port}"
            wait_until(lambda: server.poll() is not None or _writable(endpoint))
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            yield endpoint
        finally:
            server.kill()
            server.wait()
