"""What the Trainer reports of each subset, in one process. language_job.py has the losses on two ranks."""

# ruff: noqa: E402

import json

import pytest

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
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
    assert list(losses_in(trainer.predict(mix).metrics)) == ["test_loss"]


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
    assert len(seen) == len(DOCUMENTS) - 6 and len(used | set(seen)) == len(DOCUMENTS)
