"""Each example is interrupted and started again, and must train on the stream of a run that never stopped."""

import itertools
import json
import re
import textwrap
from unittest import mock

import pytest

import shardmix
from examples.reweighting import read_entry
from tests.examples.watch import Interrupted, fields, watch
from tests.support.data import ROOT, keys_of, write_config, write_subset

EPOCHS, STEPS = 3, 4
OPTIONS = "--epochs", EPOCHS, "--save-every", 2
STOPS = [3, 3, 3, None]  # the runs resume in the first epoch, at its end, and in the second
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    subsets = {
        "big": {"shards": write_subset(folder, "big", [25, 8, 14], fields), "weight": 5},
        "tiny": {"shards": write_subset(folder, "tiny", [3], fields), "weight": 1},
    }
    settings = {"batch_size": 4, "lanes": 4, "stop": {"steps": STEPS}, "fields": {"image": "png", "label": "cls"}}
    return write_config(folder / "mix.json", subsets=subsets, decode=True, **settings)


def stream(config, rank=0, world_size=1):
    loader = shardmix.Loader(shardmix.Mixer.from_config(config, rank=rank, world_size=world_size))
    return [keys for _ in range(EPOCHS) for keys in keys_of(loader)]


def keys(notes):
    return [note["keys"] for note in notes]


def join(runs):
    """The steps that count. Each interrupted run saved all but its last step, which the next run must do again."""
    for run, following in itertools.pairwise(runs):
        assert following[0] == run[-1]  # the same batch, from the same weights
    return [note for run in runs[:-1] for note in run[:-1]] + runs[-1]


@pytest.mark.parametrize("example", ["with_lightning.py", "with_torchdata.py"])
def test_one_process_resumes(example, config, tmp_path):
    runs = [watch(example, config, tmp_path / "stopped", *OPTIONS, steps=steps) for steps in STOPS]
    assert keys(join(runs)) == stream(config)
    assert join(runs) == watch(example, config, tmp_path / "whole", *OPTIONS)
    assert watch(example, config, tmp_path / "stopped", *OPTIONS) == []


def test_lightning_resumes_from_a_checkpoint_of_an_epochs_last_step(config, tmp_path):
    arguments = "with_lightning.py", config, tmp_path, *OPTIONS
    with mock.patch("lightning.LightningModule.on_train_epoch_end", side_effect=Interrupted):
        before = watch(*arguments)
    assert len(before) == STEPS
    assert keys(before + watch(*arguments)) == stream(config)


def test_lightning_moves_a_bare_loader_to_its_own_epoch(config, tmp_path):
    import lightning

    from examples.with_lightning import Classifier

    seen = []

    class Watched(Classifier):
        def training_step(self, batch):
            seen.append(batch["__key__"])
            return super().training_step(batch)

        def predict_step(self, batch):
            return batch["__key__"]

    def loader():
        return shardmix.Loader(shardmix.Mixer.from_config(config))

    for epochs, checkpoint in [(1, None), (EPOCHS, tmp_path / "last.ckpt")]:
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=False, enable_checkpointing=False)
        trainer.fit(Watched(), loader(), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert seen == stream(config)
    assert len(trainer.predict(Watched(), loader())) == STEPS


def test_lightning_refuses_a_mix_whose_position_it_would_lose(config):
    import lightning

    from examples.with_lightning import Classifier

    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    with pytest.raises(shardmix.ConfigError, match=r"Lightning fetches ahead.*stop: \{steps: N\}"):
        trainer.fit(Classifier(), shardmix.Loader(shardmix.Mixer.from_config(config, stop="never")))


def test_a_loader_that_accelerate_has_rebuilt_is_refused(config):
    from accelerate.data_loader import prepare_data_loader

    loader = shardmix.Loader(shardmix.Mixer.from_config(config))
    with pytest.raises(shardmix.ConfigError, match="register_for_checkpointing"):
        list(prepare_data_loader(loader, num_processes=1, process_index=0, dispatch_batches=False))


@pytest.mark.parametrize("example", ["ddp.py", "with_accelerate.py"])
def test_two_processes_resume(example, config, run_ranks, tmp_path):
    arguments = example, config, tmp_path / "checkpoints", *OPTIONS
    run_ranks(2, ROOT / "tests/examples/watch.py", tmp_path, json.dumps(STOPS), *arguments)
    ranks = [join(json.loads((tmp_path / f"rank-{rank}.json").read_text())) for rank in range(2)]
    assert [keys(notes) for notes in ranks] == [stream(config, rank, 2) for rank in range(2)]
    assert [note["weights"] for note in ranks[0]] == [note["weights"] for note in ranks[1]]


def test_reweighting_keeps_the_passes_on_half_the_ranks_with_twice_the_batch(config, run_ranks, tmp_path):
    def run(ranks, batch_size, stop):
        arguments = "reweighting.py", config, tmp_path / "run", "--steps", 14, "--every", 2, "--batch-size", batch_size
        run_ranks(ranks, ROOT / "tests/examples/watch.py", tmp_path, json.dumps([stop]), *arguments)
        notes = [keys(json.loads((tmp_path / f"rank-{rank}.json").read_text())[0]) for rank in range(ranks)]
        return [list(itertools.chain(*step)) for step in zip(*notes, strict=True)]

    steps = run(2, 5, 5)[:4] + run(1, 10, None)  # the fifth step was not saved
    assert list(map(len, steps)) == [10] * 14
    for name, size in (("big", 47), ("tiny", 3)):
        drawn = [key for step in steps for key in step if key.startswith(name)]
        assert len(drawn) > size
        assert all(len(set(own := drawn[at : at + size])) == len(own) for at in range(0, len(drawn), size))
    history = read_entry(tmp_path / "run/step-00000014", "history")
    assert (history["starts"], len({weights[0] for weights in history["weights"]})) == ([0, 4], 8)
    assert (tmp_path / "run/weights.png").stat().st_size


def test_the_manual_quotes_the_examples():
    quoted = set()
    for section in (ROOT / "docs/recipes.md").read_text().split("\n## "):
        for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
            if not (example := re.search(r"\(\.\./examples/(\w+\.py)\)", section)):
                compile(block, "recipes.md", "exec")  # a sketch
                continue
            name = example[1]
            source = (ROOT / "examples" / name).read_text()
            assert any("\n" + textwrap.indent(block, " " * depth) in source for depth in (0, 4, 8)), block
            quoted.add(name)
    assert quoted == {"ddp.py", "reweighting.py", "with_lightning.py", "with_accelerate.py", "with_torchdata.py"}
