"""A mix on indexed data is built from the shards' outlines, and finds just what reading the shards finds."""

import json
import pickle
import shutil
import zlib

import numpy as np
import pyarrow as pa
import pytest

import shardmix
from shardmix.catalog import outlines
from shardmix.config.storage import Limits
from shardmix.formats.column_sizes import ColumnSizes
from shardmix.report import outlining
from tests.support.data import index, write_config, write_subset
from tests.support.media import sound_file, tone
from tests.support.pictures import npy, saved
from tests.support.rows import usual_row, write_rows
from tests.support.server import Server

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
PHOTO = saved(NOISE, "JPEG", turn=6)
MASK = saved((NOISE[..., 0] > 127).astype(np.uint8))
DEPTH = saved(NOISE[..., 0].astype(np.uint16) * 200)


def pictures(key, number):
    return {
        "jpg": PHOTO,
        "mask.png": MASK,
        "depth.png": DEPTH,
        "wide.png": saved(NOISE[:8]),
        "map.npy": npy(np.ones((24, 32), np.float32)),
        "boxes.npy": npy(np.ones((number % 3 + 1, 4))),
        "json": json.dumps(
            {"n": number, "note": "a secret", "secret name": 2**63 + 4321, "boxes": [[1, 2.5]] * 3}
        ).encode(),
        "wav": sound_file(tone(0.01, 8000), 8000),
        "mixed.wav": sound_file(tone(0.01, 8000), 8000 * (1 + number % 2)),
    } | ({"rare.txt": b"x"} if number == 70 else {})


def picture_row(key, number):
    more = {"image": PHOTO, "mask": MASK, "pages": [PHOTO, None], "grid": [[0.5] * 32] * 24, "same": "long " * 400}
    return usual_row(key, number) | more


