"""What a worker takes over of the driver's own S3 server."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from pipeline.execution.cluster.endpoint import CA_BUNDLE, Endpoint
from pipeline.storage import Storage
from tests.support.commands import free_ports, wait_until
from tests.support.s3 import KEY, SECRET, environment

OURS = {"AWS_ENDPOINT_URL": "https://ours.example", "AWS_ACCESS_KEY_ID": "ours"}
IN_JOB = {"output": {"client_kwargs": {"endpoint_url": "https://ours.example"}}}


@pytest.mark.parametrize(
    ("driver", "storage_options", "node", "trusted"),
    [
        (OURS, {}, {}, "the driver's"),
        (OURS, {}, OURS, "the driver's"),
        ({}, IN_JOB, {}, "the driver's"),
        (OURS, {}, {CA_BUNDLE: "node.pem"}, "the node's\nthe driver's"),
        (OURS, {}, {"AWS_ENDPOINT_URL": "https://theirs.example"}, None),
        ({}, {}, {}, None),
    ],
    ids=["bare node", "same server", "in the job", "own bundle", "other server", "AWS itself"],
)
def test_a_node_trusts_the_drivers_certificates_for_the_drivers_server(
    tmp_path, monkeypatch, driver, storage_options, node, trusted
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("driver.pem").write_text("the driver's")
    Path("node.pem").write_text("the node's")
    with mock.patch.dict(os.environ, {**driver, CA_BUNDLE: "driver.pem"}, clear=True):
        endpoint = Endpoint.of_driver(storage_options)
    Path("driver.pem").unlink()
    with mock.patch.dict(os.environ, node, clear=True):
        endpoint.adopt()
        bundle, url = os.environ.get(CA_BUNDLE), os.environ.get("AWS_ENDPOINT_URL")
    assert (bundle and Path(bundle).read_text()) == trusted
    assert url == {**driver, **node}.get("AWS_ENDPOINT_URL")


@pytest.fixture
def private_s3(tmp_path):
    """moto behind TLS with a self-signed certificate: its URL, and that certificate."""
    certificate, key, (port,) = tmp_path / "ca.pem", tmp_path / "key.pem", free_ports(1)
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=loopback"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key),
        ],
        check=True,
        capture_output=True,
    )
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with open(tmp_path / "log", "wb") as log:
        server = subprocess.Popen([*command, "-c", certificate, "-k", key], stdout=log, stderr=log)
    try:
        wait_until(lambda: b"Running on" in (tmp_path / "log").read_bytes())
        yield f"https://127.0.0.1:{port}", certificate
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
def test_workers_write_to_a_server_with_a_private_certificate(
    job, ray_address, private_s3, monkeypatch
):
    import botocore.session

    url, certificate = private_s3
    monkeypatch.setenv(CA_BUNDLE, str(certificate))
    region = environment(url)["AWS_DEFAULT_REGION"]
    client = botocore.session.Session().create_client("s3", region, endpoint_url=url)
    client.create_bucket(Bucket="private")
    side = {"endpoint_url": url, "key": KEY, "secret": SECRET}
    options = {"output": "s3://private/out", "storage_options": {"output": side}}
    assert job(executor="ray", address=ray_address, retries=0, **options).exit_status == 0
    assert Storage(side).stat("s3://private/out/00003.tar")
