import json

import shardmix
from tests.metrics import evaluation_job
from tests.support.data import all_keys, write_config


def test_three_ranks_give_the_metrics_of_one_process_and_divide_map_style_data(subsets, run_ranks, tmp_path):
    config = write_config(tmp_path / "mix.json", subsets=subsets, stop="once", batch_size=16)
    result = json.loads(run_ranks(3, evaluation_job.__file__, config).splitlines()[-1])
    expected = {name: [(n - 1) / 16, n, all_keys(name, n)] for name, n in {"big": 300, "one": 41, "tiny": 3}.items()}
    assert result["metrics"] == evaluation_job.evaluate(shardmix.Mixer.from_config(config)) == expected
    assert list(result["drawn"].values()) == [list(range(24))] * 4
