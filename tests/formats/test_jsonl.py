import gzip
import json

import pytest

import shardmix
from tests.support.data import everything, index
from tests.support.rows import PACKERS, lines_of, rows_in, samples_of, usual_row, write_file, write_rows

ROWS = [usual_row(f"a_{number}", number) | {"note": "naïve \u2028 😀"} for number in range(5)]
CLEAN = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS).encode()
SAVED = {
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN,
    "byte-order mark on a blank line": b"\xef\xbb\xbf\n" + CLEAN,
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b"\n\r\n") + b"  ",
    "no last newline": CLEAN[:-1],
    "white space": CLEAN.replace(b"\n", b" \t\n  "),
    "UTF-16": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "files that were joined": CLEAN.replace(b"\n{", b"\n\xef\xbb\xbf{"),
}


@pytest.mark.quick
@pytest.mark.parametrize("escaped", [False, True])
def test_text_that_is_not_ascii_arrives_as_it_is(escaped, tmp_path):
    rows = [{"text": text} for text in ("ü", "a 中 b", "a 😀 b", "x" * 70 + "é")]
    lines = "".join(f"{json.dumps(row, ensure_ascii=escaped)}\n" for row in rows)
    (tmp_path / "a.jsonl").write_text(lines, "utf-8")
    assert rows_in(tmp_path / "a.jsonl") == rows


@pytest.mark.quick
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    expected = [{"__key__": f"a.jsonl:{number}"} | row for number, row in enumerate(ROWS)]
    (tmp_path / "a.jsonl").write_bytes(SAVED[name])
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(SAVED[name]))
    assert samples_of(tmp_path / "a.jsonl") == samples_of(tmp_path / "a.jsonl", access="sequential") == expected
    assert rows_in(tmp_path / "a.json.gz") == ROWS


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_files_are_read_sequentially_and_counted_once(packing, server, tmp_path):
    write_rows(tmp_path, "a", [40, 0, 25], f"jsonl.{packing}")
    shards = f"{server.url}/a-{{000..002}}.jsonl.{packing}"
    assert len(everything(shards)) == 65
    server.forget()
    plan = shardmix.Mixer({"a": shards}, 5, stop="once").plan()
    assert (plan["subsets"][0]["size"], plan["subsets"][0]["access"]) == (65, "sequential")
    assert server.bytes_sent("a-002.jsonl." + packing) <= 1


def test_lines_may_end_anywhere_in_what_is_read_at_once(tmp_path):
    for padding in range(2**18 - 13, 2**18 - 8):
        rows = [{"a": "x" * padding}, {"a": "y" * 600_000}, {"a": 1}]
        (tmp_path / f"{padding}.jsonl").write_bytes(lines_of(rows).replace(b"\n", b"\r\n") + b"bad\r\n")
        assert (
            rows_in(tmp_path / f"{padding}.jsonl", {"on_error": "substitute"}, where={"a": {"not_in": 2}}) == rows[2:]
        )
        with pytest.raises(shardmix.DataError, match="line 4 is not JSON"):
            rows_in(tmp_path / f"{padding}.jsonl")


@pytest.mark.quick
def test_values_are_exact(tmp_path):
    line = r'{"big": 123456789012345678901234567890, "id": 9007199254740993, "half": "\ud83d", "no": null, "e": 1e400}'
    (tmp_path / "a.jsonl").write_text(f'{line}\n{{"big": 1, "id": 9007199254740992, "deep": {{"A": [1, 2.5]}}}}\n')
    assert rows_in(tmp_path / "a.jsonl") == list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    [batch] = shardmix.Mixer({"a": tmp_path / "a.jsonl"}, 2, stop="once", shuffle=False)
    assert (batch["big"], batch["id"].tolist()) == ([123456789012345678901234567890, 1], [2**53 + 1, 2**53])
    assert (batch["no"], batch["deep"]) == ([None, None], [None, {"A": [1, 2.5]}])
    assert everything(tmp_path / "a.jsonl", key="id", where={"id": 2**53 + 1}) == [str(2**53 + 1)]


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "problem"),
    [(b'{"id": "cut', "is not JSON"), (b"[1]", "is JSON, but not an object"), (b'{"id": "\xff"}', "is not UTF-8")],
)
def test_a_bad_line_is_a_damaged_sample_named_by_its_number(ending, line, problem, tmp_path):
    path, data = tmp_path / f"a.{ending}", lines_of(ROWS[:3]) + b"\n" + line + b"\n" + lines_of(ROWS[3:])
    path.write_bytes(gzip.compress(data) if ending.endswith("gz") else data)
    with pytest.raises(shardmix.DataError, match=f"subset 's', shard .*a.{ending}: line 5 {problem}"):
        everything(path)
    with pytest.warns(shardmix.ShardmixWarning, match="line 5"):
        [batch] = shardmix.Mixer({"s": {"shards": path, "key": "id"}}, 6, stop={"steps": 1}, on_error="substitute")
    assert sum(batch["__substituted__"].tolist()) == 1
    assert set(batch["__key__"]) == {row["id"] for row in ROWS}


def test_a_long_line_is_refused_by_the_limit(tmp_path):
    write_file(tmp_path / "a.jsonl", [{"a": "x" * 600_000}])
    with pytest.raises(shardmix.DataError, match=r"a\.jsonl.*limits\.line_bytes"):
        everything(tmp_path / "a.jsonl", {"limits": {"line_bytes": "300kB"}})


@pytest.mark.parametrize("remote", [False, True])
def test_a_line_that_has_changed_since_the_index_is_noticed(remote, server, tmp_path):
    index(write_file(tmp_path / "a.jsonl", ROWS))
    (tmp_path / "a.jsonl").write_bytes(lines_of(ROWS).replace(b"of a_3", b"of b_3"))
    with pytest.raises(shardmix.DataError, match="changed since it was indexed"):
        rows_in(f"{server.url if remote else tmp_path}/a.jsonl")


def test_other_names_and_commands_take_a_format(tmp_path):
    for name in ("part-0.json", "part-1.json", "rows"):
        (tmp_path / name).write_bytes(CLEAN)
    assert rows_in(tmp_path / "part-*.json") == rows_in(tmp_path, format="jsonl") == ROWS * 2
    assert rows_in(tmp_path / "part-0.json", format="JSON Lines") == ROWS
    assert everything(f"pipe:cat {tmp_path}/rows", format="jsonl", key="id") == [row["id"] for row in ROWS]
    for name in ("part-0.json", "rows"):
        with pytest.raises(shardmix.ShardmixError, match=r"[Ss]et format: jsonl"):
            everything(tmp_path / name)


@pytest.mark.parametrize("first", [b'{"text": "' + b"x" * 246 + b'Mustard"}\n', b"[]\n", b"bad, line\nand another\n"])
def test_a_first_line_does_not_make_it_another_format(first, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(first + CLEAN)
    assert shardmix.Mixer({"a": tmp_path}, stop="once").plan()["subsets"][0]["size"] == first.count(b"\n") + len(ROWS)