def line(key, number):
    return usual_row(key, number) | {"grid": [[1] * 32] * 24 if number else None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The folders `with` and `without` have the same shards and index, but only the first has outlines."""
    root = tmp_path_factory.mktemp("outlines")
    folder = root / "with"
    write_subset(folder, "tar", [80], pictures)
    write_rows(folder, "parquet", [80], "parquet", picture_row, group=30)
    write_rows(folder, "lines", [80], "jsonl", line)
    write_rows(folder, "packed", [80], "jsonl.gz", line)
    table = pa.Table.from_pylist([picture_row(f"arrow_{number}", number) for number in range(80)])
    with pa.ipc.new_stream(str(folder / "arrow-000.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=30)
    for path in sorted(folder.iterdir()):
        index(path, value=["json.n" if path.suffix == ".tar" else "cls"])
    shutil.copytree(folder, root / "without", ignore=shutil.ignore_patterns("*.outline"))
    return root


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder).running() as running:
        yield running


def findings(url, subset, settings):
    """What building a mix has found out, or its refusal."""
    try:
        mix = shardmix.Mixer({"s": {"shards": url, **subset}}, 4, **settings)
    except shardmix.ConfigError as error:
        return str(error).replace("/without/", "/with/")
    mixture = mix.core.mixture
    [catalog] = mixture.catalogs
    return mixture.opener.inferred_kinds["s"], catalog.sample_bytes, catalog.decode_unit


def picking(*fields, **settings):
    return {"fields": list(fields), "resize": 16} | settings


TAR = "tar-000.tar"
# The shard, the subset's settings, those of the mix, and a word of the refusal if there is one.
ANSWERED = [
    (TAR, {}, picking("jpg", "json", "boxes.npy", decode={"*": "auto"}), None),
    (TAR, {}, picking("jpg", "depth.png", flip=0.5), None),
    (TAR, {}, picking("jpg", "wide.png"), None),
    (TAR, {}, picking("jpg", "mask.png"), "few values"),
    (TAR, {}, picking("jpg", "mask.png", decode={"mask.png": "mask"}), None),
    (TAR, {}, picking("jpg", "wide.png", decode={"wide.png": "depth"}, flip=0.5), "vectors"),
    (TAR, {}, picking("jpg", "map.npy", decode={"*": "auto"}), "of a picture's shape"),
    (TAR, {}, picking("jpg", "map.npy", decode={"map.npy": "depth"}), None),
    (TAR, {}, {"decode": {"wav": "audio"}}, None),
    (TAR, {}, {"decode": {"mixed.wav": "audio"}}, "sample rates 8000, 16000"),
    (TAR, {}, {"fields": ["rare.txt"]}, None),
    (TAR, {}, {"fields": ["absent"]}, "but the samples have"),
    (TAR, {"where": {"json.n": {"min": 3}}}, picking("jpg"), None),
    *[
        case
        for shard in ("parquet-000.parquet", "arrow-000.arrow")
        for case in [
            (shard, {}, {}, None),
            (shard, {}, {"fields": ["same"]}, None),
            (shard, {"key": "id"}, picking("image", "pages"), None),
            (shard, {}, picking("image", "mask"), "few values"),
            (shard, {}, picking("image", "grid"), "of a picture's shape"),
            (shard, {"key": "absent"}, {}, "but the rows have"),
        ]
    ],
    *[
        case
        for shard in ("lines-000.jsonl", "packed-000.jsonl.gz")
        for case in [
            (shard, {"key": "id"}, {"fields": ["body"]}, None),
            (shard, {}, {"decode": {"absent": "auto"}}, "but the samples have"),
            (shard, {}, picking("grid", decode={"grid": "auto"}), "of a picture's shape"),
        ]
    ],
]


@pytest.mark.parametrize(("shard", "subset", "settings", "refusal"), ANSWERED)
def test_no_shard_is_read_and_the_findings_are_the_same(server, shard, subset, settings, refusal):
    expected = findings(f"{server.url}/without/{shard}", subset, settings)
    server.forget()
    assert findings(f"{server.url}/with/{shard}", subset, settings) == expected
    # Before a refusal, a request for one byte tells the shard's size.
    requests = sum(request.path.endswith(shard) for request in server.requests)
    assert requests == server.bytes_sent(shard) == bool(refusal)
    assert refusal in expected if refusal else not isinstance(expected, str)


@pytest.mark.parametrize(
    ("shard", "subset", "settings"),
    [
        (TAR, {"where": {"json.n": {"min": 75}}}, picking("jpg", "depth.png")),
        (TAR, {}, picking("jpg", "wide.png", decode={"wide.png": "video"})),
        (TAR, {}, picking("jpg", "depth.png", limits={"image_pixels": 100})),
        ("parquet-000.parquet", {}, picking("image", "body", decode={"body": "rgb"})),
    ],
    ids=["selected samples further on", "a kind without facts", "other limits", "a column without facts"],
)
def test_the_shard_is_read_where_its_outline_cannot_answer(server, shard, subset, settings):
    expected = findings(f"{server.url}/without/{shard}", subset, settings)
    server.forget()
    assert findings(f"{server.url}/with/{shard}", subset, settings) == expected
    assert [request.path for request in server.requests if request.path.endswith(shard)]


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_aspect_buckets_go_by_the_first_decoded_picture_without_reading_it(tmp_path, kind):
    def two_pictures(key, number):
        return {"a.png": saved(NOISE[:, :8]), "b.png": saved(NOISE[:8])}

    if kind == "tar":
        write_subset(tmp_path, "a", [8], two_pictures)
    else:
        write_rows(tmp_path, "a", [8], kind, two_pictures)
    settings = {"batch_size": 4, "batching": "per_subset", "resize": 64, "fields": ["b.png", "a.png"]}
    settings["decode"] = {"a.png": {"rgb": {"stretched": True}}, "b.png": "rgb"}
    index(
        write_config(
            tmp_path / "mix.json", subsets={"a": {"shards": f"a-000.{kind}", "split_by": "aspect"}}, **settings
        )
    )
    with Server(tmp_path).running() as server:
        mix = shardmix.Mixer({"a": {"shards": f"{server.url}/a-000.{kind}", "split_by": "aspect"}}, **settings)
        assert all("/_shardmix/" in path for path, *_ in server.log)
        height, width = next(iter(mix))["b.png"].shape[-2:]
    assert width > height


def test_a_costly_start_is_outlined_only_once_its_shard_leads_a_subset(tmp_path, monkeypatch):
    monkeypatch.setattr(outlining, "_MOST_COST", 1000)
    index(write_rows(tmp_path, "a", [20, 20], "parquet", picture_row))

    def reads_the_second_shard():
        with Server(tmp_path).running() as server:
            shardmix.Mixer({"a": f"{server.url}/a-001.parquet"}, 4, **picking("image"))
        return any(path.endswith(".parquet") for path, *_ in server.log)

    assert reads_the_second_shard()
    index(tmp_path / "a-001.parquet")
    assert not reads_the_second_shard()


def test_a_key_column_counts_among_the_first_values_as_it_does_in_reading(tmp_path):
    """Four samples with only a JPEG would end the look, before the depth maps that follow."""
    write_rows(tmp_path / "with", "a", [20], "parquet", lambda key, n: {"id": key, "image": DEPTH if n > 3 else PHOTO})
    subsets = {"s": {"shards": "a-000.parquet", "key": "id"}}
    index(write_config(tmp_path / "with/mix.json", batch_size=4, subsets=subsets))
    shutil.copytree(tmp_path / "with", tmp_path / "without", ignore=shutil.ignore_patterns("*.outline"))
    with Server(tmp_path).running() as server:
        expected = findings(f"{server.url}/without/a-000.parquet", {"key": "id"}, {"resize": 16})
        server.forget()
        assert findings(f"{server.url}/with/a-000.parquet", {"key": "id"}, {"resize": 16}) == expected
        assert "more than 8 bits" in expected and server.bytes_sent(".parquet") == 1


@pytest.mark.parametrize("settings", [{"fields": ["new"]}, {"decode": {"new": "bytes"}}, {}], ids=str)
def test_a_shard_that_has_changed_behind_its_outline_is_reported_as_that(tmp_path, settings):
    index(write_rows(tmp_path, "a", [20], "parquet"))
    write_rows(tmp_path, "a", [20], "parquet", lambda key, number: usual_row(key, number) | {"new": number})
    with Server(tmp_path).running() as server, pytest.raises(shardmix.DataError, match="changed since it was indexed"):
        next(iter(shardmix.Mixer({"a": f"{server.url}/a-000.parquet"}, 4, **settings)))


def test_an_outline_with_too_many_groups_is_passed_over():
    def decoded(groups):
        outline = outlines.Outline([], True, None, False, None, ColumnSizes([[1, groups]], 1, 0, {}))
        return outlines.decode(outlines.encode(outline, 1, Limits()), 1, Limits())

    assert len(decoded(1000).sizes.entry_points) == 1001
    assert decoded(2**40) is None


def test_each_subset_costs_one_small_request(tmp_path):
    write_rows(tmp_path, "a", [300] * 12, "parquet")
    index(tmp_path)
    with Server(tmp_path).running() as server:
        shardmix.Mixer({f"s{n}": f"{server.url}/a-{n:03}.parquet" for n in range(12)}, 12, fields=["body"])
    assert sorted(path.rpartition(".")[2] for path, *_ in server.log) == ["json"] + ["outline"] * 12
    assert server.bytes_sent(".outline") < 12 * 500


def test_a_corrupt_outline_is_passed_over_and_written_again(folder, tmp_path):
    shutil.copytree(folder / "with", tmp_path, dirs_exist_ok=True)
    settings = picking("jpg", "depth.png")
    expected = findings(f"{tmp_path}/{TAR}", {}, settings)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.outline")}
    for path, data in files.items():
        path.write_bytes(data[:-20] + bytes(20))
    assert findings(f"{tmp_path}/{TAR}", {}, settings) == expected
    index(tmp_path / TAR)
    assert sum(path.read_bytes() == data for path, data in files.items()) == 1


def with_entry(document, path, entry):
    if not path:
        return entry
    changed = document.copy()
    changed[path[0]] = with_entry(document[path[0]], path[1:], entry)
    return changed


GRID = ("samples", 0, 2, "grid", 3, "auto")
IMAGE = ("samples", 0, 2, "image", 3, "auto", "image")
ARRAY = ("samples", 0, 2, "map.npy", 3, "auto", "array")
MALFORMED = {
    "parquet-000.parquet": [
        (("glances",), 1),
        (("glances", 0, 0), ["image"]),
        (("glances", 0, 1), 2**70),
        (("samples", 0, 0), "first"),
        (("samples", 0, 2, "image", 0), None),
        (("samples", 0, 2, "image", 3), None),
        (("sizes", 0, 0), [30, -1]),
        (("sizes", 0, 0), [2**70, 1]),
        (("sizes", 1), 0),
        (("sizes", 3, "image"), [1]),
        (("sizes", 3, "image", 1), 10**400),
        (GRID, {"dict": 1}),
        (GRID, json.loads("[" * 400 + "]" * 400)),
        (IMAGE, None),
        ((*IMAGE, "header", 0), [0, 0]),
        ((*IMAGE, "header", 1), 9),
        ((*IMAGE, "traits"), {"format": "PNG"}),
    ],
    TAR: [
        ((*ARRAY, 0), "O"),
        ((*ARRAY, 1), [-1, 2**70]),
        (("samples", 0, 2, "wav", 3, "rates"), {"rate": 1}),
    ],
}


@pytest.mark.parametrize("shard", MALFORMED)
def test_the_shard_is_read_where_its_outline_is_malformed(folder, tmp_path, shard):
    shutil.copy(folder / "with" / shard, tmp_path)
    index(tmp_path / shard)
    [file] = tmp_path.rglob("*.outline")
    document = json.loads(zlib.decompress(file.read_bytes()))
    settings = picking("image", "grid")
    if shard == TAR:
        settings = picking("jpg", "map.npy", "wav", decode={"map.npy": "depth", "wav": "audio"})
    expected = findings(f"{tmp_path}/{shard}", {}, settings)
    for path, entry in MALFORMED[shard]:
        file.write_bytes(zlib.compress(json.dumps(with_entry(document, path, entry)).encode()))
        assert findings(f"{tmp_path}/{shard}", {}, settings) == expected, path


def test_names_that_are_not_utf_8_are_kept():
    sample = outlines.SampleOutline(0, "\udcff", {"\udcfe": None})
    outline = outlines.Outline([({"\udcfe": "bytes"}, 1)], True, [sample], True, None, None)
    assert outlines.decode(outlines.encode(outline, 1, Limits()), 1, Limits()) == outline


def test_an_outline_holds_no_content(folder):
    for path in folder.rglob(f"*.{outlines.SUFFIX}"):
        text = zlib.decompress(path.read_bytes())
        assert b"secret" not in text and b"body of" not in text and b"%d" % (2**63 + 4321) not in text


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_indexing_loads_no_pickle(tmp_path):
    data = pickle.dumps(Touch(tmp_path / "touched"))
    index(write_subset(tmp_path, "a", [2], lambda key, number: {"pkl": data, "pyd": data}))
    index(write_rows(tmp_path, "b", [2], "parquet", lambda key, number: {"pkl": data, "more.pickle": [data]}))
    assert len(list(tmp_path.rglob("*.outline"))) == 2
    assert not (tmp_path / "touched").exists()
