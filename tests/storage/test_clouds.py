"""az://, gs:// and hf:// through their real clients, on loopback."""

import datetime
import os
import uuid

import pytest

import shardmix
from tests.catalog.test_folders import write
from tests.support import clouds
from tests.support.data import all_keys, flat, index, write_subset
from tests.support.server import Server
from tests.support.stores import service

QUICK = {"retries": 1, "backoff": 0.01, "timeout": 5}


def keys_of(shards, options, workers=0, network=QUICK):
    mix = shardmix.Mixer({"a": shardmix.Subset(shards, storage_options=options)}, 5, stop="once", network=network)
    return sorted(flat(shardmix.Loader(mix, num_workers=workers, multiprocessing_context="fork" if workers else None)))


@pytest.fixture
def folder(tmp_path):
    write_subset(tmp_path / "d", "a", [10, 10, 10])
    return tmp_path


@pytest.fixture
def azure(folder):
    """A container's name, the options of its owner, and those of a SAS that may only read."""
    from azure.storage.blob import BlobServiceClient, generate_container_sas

    key, name = os.environ.get("SHARDMIX_TEST_AZURE_KEY"), uuid.uuid4().hex
    endpoint = f"BlobEndpoint={service('SHARDMIX_TEST_AZURE')}/tests"
    owner = f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};{endpoint}"
    container = BlobServiceClient.from_connection_string(owner).create_container(name)
    for path in folder.glob("d/*"):
        container.upload_blob(f"d/{path.name}", path.read_bytes())
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    sas = generate_container_sas("tests", name, key, permission="r", expiry=expiry)
    return name, {"connection_string": owner}, {"connection_string": f"{endpoint};SharedAccessSignature={sas}"}


def test_azure_is_listed_indexed_and_read_by_forked_workers(azure):
    name, owner, _ = azure
    index(f"az://{name}/d", options=owner)
    assert keys_of(f"az://{name}/d", owner, workers=2) == all_keys("a", 30)


def test_azure_with_a_sas_that_may_only_read(azure):
    name, _, reader = azure
    assert keys_of(f"az://{name}/d/a-{{000..002}}.tar", reader, workers=2) == all_keys("a", 30)
    with pytest.raises(shardmix.StorageError, match="HTTP 403: This request is not authorized") as error:
        keys_of(f"az://{name}/d/*.tar", reader)
    assert reader["connection_string"].rpartition("sig=")[2][:20] not in str(error.value)


@pytest.fixture
def gcs(folder):
    with Server(folder, handler=clouds.Gcs).running() as server:
        yield server, {"endpoint_url": server.url, "token": "anon", "project": "tests"}


def test_gcs_is_listed_and_read_by_forked_workers(gcs):
    assert keys_of("gs://b/d/*.tar", gcs[1], workers=2) == all_keys("a", 30)


def test_gcs_with_a_role_that_may_only_get(gcs):
    server, options = gcs
    server.get_only = True
    assert keys_of("gs://b/d/a-{000..002}.tar", options) == all_keys("a", 30)
    with pytest.raises(shardmix.StorageError, match=r"HTTP 403: no storage\.objects\.list access"):
        keys_of("gs://b/d/*.tar", options)


@pytest.fixture
def hub(folder):
    with Server(folder, handler=clouds.Hub).running() as server, Server(folder).running() as server.cdn:
        server.cdn.query = "name=a%27b&Signature=x%2F~"
        yield server, {"endpoint": server.url, "token": "secret"}


def test_the_hub_is_indexed_in_one_commit_and_read_by_forked_workers(hub):
    server, options = hub
    index("hf://datasets/org/data/d/*.tar", options=options)
    assert sum("/commit/" in request.path for request in server.requests) == 1
    assert len(list(server.root.glob("d/_shardmix/shards/*"))) == 2 * 3  # offsets and outlines
    assert keys_of("hf://datasets/org/data/d/*.tar", options, workers=2) == all_keys("a", 30)
    assert not any("authorization" in request.headers for request in server.cdn.requests)


def test_the_hub_is_asked_again_only_when_a_signed_url_has_expired(hub):
    server, options = hub
    keys_of("hf://datasets/org/data/d", options)
    for query, asked in ((server.cdn.query, False), ("Signature=new", True)):
        server.cdn.query = query
        server.forget()
        assert keys_of("hf://datasets/org/data/d", options) == all_keys("a", 30)
        assert any(request.is_for_shard and "/resolve/" in request.path for request in server.requests) == asked


def test_each_folder_on_the_hub_is_listed_once(hub):
    server, options = hub
    write(server.root, "data/de/train/0.parquet data/de/test/0.parquet data/en/train/0.parquet data/en/train/1.parquet")
    endings = {"de": "de/train/*.parquet", "en": "en/train/*.parquet", "all": "*/train/0.parquet"}
    subsets = {
        name: shardmix.Subset(f"hf://datasets/org/data/data/{ending}", storage_options=options)
        for name, ending in endings.items()
    }
    plan = shardmix.Mixer(subsets).plan(1, 0)
    assert {subset["name"]: subset["size"] for subset in plan["subsets"]} == {"de": 1, "en": 2, "all": 2}
    listings = [(request.path, request.query) for request in server.requests if "/tree/" in request.path]
    assert len(listings) == len(set(listings)) <= 7  # the six folders on the way, and all below data


def test_a_private_or_gated_repository_is_named_as_such(hub):
    server, options = hub
    with pytest.raises(shardmix.StorageError, match=r"HTTP 401.*Repo"):
        keys_of("hf://datasets/org/data/d/a-000.tar", options | {"token": "wrong"})
    server.gated = True
    with pytest.raises(shardmix.StorageError, match="GatedRepo: Access to org/data is restricted"):
        keys_of("hf://datasets/org/data/d/a-000.tar", options)


@pytest.mark.parametrize(
    ("cloud", "shards"), [("gcs", "gs://b/d/*.tar"), ("hub", "hf://datasets/org/data/d/a-000.tar")]
)
def test_a_silent_server_times_out(request, cloud, shards):
    server, options = request.getfixturevalue(cloud)
    server.holds = lambda request: True
    with pytest.raises(shardmix.StorageError, match=r"timed out \(network\.timeout\)"):
        keys_of(shards, options, network={"retries": 0, "timeout": 0.05})
