"""What the Trainer reports of each subset, in one process. language_job.py has the losses on two ranks."""

# ruff: noqa: E402

import json

import pytest
import torch

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
from shardmix.cli.plan import command
from tests.support.data import write_config
from tests.support.language_models import DOCUMENTS, language_model, mean_loss_alone, trainer_of
from tests.support.rows import write_file


@pytest.fixture
def subsets(tmp_path):
    parts = {"a": DOCUMENTS[:14], "b": DOCUMENTS[14:]}
    rows = {
        name: [{"input_ids": ids, "labels": ids, "n": len(ids) % 3} for ids in part] for name, part in parts.items()
    }
    return {name: write_file(tmp_path / f"{name}.parquet", rows[name]) for name in parts}


def losses_in(metrics):
    return {name: value for name, value in metrics.items() if name.endswith("loss")}


def expected_losses(model, **documents):
    losses = {f"eval_{name}_loss": part for name, part in documents.items()}
    losses["eval_loss"] = [ids for part in documents.values() for ids in part]
    return pytest.approx({name: mean_loss_alone(model, part).item() for name, part in losses.items()}, rel=1e-5)


@pytest.mark.parametrize("settings", [{"pad": True}, {"pack": 24}, {"pad": True, "batching": "per_subset"}])
def test_each_subset_has_its_loss_after_one_pass(subsets, tmp_path, settings):
    model = language_model()
    trainer = trainer_of(model, tmp_path)
    metrics = trainer.evaluate(shardmix.Mixer(subsets, 4, stop="once", **settings))
    assert losses_in(metrics) == expected_losses(model, a=DOCUMENTS[:14], b=DOCUMENTS[14:])
    assert losses_in(trainer.state.log_history[-1]) == losses_in(metrics)


def test_compute_metrics_still_gets_the_mixs_order_once(subsets, tmp_path):
    model, calls = language_model(), []
    mix = shardmix.Mixer(subsets, 4, stop="once", pad=True)
    trainer = trainer_of(model, tmp_path, compute_metrics=lambda result: calls.append(result.label_ids) or {})
    assert losses_in(trainer.evaluate(mix)) == expected_losses(model, a=DOCUMENTS[:14], b=DOCUMENTS[14:])
    [labels] = calls
    assert [row[row >= 0].tolist() for row in labels] == [sample["labels"] for sample in mix.samples()]
    assert sorted(losses_in(trainer.predict(mix).metrics)) == ["test_a_loss", "test_b_loss", "test_loss"]


@pytest.mark.parametrize(
    ("settings", "arguments", "evaluations"),
    [({"pad": True}, {}, 1), ({"pack": 24}, {}, 1), ({"pad": True}, {"label_smoothing_factor": 0.2}, 2)],
)
def test_compute_metrics_costs_one_evaluation_if_the_loss_is_the_cross_entropy(
    subsets, tmp_path, settings, arguments, evaluations
):
    model, batches = language_model(), []
    mix = shardmix.Mixer(subsets, 4, stop="once", **settings)
    expected = losses_in(trainer_of(model, tmp_path, arguments).evaluate(mix))
    counter = transformers.TrainerCallback()
    counter.on_prediction_step = lambda *_, **__: batches.append(1)
    trainer = trainer_of(model, tmp_path, arguments, compute_metrics=lambda _: {}, callbacks=[counter])
    assert len(expected) == 3 and losses_in(trainer.evaluate(mix)) == pytest.approx(expected, rel=1e-5)
    assert len(batches) // len(mix) == evaluations


