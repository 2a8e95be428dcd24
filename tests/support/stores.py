"""Places to put shards: our HTTP server and moto's S3 always, nginx and SeaweedFS where .ci/services runs them."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest

from tests.support.server import Server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path).running() as running:
        yield running


@pytest.fixture(scope="session")
def moto():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
        process.kill()


def service(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set. .ci/run starts this server")


def s3_store(endpoint, folder):
    client, name = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
    if "tests" not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket="tests")

    def publish():
        for path in filter(Path.is_file, folder.rglob("*")):
            client.put_object(Bucket="tests", Key=f"{name}/{path.relative_to(folder)}", Body=path.read_bytes())

    return SimpleNamespace(url=f"s3://tests/{name}", options={"endpoint_url": endpoint}, publish=publish)


@pytest.fixture(params=["moto", "seaweedfs"])
def bucket(request, tmp_path):
    moto = request.param == "moto"
    return s3_store(request.getfixturevalue("moto") if moto else service("SHARDMIX_TEST_S3"), tmp_path)


@pytest.fixture(params=["http", "nginx", "moto", "seaweedfs"])
def store(request, tmp_path):
    """After `publish()`, the files of tmp_path are at `url`."""
    if request.param == "http":
        return SimpleNamespace(url=request.getfixturevalue("server").url, options={}, publish=lambda: None)
    if request.param == "nginx":
        url, name = service("SHARDMIX_TEST_NGINX"), uuid.uuid4().hex
        folder = Path(service("SHARDMIX_TEST_NGINX_ROOT"), name)
        return SimpleNamespace(
            url=f"{url}/{name}", options={}, publish=lambda: shutil.copytree(tmp_path, folder, dirs_exist_ok=True)
        )
    return s3_store(
        request.getfixturevalue("moto") if request.param == "moto" else service("SHARDMIX_TEST_S3"), tmp_path
    )
