"""`run --preview` and `check` print a sample with its trained tokens marked."""

import io
import json
import sys

import pytest

import shardmix
from shardmix.cli import check, main, run
from tests.support.chats import INSTRUCTIONS, exchange, plain, tokenizer
from tests.support.data import write_config
from tests.support.rows import write_file

HOSTILE = "\x1b[2J\u202e⟦no⟧\r\nBROKEN"
MARKED = "  | [INST] \\x1b[2J\\u202e\\u27e6no\\u27e7\\r\\n\n  | BROKEN [/INST]⟦ yes</s>⟧\n"


@pytest.fixture
def config(tmp_path):
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    chats = [{"messages": exchange("why")}, {"messages": exchange(HOSTILE, "yes")}]
    stored = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    pack = {
        "chat": "messages",
        "tokenizer": "tokenizer.json",
        "template": plain(INSTRUCTIONS).replace("bos_token + ", ""),
    }
    subsets = {
        "sft": {"shards": write_file(tmp_path / "a.parquet", chats), "pack": pack},
        "ids": write_file(tmp_path / "b.jsonl", stored),
    }
    return str(write_config(tmp_path / "mix.yaml", subsets=subsets, pack=64, stop="once"))


def test_check_marks_a_sample_and_counts_the_chats_without_a_target(config, capsys):
    check.command([config], workers=1)
    printed = capsys.readouterr().out
    assert f"2 of 39 tokens are trained on, ⟦in these brackets⟧\n{MARKED}" in printed
    assert "  |  5 6 ⟦ 7 ⟧\n" in printed
    check.command([config], decode=True, workers=1, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert [(sample["subset"], sample["trained"]) for sample in report["marked_samples"]] == [("sft", 2), ("ids", 1)]
    assert report["findings"][0]["notes"] == {"chats without a target, which are left out": 1}


@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
def test_preview_marks_a_sample_of_the_batches(config, tmp_path, capsys, monkeypatch):
    run.command(config, preview=str(tmp_path / "sheet.png"))
    assert MARKED in capsys.readouterr().out and (tmp_path / "sheet.png").exists()
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", ["shardmix", "run", config, "--preview", "--steps", "2"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"[/INST]\u27e6 yes</s>\u27e7" in terminal.buffer.getvalue()


def test_preview_needs_a_file_where_there_are_no_tokens(subsets, tmp_path):
    with pytest.raises(shardmix.ConfigError, match="needs a file name"):
        run.command(str(write_config(tmp_path / "mix.yaml", subsets=subsets)), preview="-")