def test_a_collator_that_moves_rows_does_not_mix_up_the_losses(subsets, tmp_path):
    def reverse(samples):
        columns = {name: [torch.tensor(sample[name]) for sample in samples[::-1]] for name in ("input_ids", "labels")}
        fills = {"input_ids": 0, "labels": -100}
        return {name: torch.nn.utils.rnn.pad_sequence(rows, True, fills[name]) for name, rows in columns.items()}

    model = language_model()
    trainer = trainer_of(model, tmp_path, compute_metrics=lambda _: {}, data_collator=reverse)
    metrics = trainer.evaluate(shardmix.Mixer(subsets, 4, stop="once"))
    assert losses_in(metrics) == expected_losses(model, a=DOCUMENTS[:14], b=DOCUMENTS[14:])


def test_held_out_entries_are_evaluated_by_subset(subsets, tmp_path):
    model = language_model()
    expanded = {"a": {"shards": subsets["a"], "expand": "n"}, "b": subsets["b"]}
    held_out = shardmix.Mixer(expanded, 4, pad=True, holdout=0.5).holdout()
    samples = list(held_out.samples())
    documents = {name: [sample["input_ids"] for sample in samples if sample["__subset__"] == name] for name in "ab"}
    assert any(sample["__entry__"] for sample in samples)
    assert losses_in(trainer_of(model, tmp_path).evaluate(held_out)) == expected_losses(model, **documents)


@pytest.mark.parametrize("settings", [{"pad": True}, {"pack": 24}])
def test_each_logged_step_has_the_progress_so_far(subsets, tmp_path, settings):
    arguments = {"max_steps": 3, "logging_steps": 1, "gradient_accumulation_steps": 2, "learning_rate": 0}
    mix = shardmix.Mixer(subsets, 4, stop="never", **settings)
    trainer = trainer_of(language_model(), tmp_path, arguments, train_dataset=mix)
    trainer.train()
    drawn = [name for _, batch in zip(range(6), mix) for name in batch["__subset__"]]
    sizes = {row["name"]: row["size"] for row in mix.plan()["subsets"]}
    for step, logs in enumerate(trainer.state.log_history[:3], 1):
        for name in "ab":
            rows = drawn[: 8 * step].count(name)
            assert logs[f"passes/{name}"] == pytest.approx(rows / sizes[name])
            assert logs[f"samples/{name}"] == pytest.approx(rows / sizes[name] * {"a": 14, "b": 7}[name], abs=0.51)
            assert logs.get(f"tokens/{name}") == (rows * 24 if "pack" in settings else None)


def test_a_checkpoint_goes_on_after_its_used_samples_with_another_mix(subsets, tmp_path):
    seen = []

    def noted(sample):
        seen.append(sample["__key__"])
        return sample

    settings = {"pad": True, "stop": "once", "transform": noted}
    mix = shardmix.Mixer(subsets, 2, **settings)
    arguments = {"max_steps": 3, "save_strategy": "steps", "save_steps": 3}
    trainer_of(language_model(), tmp_path, arguments, train_dataset=mix).train()
    checkpoint = tmp_path / "run/checkpoint-3"
    loader = shardmix.Loader(mix)
    loader.load_state_dict(json.loads((checkpoint / "shardmix_state.json").read_text()))
    loader.save_used(tmp_path / "used")
    used = set(seen[:6])

    later = shardmix.Mixer(subsets, 1, seed=5, after=tmp_path / "used", **settings)
    steps = 3 + len(DOCUMENTS) - 6
    trainer = trainer_of(
        language_model(), tmp_path, {"max_steps": steps, "ignore_data_skip": True}, train_dataset=later
    )
    seen.clear()
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert trainer.state.global_step == steps
    assert trainer.steps_of(seen[0][0], seen[0]) == [4] and trainer.steps_of(min(used)[0], min(used))[0] <= 3
    assert len(seen) == len(DOCUMENTS) - 6 and len(used | set(seen)) == len(DOCUMENTS)


