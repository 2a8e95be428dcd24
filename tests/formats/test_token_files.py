"""Token files of each layout: what they give, what is refused, and what reading them costs."""

import csv
import gzip
import itertools
import json
import os
import shutil
import struct

import numpy as np
import pytest
from typer.testing import CliRunner

import shardmix
from shardmix.cli import app
from shardmix.config.storage import StorageConfig
from shardmix.formats.registry import FORMATS
from shardmix.formats.tokens.documents import STRETCH_TOKENS
from shardmix.storage.storage import Storage
from tests.support import token_files as files
from tests.support.data import ROOT, write_config
from tests.support.resume import check_resume
from tests.support.rows import write_file
from tests.support.token_files import LAYOUTS, WITH_DOCUMENTS, documents, masks_of
from tests.support.tokens import END, pieces_in, tokenizer

PUBLIC = ROOT.parent / "shared" / "formats"
DOCS = documents(60)
UINT16 = {"format": "tokens", "dtype": "uint16"}
UINT32 = {"format": "tokens", "dtype": "uint32"}


def samples_in(subset, **settings):
    """All samples in stored order."""
    mix = shardmix.Mixer({"a": subset}, batch_size=16, shuffle=False, stop="once", collate=list, **settings)
    return [sample for batch in mix for sample in batch if not sample["__pad__"]]


def ids_in(subset, **settings):
    return [sample["input_ids"].tolist() for sample in samples_in(subset, **settings)]


def packed(subset, pack=64, **settings):
    return shardmix.Mixer({"a": subset}, batch_size=4, pack=pack, stop="once", **settings)


def packed_documents(mix):
    return sorted(ids for batch in mix for _, ids in pieces_in(batch))


def command(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--workers", "1", "--json"], catch_exceptions=False)
    assert result.exit_code == status
    return json.loads(result.stdout)


def opened(path, name="megatron"):
    return FORMATS[name].open_file(Storage({}, StorageConfig()), str(path))


def patch(path, position, data):
    with open(path, "r+b") as file:
        file.seek(position, 0 if position >= 0 else 2)
        file.write(data)


def cut(path, nbytes):
    os.truncate(path, os.path.getsize(path) - nbytes)


def remote(subset, server, pattern):
    return subset | {"shards": f"{server.url}/{pattern}"}


@pytest.mark.quick
@pytest.mark.parametrize("layout", WITH_DOCUMENTS)
def test_a_sample_is_a_document(tmp_path, layout):
    docs = [*DOCS[:30], [], *DOCS[30:]]
    subset = files.write_subset(tmp_path, layout, [docs[:25], [], docs[25:]])
    samples = samples_in(subset)
    assert [sample["input_ids"].tolist() for sample in samples] == docs
    assert samples[0]["input_ids"].dtype == np.int64 and "labels" not in samples[0]
    assert samples[26]["__key__"] == f"{os.path.basename(samples[26]['__url__'])}:1"
    assert packed_documents(packed(subset, 128)) == sorted(DOCS)


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - set(WITH_DOCUMENTS)))
def test_without_documents_a_sample_is_a_stretch(tmp_path, layout):
    ids = np.arange(2 * STRETCH_TOKENS + 100)
    subset = files.write_subset(tmp_path, layout, [[ids]])
    found = ids_in(subset)
    assert list(map(len, found)) == [STRETCH_TOKENS, STRETCH_TOKENS, 100]
    assert np.array_equal(np.concatenate(found), ids)
    assert np.array_equal(np.concatenate(packed_documents(packed(subset, 1000))), ids)
    with pytest.raises(shardmix.ConfigError, match="nothing says where its documents end, so too_long: drop"):
        packed(subset, {"length": 1000, "too_long": "drop"})


@pytest.mark.parametrize("dtype", files.MEGATRON_CODES)
def test_megatron_has_any_integer_type_and_documents_of_several_sequences(tmp_path, dtype):
    index = files.write_megatron(tmp_path / "a", DOCS, dtype, sequence_tokens=5)
    assert ids_in(index) == DOCS
    sequences = struct.unpack_from("<Q", index.read_bytes(), 18)[0]
    index.write_bytes(index.read_bytes() + bytes(sequences))  # the modes
    assert ids_in(index) == DOCS


