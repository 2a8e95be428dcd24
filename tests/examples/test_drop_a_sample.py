import itertools
import json

import shardmix
from tests.examples.watch import fields
from tests.support.data import ROOT, image_bytes, write_subset

SIZES, STEPS, BATCH_SIZE = {"big": [70, 80], "tiny": [20]}, 4, 16


def every_tenth_is_blank(key, number):
    return fields(key, number) | ({} if number % 10 else {"png": image_bytes(4, 4, colour=(255, 255, 255))})


def test_the_run_goes_on_without_a_sample_on_other_ranks(run_ranks, tmp_path):
    def run(ranks, steps, *options):
        """The keys that reached the model in each step, those that it was evaluated on, and what was printed."""
        arguments = "drop_a_sample.py", tmp_path / "data", tmp_path / "run", "--steps", steps, *options
        printed = run_ranks(ranks, ROOT / "tests/examples/watch.py", tmp_path, "[null]", *arguments)
        notes = [json.loads((tmp_path / f"rank-{rank}.json").read_text())[0] for rank in range(ranks)]
        keys = [[key for note in step for key in note["keys"]] for step in zip(*notes, strict=True)]
        assert [len(step) for step in keys[:steps]] == [ranks * BATCH_SIZE] * steps
        return keys[:steps], set(itertools.chain(*keys[steps:])), printed

    shards = {name: write_subset(tmp_path / "data", name, sizes, every_tenth_is_blank) for name, sizes in SIZES.items()}
    kept = {f"{name}_{number:05}" for name, sizes in SIZES.items() for number in range(sum(sizes)) if number % 10}
    held_out = kept & {sample["__key__"] for sample in shardmix.Mixer(shards, holdout=0.1).holdout().samples()}

    before, evaluated, _ = run(2, STEPS)
    assert evaluated == held_out
    dropped = next(key for key in before[0] if key.startswith("tiny"))
    after, evaluated, printed = run(1, 4 * STEPS, "--drop", "tiny", dropped)
    assert evaluated == held_out

    steps_with_it = [step for step, keys in enumerate(before) if dropped in keys]
    assert len(steps_with_it) > 1 and f"{dropped} was in the steps {steps_with_it}\n" in printed
    assert f"after {5 * STEPS} steps" in printed and f"of {len(held_out)} held-out samples" in printed
    assert set(itertools.chain(*before, *after)) == kept - held_out
    assert dropped not in itertools.chain(*after)

    first_pass = sorted(key for key in kept - held_out if key.startswith("big"))
    drawn = [key for key in itertools.chain(*before, *after) if key.startswith("big")]
    assert sorted(drawn[: len(first_pass)]) == first_pass
