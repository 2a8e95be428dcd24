"""Changed states of version 3 in each of their forms. The records are never written again."""

import json

import pytest

from tests.formats.large import Job, seek, sequential
from tests.formats.records import HERE

SUBSETS = {
    "rare": seek("rare", 6),
    "part": sequential("part-9", 3),
    "few": seek("few", 1),
    "tiny": seek("exactly-3", 1),
}
JOB = Job(SUBSETS, {"batch_size": 8, "stop": "never"}, world=16)
FORMS = {"a list": {"history"}, "packed intervals": {"passes"}, "intervals and a list": {"history", "passes"}}

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_state_goes_on_with_the_same_plan(manifests, form):
    [record] = (each for each in json.loads((HERE / "changed-states-v3.json").read_text()) if each["name"] == form)
    assert json.loads(record["state"]["era"]).keys() & {"history", "passes"} == FORMS[form]
    loader = JOB.loader(manifests)
    loader.load_state_dict(record["state"])
    assert JOB.rest_of_epoch(loader) == record["expected"]