def test_headers_give_the_type(tmp_path):
    wide = [[70_000, 1, 2]]
    assert ids_in({"shards": files.write_llmc(tmp_path / "a.bin", wide, "uint32"), "format": "tokens"}) == wide
    assert ids_in({"shards": files.write_npy(tmp_path / "a.npy", wide, "int64"), "dtype": np.int64}) == wide
    for name in ("a.bin", "a.npy"):
        with pytest.raises(
            shardmix.ConfigError, match=f"{name}: its header says that it holds .*, but dtype is uint16"
        ):
            ids_in({"shards": tmp_path / name, **UINT16})


def test_each_row_of_two_dimensions_is_a_document(tmp_path):
    rows = np.arange(35, dtype=np.int32).reshape(7, 5)
    np.save(tmp_path / "input_ids.npy", rows)
    np.save(tmp_path / "label_mask.npy", rows % 2 == 0)
    samples = samples_in({"shards": tmp_path, "format": "tokens"})
    assert np.array_equal([sample["input_ids"] for sample in samples], rows)
    assert np.array_equal([sample["labels"] for sample in samples], np.where(rows % 2, -100, rows))


@pytest.mark.parametrize("layout", ["olmo", "datatrove"])
def test_a_mask_gives_labels(tmp_path, layout):
    subset = files.write_subset(tmp_path, layout, [DOCS], masks=masks_of(DOCS))
    expected = [np.where(mask, doc, -100).tolist() for doc, mask in zip(DOCS, masks_of(DOCS))]
    assert [sample["labels"].tolist() for sample in samples_in(subset)] == expected

    def trained(mix):
        labels = np.concatenate([batch["labels"][~batch["__pad__"]].ravel() for batch in mix])
        return sorted(labels[labels >= 0].tolist())

    assert trained(packed(subset, 128)) == sorted(id for labels in expected for id in labels[1:] if id >= 0)
    assert trained(packed(subset, {"length": 128, "ignore": "labels"})) == sorted(id for doc in DOCS for id in doc[1:])


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public files are not here")
def test_public_files_read_as_their_tools_read_them():
    prefix = PUBLIC / "Megatron-DeepSpeed" / "ag_news_prompt_inputs_document"
    lengths = np.fromfile(f"{prefix}.idx", "<i4", 100, offset=34)
    expected = np.split(np.fromfile(f"{prefix}.bin", "<i4"), np.cumsum(lengths)[:-1])
    assert ids_in(prefix) == [ids.tolist() for ids in expected] and lengths.sum() == 5945

    folder = PUBLIC / "open-instruct"
    ids = np.fromfile(folder / "token_ids_part_0000.npy", "<u4")
    with gzip.open(folder / "token_ids_part_0000.csv.gz", "rt") as lines:
        expected = [ids[int(row[0]) : int(row[1])].tolist() for row in csv.reader(lines)]
    samples = samples_in({"shards": f"{folder}/*.npy", **UINT32})
    assert [sample["input_ids"].tolist() for sample in samples] == expected
    is_trained = np.concatenate([sample["labels"] for sample in samples]) != -100
    assert np.array_equal(is_trained, np.fromfile(folder / "labels_mask_part_0000.npy", bool))
    assert (len(ids), is_trained.sum()) == (1222, 471)


def with_index(data):
    def spoil(index):
        lengths = list(map(len, DOCS))
        index.write_bytes(data(lengths, index.read_bytes()))

    return spoil


def shifted_offsets(where):
    def index(lengths, _):
        offsets = 2 * (np.cumsum(lengths) - lengths)
        offsets[where] -= 64
        return files.megatron_index(lengths, offsets=offsets)

    return with_index(index)


def with_documents(first_sequences):
    return with_index(lambda lengths, _: files.megatron_index(lengths, first_sequences=first_sequences))


MEGATRON_FAULTS = {
    "it is cut off: it has": lambda index: cut(index.with_suffix(".bin"), 2),
    "cut off in the middle of a token": lambda index: cut(index.with_suffix(".bin"), 1),
    "its index a.idx is cut off or corrupt": lambda index: cut(index, 16),
    "its index a.idx is cut off. Copy": lambda index: os.truncate(index, 20),
    "offsets have overflowed": shifted_offsets(slice(40, None)),
    "disagree with their lengths": shifted_offsets(slice(20, 30)),
    "do not cover its 60 sequences": with_documents(range(31)),
    "do not cover its 60 sequences, as after a merge": with_documents([0]),
    "are out of order": with_documents([*range(30), *range(30), 60]),
    "is fairseq's, which shardmix does not read": with_index(lambda _, data: data[:26] + data[34 : 34 + 12 * 60]),
    "the old TNTIDX layout": lambda index: patch(index, 0, b"TNTIDX\0\0"),
    "it holds floats": lambda index: patch(index, 17, b"\7"),
    "the type code 9": lambda index: patch(index, 17, b"\x09"),
    "has version 2": lambda index: patch(index, 9, b"\2"),
    "does not start as a Megatron index does": lambda index: patch(index, 0, b"v1.2 "),
}


