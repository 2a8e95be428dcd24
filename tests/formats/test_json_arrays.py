import gzip
import json

import pytest

import shardmix
from shardmix.config.storage import Limits
from shardmix.formats import lines
from shardmix.storage.storage import digest
from tests.support.data import everything, index
from tests.support.rows import rows_in, samples_of, write_rows

TEXTS = ['a "quoted", [word]', "ends in \\", '\\"},{"', "naïve \u2028 😀\n", "\\\\]", ""]
ROWS = [
    {"url": "https://www.target.com/1.jpg", "text": text, "turns": [{"from": "a", "at": [[number]]}, {}]}
    for number, text in enumerate(TEXTS)
]
INDENTED = json.dumps(ROWS, indent=2, ensure_ascii=False)
SAVED = {
    "one line": json.dumps(ROWS).encode(),
    "indented": INDENTED.encode() + b"\n",
    "Windows": b"\xef\xbb\xbf\r\n" + INDENTED.replace("\n", "\r\n").encode(),
    "UTF-16": INDENTED.encode("utf-16"),
    "a row on each line": ("[\n" + "".join(f"{json.dumps(row)},\n" for row in ROWS) + "]").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_array_reads_as_its_rows(name, tmp_path):
    expected = [{"__key__": f"a.json:{number}"} | row for number, row in enumerate(ROWS)]
    (tmp_path / "a.json").write_bytes(SAVED[name])
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(SAVED[name]))
    assert samples_of(tmp_path / "a.json") == samples_of(tmp_path / "a.json", access="sequential") == expected
    assert rows_in(tmp_path / "a.json.gz") == rows_in(tmp_path / "*.json") == ROWS


@pytest.mark.parametrize("piece", [1, 2, 3, 7])
def test_escapes_and_rows_may_end_anywhere_in_what_is_read_at_once(piece, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_READ_BYTES", piece)
    rows = [ROWS[0] | {"text": "x" * 2**14}, *ROWS]  # the file's head is read at once
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert rows_in(tmp_path / "a.json") == rows


def test_a_remote_array_is_indexed_selected_and_entered_in_the_middle(server, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"id": n, "text": "x" * 2000} for n in range(300)], indent=1))
    index(tmp_path / "a.json")
    mix = shardmix.Mixer({"a": f"{server.url}/a.json"}, 4)
    assert mix.plan()["subsets"][0]["access"] == "seek"
    assert mix.get("a", "a.json:250")["id"] == 250
    assert server.bytes_sent("a.json") < 300_000
    assert [row["id"] for row in rows_in(tmp_path / "a.json", where={"id": {"min": 298}})] == [298, 299]


@pytest.mark.parametrize("entry", ["a-000.jsonl", {"url": "a-000.jsonl", "nsamples": 3}])
def test_a_list_of_shards_is_still_a_manifest(entry, tmp_path):
    write_rows(tmp_path, "a", [3], "jsonl")
    (tmp_path / "list.json").write_text(f"[{json.dumps(entry)}{' ' * 2**17}]")
    assert rows_in(tmp_path / "list.json") == rows_in(tmp_path / "a-000.jsonl")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"a": 1}, {"a": 2}, {"a', "its JSON array has no end"),
        ('[{"a": 1}, {"a": 2}] [{"a": 3}]', "more text follows"),
        ('[{"a": 1}, {"a": 2} {"a": 3}]', "row 1 is not JSON"),
        ('[{"a": 1}, {"a": 2}, 3]', "row 2 is JSON, but not an object"),
    ],
)
@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_a_fault_is_named(text, words, access, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(shardmix.DataError, match=rf"a\.json.*{words}"):
        everything(tmp_path / "a.json", access=access)


@pytest.mark.parametrize("on_error", ["raise", "substitute"])
def test_a_large_array_is_refused_by_its_size_with_the_cure(on_error, tmp_path):
    with open(tmp_path / "a.json", "w") as file:
        json.dump(ROWS * 1000, file)
        file.truncate(2**31 + 1)
    with pytest.raises(shardmix.ConfigError, match=r"a\.json.*limits\.json_array_bytes.*jq"):
        shardmix.Mixer({"a": str(tmp_path / "a.json")}, 2, on_error=on_error)

    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(ROWS * 100).encode()))
    with pytest.raises(shardmix.ConfigError, match="json_array_bytes"):
        everything(tmp_path / "b.json.gz", {"on_error": on_error, "limits": {"json_array_bytes": 5000}})


def test_the_limit_for_arrays_leaves_the_names_of_cached_indexes_as_they_were():
    assert digest(Limits(skip_links=True)) == "8cd0958ae37386e3"
