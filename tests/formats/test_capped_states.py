"""States of version 3 with caps and a tally. The records are never written again."""

import json

import pytest

from tests.formats.large import Job, seek
from tests.formats.records import HERE

MANY = {f"part-{number}": seek(f"part-{number}", 1, max_passes=2.5) for number in range(40)}
FEW = {"rare": seek("rare", 6), "few": seek("few", 1, max_passes=3), "tiny": seek("exactly-255", 1, max_passes=70.5)}
JOBS = {
    "stairs": Job(MANY | {"text": seek("text", 20)}, {"batch_size": 8, "stop": {"steps": 100_000}}, world=16),
    "fresh passes": Job(FEW, {"batch_size": 8, "stop": "all_exhausted", "draws": "even"}, world=16),
}

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


@pytest.mark.parametrize("name", JOBS)
def test_a_capped_state_goes_on_with_the_same_plan_and_count(manifests, name):
    [record] = (each for each in json.loads((HERE / "capped-states-v3.json").read_text()) if each["name"] == name)
    loader = JOBS[name].loader(manifests)
    loader.load_state_dict(record["state"])
    assert loader.progress() == record["progress"]
    assert JOBS[name].rest_of_epoch(loader) == record["expected"]