@pytest.mark.parametrize("words", MEGATRON_FAULTS)
def test_a_faulty_megatron_file_is_named(tmp_path, words):
    index = files.write_megatron(tmp_path / "a", DOCS)
    MEGATRON_FAULTS[words](index)
    with pytest.raises(shardmix.DataError, match=f"a.bin: .*{words}"):
        ids_in(index)


def with_lines(text):
    return lambda path: path.with_suffix(".csv.gz").write_bytes(gzip.compress(text.encode()))


def mask_of(path):
    return path.with_name("labels_mask.npy")


def saved(array):
    return lambda path: np.save(path, array)


FLAT_FAULTS = {
    "no whole number of uint32": lambda path: cut(path, 1),
    "but its mask labels_mask.npy covers": lambda path: cut(mask_of(path), 1),
    "but its list of documents token_ids.csv.gz covers 5": with_lines("0,5\n"),
    "line 2 has the tokens from 6 to 9": with_lines("0,5\n6,9\n"),
    "line 1 does not start with a document's first token": with_lines("start,end\n0,5\n"),
    "token_ids.csv.gz: its gzip data is cut off": lambda path: cut(path.with_suffix(".csv.gz"), 30),
    "has a value other than 0 and 1, for token 7": lambda path: patch(mask_of(path), 7, b"\2"),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:1\n"),
    "it is Parquet, not a token file": lambda path: patch(path, 0, b"PAR1"),
    "an array of float32": saved(np.zeros(4, np.float32)),
    "an array of big-endian uint32": saved(np.zeros(4, ">u4")),
    "an array of bool": saved(np.zeros(4, bool)),
    r"the shape \(2, 2, 2\)": saved(np.zeros((2, 2, 2), np.uint32)),
    "in Fortran order": saved(np.zeros((2, 3), np.uint32, order="F")),
    "it is cut off: it has 140 bytes": lambda path: (np.save(path, np.zeros(4, np.uint32)), cut(path, 4)),
    "is cut off: it has 1,028 bytes": lambda path: (files.write_llmc(path, [[1, 2]], "uint32"), cut(path, 4)),
    "llm.c with the magic 20240522": lambda path: path.write_bytes(struct.pack("<ii2040x", 20240522, 1)),
}


@pytest.mark.parametrize("words", FLAT_FAULTS)
def test_a_faulty_flat_file_is_named(tmp_path, words):
    path = files.write_olmo(tmp_path / "token_ids.npy", DOCS, masks=masks_of(DOCS))
    FLAT_FAULTS[words](path)
    with pytest.raises(shardmix.DataError, match=f"token_ids.npy: .*{words}"):
        ids_in({"shards": path, **UINT32})


def test_a_faulty_datatrove_index_is_named(tmp_path):
    path = files.write_datatrove(tmp_path / "a.ds", DOCS)
    patch(f"{path}.index", 80, bytes(8))
    with pytest.raises(shardmix.DataError, match=r"a.ds: its index a.ds.index is corrupt"):
        ids_in({"shards": path, **UINT16})
    cut(f"{path}.index", 8)
    with pytest.raises(shardmix.DataError, match=r"a.ds: it has .* but its index a.ds.index covers"):
        ids_in({"shards": path, **UINT16})


def test_a_type_is_never_guessed(tmp_path):
    path = files.write_olmo(tmp_path / "a.npy", DOCS)
    with pytest.raises(shardmix.ConfigError, match=r"a.npy: it has no header that states the type.* Set dtype"):
        ids_in({"shards": path, "format": "tokens"})
    with pytest.raises(shardmix.DataError, match=r"a.npy: .* unless its dtype is uint32"):
        ids_in({"shards": path, "dtype": "uint8"})
    with pytest.raises(shardmix.ConfigError, match="dtype is for format: tokens"):
        shardmix.Subset(path, format="megatron", dtype="uint16")
    signed = files.write_bare(tmp_path / "b.bin", [[1, 40_000]])
    with pytest.raises(shardmix.DataError, match=r"b.bin: its token 1 has the id -25536"):
        ids_in({"shards": signed, "dtype": "int16"})


