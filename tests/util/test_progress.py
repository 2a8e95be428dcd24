"""Long work shows how far it is on standard error. Here the server holds a request until that has happened."""

import json
import os
import pty
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmix
from shardmix.util import progress
from tests.support.data import all_keys, everything, index, write_counts, write_subset

SHARDS = "/a-{000..003}.tar"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.1)
    write_subset(tmp_path, "a", [5] * 4)


@pytest.fixture
def shows(server, capsys, monkeypatch):
    # capsys loses a line that another thread writes while it is read, so lines must come often.
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0.1)

    def shows(line, **subset):
        """Reads the subset, and lets the server go on once a line has come that matches."""
        errors, deadline = "", time.monotonic() + 15
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(everything, server.url + SHARDS, {"network": {"timeout": 3600}}, **subset)
            while not (found := re.search(f"(?m)^{line}$", errors)) and time.monotonic() < deadline:
                time.sleep(0.02)
                errors += capsys.readouterr().err
            server.release()
        assert reading.result() == all_keys("a", 20)
        assert found, errors
        return found

    return shows


def test_looking_for_indexes(server, shows):
    server.holds = lambda request: request.path.endswith(".json")
    assert shows(r"Looking for indexes: \d/\d+")


def test_reading_counts(server, shows, tmp_path):
    write_counts(tmp_path, 5)
    server.holds = lambda request: request.path == "/a-002_stats.json"
    assert shows(r"Reading the counts in \*_stats\.json: [0-2]/4")


def test_indexing_on_first_use(server, shows):
    server.holds = lambda request: request.path == "/a-002.tar" and request.headers["range"] != "bytes=0-0"
    assert shows(r"Indexing subset 's': [0-2]/4")


def test_gathering_the_values_of_a_selection(server, shows, tmp_path):
    index(tmp_path)
    server.holds = lambda request: request.path == "/a-002.tar"
    assert shows(r"Selecting from subset 's': [0-2]/4", where={"cls": [0, 1, 2]})


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_waiting_for_the_shards_of_the_first_batch_that_have_counts_only(server, shows, access):
    server.holds = lambda request: request.path == "/a-002.tar"
    assert shows(r".+: \d+/\d+", samples_per_shard=5, access=access)


@pytest.mark.parametrize(
    ("local_rank", "quiet_seconds", "shown"), [("0", 0, True), ("1", 0, False), ("0", 3600, False)]
)
def test_only_long_work_of_a_machines_first_rank_is_shown(
    tmp_path, monkeypatch, capsys, local_rank, quiet_seconds, shown
):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    shardmix.Mixer({"a": f"{tmp_path}{SHARDS}"})
    out, errors = capsys.readouterr()
    assert out == ""
    assert "Indexing subset 'a': " in errors if shown else errors == ""


@pytest.mark.timeout(60)
def test_the_index_command_draws_a_bar_in_a_terminal_and_keeps_its_output_clean(server, tmp_path):
    server.holds = lambda request: request.path == "/a-002.tar"
    command = [sys.executable, "-m", "shardmix", "index", server.url + SHARDS, "--out", tmp_path / "index", "--json"]
    screen, terminal = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=variables) as job:
        os.close(terminal)
        drawn = b""
        try:
            while not re.search("Indexing.*━.*2/4".encode(), drawn):
                drawn += os.read(screen, 4096)
        finally:
            server.release()
        assert json.load(job.stdout)["indexed"] == 4
    os.close(screen)


def test_tasks_with_one_title_that_run_side_by_side_write_one_line(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 3600)
    side_by_side = [progress.Progress(title, 12) for title in ("Looking", "Looking", "Reading", "Looking")]
    for task in side_by_side:
        task.advance(1)
    progress.Progress("Looking", 5).advance(2)
    assert capsys.readouterr().err.splitlines() == ["Looking: 1/12", "Reading: 1/12", "Looking: 2/5"]
