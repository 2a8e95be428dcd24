"""transformers is imported late, since the run on the lowest versions collects this file and cannot import it."""

import shutil

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*left out by too_long")
TOKENS = 40_960  # which are 40 steps


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    """The example's module, its folder and its Trainers."""
    folder = tmp_path_factory.mktemp("life")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        import language_model
    return language_model, folder, language_model.whole_life(folder, TOKENS)


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def tokens_in(log):
    return {key.removeprefix("tokens/"): value for key, value in log.items() if key.startswith("tokens/")}


def test_each_phase_has_the_tokens_of_its_plan_and_learns(life):
    _, _, trainers = life
    for trainer, tokens, steps in zip(trainers.values(), [TOKENS, TOKENS * 1.25, TOKENS / 4], [40, 10, 10]):
        last = logs_of(trainer)[-1]
        planned = {name: given["tokens"] for name, given in trainer.train_dataset.plan()["run"].items()}
        assert (tokens_in(last), sum(planned.values()), last["step"]) == (planned, tokens, steps)
    pretraining, long_rows, chat = (logs_of(trainer) for trainer in trainers.values())
    assert long_rows[-1]["loss"] < 0.6 * pretraining[0]["loss"] and chat[-1]["loss"] < 0.8 * chat[0]["loss"]
    facts = [log["tokens/facts"] for log in pretraining]
    assert facts[7] < 0.1 * (0.8 * TOKENS) and facts[9] - facts[8] > 0.3 * (0.1 * TOKENS)  # the anneal


def test_the_longer_rows_have_only_books_that_pretraining_left(life):
    _, _, trainers = life

    def books(mix):
        rows = (row for batch in mix for row in zip(batch["__subset__"], batch["__key__"]))
        return [key for subset, keys in rows if subset == "books" for key in keys]

    earlier, later = (books(trainers[phase].train_dataset) for phase in ("pretraining", "long"))
    assert min(len(earlier), len(later)) > 50 and len({*earlier, *later}) == len(earlier + later)
    assert (
        max(batch["position_ids"][batch["sequence_ids"] >= 0].max() for batch in trainers["long"].train_dataset) > 128
    )


def test_chats_are_trained_on_their_answers_alone(life):
    example, folder, trainers = life
    tokenizer = example.AutoTokenizer.from_pretrained(folder / "data/tokenizer")
    labels = next(iter(trainers["chat"].train_dataset))["labels"]
    *turns, rest = " ".join(tokenizer.convert_ids_to_tokens(labels[labels >= 0].tolist())).split("<|im_end|>")
    assert len(turns) > 30 and {turn.strip() for turn in turns} <= set(example.ANSWERS.values()) and not rest
    assert example.reply(trainers["chat"].model, tokenizer, "what does the fox eat ?").startswith("the ")


def test_a_second_start_goes_on_in_the_unfinished_phase(life, tmp_path):
    example, folder, trainers = life
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("chat"))
    shutil.rmtree(tmp_path / "long/checkpoint-10")
    for phase, again in example.whole_life(tmp_path, TOKENS).items():
        expected = [pytest.approx(log, rel=1e-4) for log in logs_of(trainers[phase])]
        assert logs_of(again) == expected