def test_a_cut_file_is_left_out_only_under_substitute(tmp_path):
    subset = files.write_subset(tmp_path, "megatron", [DOCS[:30], DOCS[30:]])
    cut(tmp_path / "part_0001_text_document.bin", 2)
    with pytest.warns(shardmix.ShardmixWarning, match="part_0001_text_document.bin: it is cut off"):
        assert ids_in(subset, on_error="substitute") == DOCS[:30]


def test_an_id_outside_the_vocabulary_names_its_file(tmp_path):
    pack = {"length": 128, "tokenizer": tokenizer()}
    early = files.write_subset(tmp_path / "early", "megatron", [[[1, END + 1], *DOCS]])
    with pytest.raises(shardmix.DataError, match=r"0000_text_document.bin: it has the id 91, .* ids 0 to 90"):
        packed(early, pack)

    late = files.write_subset(tmp_path / "late", "megatron", [DOCS, [*DOCS, [1, END + 1]]])
    write_file(tmp_path / "ids.parquet", [{"input_ids": ids} for ids in [*DOCS, [1, -3]]])
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    for subset in (late, f"{tmp_path}/ids.parquet"):
        config = write_config(tmp_path / "mix.json", subsets={"a": subset}, pack=pack | {"tokenizer": "tokenizer.json"})
        [finding] = command("check", config, "--decode", status=1)["findings"]
        assert len(finding["problems"]) == 1 and "pack.tokenizer has only the ids" in finding["problems"][0]


def test_no_end_token_is_added_and_an_absent_one_is_refused(tmp_path):
    docs = [*DOCS, [1, 2, 3]]
    subset = files.write_subset(tmp_path / "with", "megatron", [docs])
    assert packed_documents(packed(subset, {"length": 128, "end_token": END})) == sorted(docs)
    subset = files.write_subset(tmp_path / "without", "megatron", [[doc[:-1] for doc in DOCS]])
    with pytest.raises(shardmix.ConfigError, match="its first documents do not end in that id"):
        packed(subset, {"length": 128, "end_token": END})


def test_token_files_share_a_mix_with_text_and_are_opened_once(tmp_path, monkeypatch):
    write_file(tmp_path / "text.parquet", [{"content": "w1 w2"}] * 5)
    subsets = {"text": tmp_path / "text.parquet", "ids": files.write_megatron(tmp_path / "a", DOCS)}
    names, open_subset = [], shardmix.mixture.opening.open_subset
    monkeypatch.setattr(
        "shardmix.mixture.opening.open_subset", lambda name, *rest: names.append(name) or open_subset(name, *rest)
    )
    pack = {"length": 128, "tokenizer": tokenizer(), "field": "content"}
    mix = shardmix.Mixer(subsets, batch_size=2, pack=pack, stop="once")
    assert packed_documents(mix) == sorted(DOCS + [[1, 2, END]] * 5)
    assert sorted(names) == ["ids", "text"]
    renamed = {"shards": subsets["ids"], "fields": {"tokens": "input_ids"}}
    assert packed_documents(packed(renamed, pack)) == sorted(DOCS)


def test_token_files_stay_ids_in_a_mix_of_chats(tmp_path):
    subset = files.write_subset(tmp_path / "ids", "megatron", [DOCS])
    template = "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"
    pack = {"length": 128, "tokenizer": tokenizer(), "chat": "messages", "template": template, "loss_on": "all"}
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    chats = write_file(tmp_path / "chats.jsonl", [{"messages": turns}])
    for settings in ({}, {"format": "megatron"}):
        mix = shardmix.Mixer({"ids": subset | settings, "chats": chats}, batch_size=2, pack=pack, stop="once")
        assert packed_documents(mix) == sorted([*DOCS, [1, END, 2, END]])
        with pytest.raises(shardmix.ConfigError, match="has token files and no messages"):
            packed(subset | settings | {"pack": {"chat": "messages"}}, pack)


def test_batches_by_length_values_and_holdout_work(tmp_path):
    subset = files.write_subset(tmp_path, "datatrove", [DOCS])
    mix = shardmix.Mixer(
        {"a": subset}, batching="by_length", length="input_ids", batch_budget=256, pad=True, stop="once"
    )
    found = [ids[:length].tolist() for b in mix for ids, length in zip(b["input_ids"], b["input_ids_lengths"])]
    assert sorted(found) == sorted(DOCS)
    long_ones = subset | {"values": {"tokens": token_count}, "where": {"tokens": {"min": 10}}}
    assert ids_in(long_ones) == [doc for doc in DOCS if len(doc) >= 10]
    mix = packed(subset, 128, holdout=0.3)
    trained, held_out = packed_documents(mix), packed_documents(mix.holdout())
    assert trained and held_out and sorted(trained + held_out) == sorted(DOCS)


