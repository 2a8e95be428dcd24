import os

import pytest

from shardmix.storage import base
from tests.support.data import write_subset

pytest_plugins = ["tests.support.stores", "tests.support.forked_ranks"]

# Cloud clients get dummy keys and no metadata look-up. Each test that uses one also gives it a loopback endpoint.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
# Tests run side by side. Threads of torch that spin as they wait would take the cores from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("AWS_CA_BUNDLE", None)  # it bears on which client reads S3
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts would compile the package again


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache folder, and with no warning used up."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SHARDMIX_CACHE", str(folder))
    monkeypatch.setattr(base, "_warned", set())
    return folder


@pytest.fixture(scope="session")
def subsets(tmp_path_factory):
    """Three subsets that tests only read: uneven shards, one shard, and fewer samples than there are workers."""
    folder = tmp_path_factory.mktemp("subsets")
    return {
        "big": {"shards": write_subset(folder, "big", [170, 40, 0, 90]), "weight": 6},
        "one": {"shards": write_subset(folder, "one", [41]), "weight": 3},
        "tiny": {"shards": write_subset(folder, "tiny", [3]), "weight": "5%"},
    }