class Run:
    """Trains on a mix, and notes the keys that the update of each `global_step` has had."""

    def __init__(self, subsets, stop):
        self.settings = {"subsets": subsets, "batch_size": 3, "pad": True, "stop": stop}
        self.seen = {}

    def train(self, folder, steps, accumulation, resume=None, **arguments):
        def noted(sample):
            self.seen.setdefault(self.trainer.state.global_step + 1, []).append(sample["__key__"])
            return sample

        done = int(resume.name.partition("-")[2]) if resume else 0
        self.seen = {step: keys for step, keys in self.seen.items() if step <= done}
        arguments |= {"max_steps": steps, "gradient_accumulation_steps": accumulation, "learning_rate": 0}
        arguments |= {"save_strategy": "steps", "save_steps": 2}
        mix = shardmix.Mixer(**self.settings, transform=noted)
        self.trainer = trainer_of(language_model(), folder, arguments, train_dataset=mix)
        self.trainer.train(resume and str(resume))
        self.history = folder / "run/_shardmix_history.jsonl"

    def steps_of(self, key):
        return [step for step, keys in self.seen.items() if key in keys]

    def check(self, since=0):
        for key in ["a.parquet:0", "a.parquet:5", "a.parquet:9", "b.parquet:3", "b.parquet:6"]:
            expected = [step for step in self.steps_of(key) if step >= since]
            assert self.trainer.steps_of(key[0], key, since=since) == expected

    def plan(self, capsys, **options):
        config = write_config(self.history.parent / "mix.json", **self.settings)
        capsys.readouterr()
        command(config, history=str(self.history), as_json=True, **options)
        return json.loads(capsys.readouterr().out)


def test_the_history_counts_global_steps_through_resumes(subsets, tmp_path, capsys):
    run = Run(subsets, "total")
    run.train(tmp_path, 7, accumulation=3)  # an epoch has 7 batches, so its last update is short
    run.check()
    assert run.history.read_text().count('"kind":"span"') == 1
    run.train(tmp_path, 7, accumulation=3, resume=tmp_path / "run/checkpoint-4")
    run.train(tmp_path / "moved", 9, accumulation=2, resume=tmp_path / "run/checkpoint-6")
    coming = run.plan(capsys, step=12)
    run.train(tmp_path / "moved", 13, accumulation=2, resume=tmp_path / "moved/run/checkpoint-8")
    assert [sample["key"] for sample in coming["samples"]] == run.seen[12]
    run.train(tmp_path / "moved", 14, 1, tmp_path / "moved/run/checkpoint-12", ignore_data_skip=True)
    run.check()
    run.check(since=5)

    seen, run.seen = run.seen, {}
    next(iter(run.trainer.get_train_dataloader()))  # which is no step of the run
    run.seen = seen
    found = run.plan(capsys, key="a.parquet:5")
    assert (found["steps"], found["steps_so_far"]) == ({"a": run.steps_of("a.parquet:5")}, 14)
    for step in (1, 3, 6, 8, 14):
        assert [sample["key"] for sample in run.plan(capsys, step=step)["samples"]] == run.seen[step]
    last = run.plan(capsys)["series"][-1]
    assert last["first_step"] + last["steps"] == 15
    with pytest.raises(shardmix.ConfigError, match="count from 1"):
        run.plan(capsys, step=0)


def test_training_goes_on_without_a_history_that_cannot_be_written(subsets, tmp_path):
    run = Run(subsets, "never")
    (tmp_path / "run/_shardmix_history.jsonl").mkdir(parents=True)
    with pytest.warns(shardmix.ShardmixWarning, match="its steps cannot be traced"):
        run.train(tmp_path, 2, accumulation=2)
    run.history.rmdir()
    run.train(tmp_path, 4, accumulation=2, resume=tmp_path / "run/checkpoint-2")
    with pytest.raises(shardmix.StateError, match=r"steps 1 to 2 cannot be traced.*since=3"):
        run.check()
    run.check(since=3)
    with pytest.raises(shardmix.StateError, match="has not trained on a mix"):
        trainer_of(language_model(), tmp_path).steps_of("a", "a.parquet:0")