def test_a_document_can_be_looked_up_and_is_not_used_again_in_longer_rows(tmp_path):
    subsets = {"a": files.write_subset(tmp_path / "data", "olmo", [DOCS[:30], DOCS[30:]])}
    assert shardmix.Mixer(subsets).get("a", "token_ids_part_0001.npy:7")["input_ids"].tolist() == DOCS[37]
    loader = shardmix.Loader(shardmix.Mixer(subsets, batch_size=1, pack=128))
    used = packed_documents(itertools.islice(loader, 3))
    loader.save_used(tmp_path / "used")
    rest = packed_documents(packed(subsets["a"], 256, after=tmp_path / "used"))
    assert used and sorted(used + rest) == sorted(DOCS)


def test_a_stored_index_gives_the_documents_without_their_list(tmp_path, monkeypatch):
    """The files in tokens-index-v2 were written by `shardmix index`, and are never written again."""
    shutil.copytree(ROOT / "tests/formats/tokens-index-v2", tmp_path, dirs_exist_ok=True)
    monkeypatch.delattr("shardmix.formats.tokens.listed._bounds_in_csv")
    assert ids_in({"shards": tmp_path, **UINT16}) == [[number] * (1 + number % 3) for number in range(200)]


def token_count(sample):
    return len(sample["input_ids"])


def test_packed_rows_resume_anywhere(tmp_path):
    subsets = {name: files.write_subset(tmp_path / name, name, [DOCS[:20], DOCS[20:]]) for name in ("megatron", "olmo")}
    check_resume(subsets, batch_size=2, pack=32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_remote_copy_gives_the_same_batches(tmp_path, server, layout):
    subset = files.write_subset(tmp_path, layout, [documents(300, first) for first in (0, 300)])
    there = remote(subset, server, LAYOUTS[layout][1].format("{0000..0001}"))
    for here_batch, there_batch in zip(packed(subset), packed(there), strict=True):
        assert here_batch["__key__"] == there_batch["__key__"]
        assert here_batch["input_ids"].equal(there_batch["input_ids"])


def test_over_http_each_byte_comes_about_once_in_long_reads(tmp_path, server):
    lengths = np.random.default_rng(0).integers(1, 800, 20_000)
    (tmp_path / "a.idx").write_bytes(files.megatron_index(lengths))
    with open(tmp_path / "a.bin", "wb") as data:
        data.truncate(2 * lengths.sum())
    mix = shardmix.Mixer({"a": f"{server.url}/a.idx"}, batch_size=500, stop="once", collate=list)
    assert sum(len(s["input_ids"]) for batch in mix for s in batch if not s["__pad__"]) == lengths.sum()
    for suffix in (".bin", ".idx"):
        assert 1 <= server.bytes_sent(suffix) / (tmp_path / f"a{suffix}").stat().st_size < 1.05
    assert server.bytes_sent(".bin") / sum(path == "/a.bin" for path, _, _ in server.log) > 2**17


def test_a_huge_file_is_opened_and_searched_by_few_small_reads(tmp_path, server):
    lengths = np.random.default_rng(0).lognormal(10, 1, 500_000).astype(np.int64)
    lengths[1000:200_000] = 3  # far from what interpolation expects
    lengths[300_000:301_000] = 0
    bounds = np.append(0, lengths.cumsum())
    (tmp_path / "a.idx").write_bytes(files.megatron_index(lengths))
    with open(tmp_path / "a.bin", "wb") as data:
        data.truncate(2 * bounds[-1])
    file = opened(f"{server.url}/a.bin")
    assert (file.tokens, file.documents.count) == (bounds[-1], len(lengths)) and server.bytes_sent() < 4096
    for start in (0, bounds[100_000] + 1, bounds[300_000] - 1, bounds[300_000], bounds[456_789], bounds[-1] - 9000):
        server.forget()
        first, found = file.documents.meeting(int(start), int(start) + 9000)
        assert first == bounds.searchsorted(start, "right") - 1
        assert np.array_equal(found, bounds[first : bounds.searchsorted(start + 9000) + 1])
        assert server.bytes_sent() < 250_000


def test_a_list_of_documents_is_read_once(tmp_path, server, cache):
    docs = documents(700)
    subset = remote(files.write_subset(tmp_path, "olmo", [docs]), server, "token_ids_part_0000.npy")
    listed = (tmp_path / "token_ids_part_0000.csv.gz").stat().st_size

    def times_read():
        server.forget()
        assert ids_in(subset) == docs
        return sum(path.endswith(".csv.gz") and length == listed for path, _, length in server.log)

    assert [times_read(), times_read()] == [1, 0]
    [entry] = cache.glob("index-v1/*/*.offsets")
    patch(entry, 100, b"junk")
    assert times_read() == 1

    command("index", tmp_path, "--format", "tokens", "--dtype", "uint32")
    shutil.rmtree(cache)
    assert times_read() == 0


def test_large_remote_lists_need_an_index(tmp_path, server):
    subset = remote(files.write_subset(tmp_path, "olmo", [DOCS]), server, "token_ids_part_0000.npy")
    with pytest.raises(shardmix.ConfigError, match=r"too large to index on first use.*shardmix index CONFIG"):
        ids_in(subset, limits={"auto_index_bytes": 100})
    assert ids_in(subset, limits={"auto_index_bytes": 1000}) == DOCS


@pytest.mark.parametrize("layout", WITH_DOCUMENTS)
def test_companions_are_part_of_a_shards_version(tmp_path, layout):
    subset = files.write_subset(tmp_path / "data", layout, [DOCS])
    config = write_config(tmp_path / "mix.json", subsets={"a": subset})
    assert ids_in(subset) == DOCS

    def rewrite_only_the_documents(docs):
        data = next((tmp_path / "data").glob("*" + {"megatron": ".bin", "olmo": ".npy", "datatrove": ".ds"}[layout]))
        dated = data.stat()
        files.write_subset(tmp_path / "data", layout, [docs])
        os.utime(data, ns=(dated.st_atime_ns, dated.st_mtime_ns))

    moved = [DOCS[0][:1], DOCS[0][1:] + DOCS[1], *DOCS[2:]]
    rewrite_only_the_documents(moved)
    assert ids_in(subset) == moved  # and not what the cache has
    assert [command("index", config)["indexed"] for _ in range(2)] == [1, 0]
    assert command("check", config)["samples"] == len(DOCS)

    rewrite_only_the_documents(DOCS)
    with pytest.raises(shardmix.DataError, match="changed since it was indexed"):
        ids_in(subset)
    assert command("check", config, status=1)["broken"] == 1
    assert command("index", config)["indexed"] == 1
    assert ids_in(subset) == DOCS


def test_a_table_holds_a_document_once_however_often_it_is_taken(tmp_path):
    docs = [[1, 2], [], [3], [4, 5, 6], [7]]
    masks = masks_of(docs)
    path = files.write_datatrove(tmp_path / "a.ds", docs, masks=masks)
    shard = FORMATS["tokens-uint16"].open(Storage({}, StorageConfig()), str(path))
    [(_, table)] = shard.cursor(shardmix.formats.cursor.ScanOptions()).read_until()
    for positions in itertools.chain([()], itertools.product(range(5), repeat=3)):
        taken = table.take(np.array(positions, np.int64))
        assert [view.tolist() for view in taken.values("input_ids", compact=True)] == [docs[at] for at in positions]
        assert [(labels >= 0).tolist() for labels in taken.values("labels")] == [masks[at] for at in positions]
        assert len(taken.ids) == sum(len(docs[at]) for at in set(positions))


def test_a_mask_that_the_server_refuses_does_not_pass_for_an_absent_one(server, tmp_path):
    docs = files.documents(5)
    files.write_olmo(tmp_path / "token_ids_0.npy", docs, masks=files.masks_of(docs))
    subset = {"shards": f"{server.url}/token_ids_0.npy", "dtype": "uint32"}
    server.refuses = lambda request: 403 if "labels_mask" in request.path else None
    with pytest.raises(shardmix.StorageError, match=r"its mask labels_mask_0\.npy.*403"):
        shardmix.Mixer({"a": subset})

    (tmp_path / "labels_mask_0.npy").unlink()
    server.refuses = lambda request: None if (tmp_path / request.path.lstrip("/")).is_file() else 403
    samples = list(shardmix.Mixer({"a": subset}, stop="once").samples())
    assert len(samples) == 5 and not any("labels" in sample for sample in samples)
