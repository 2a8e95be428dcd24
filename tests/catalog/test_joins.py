import random

import pytest

import shardmix
from shardmix.catalog.selecting import prepared, selection
from shardmix.catalog.selecting.joins import matching, resolving
from tests.support.data import (
    all_keys,
    everything,
    flat,
    image_bytes,
    index,
    members_of,
    shardmix_cli,
    tar_bytes,
    text_of,
    write_config,
    write_counts,
    write_subset,
)
from tests.support.resume import check_resume
from tests.support.rows import KINDS, rows_in, samples_of, write_file, write_rows


def meta(key, number):
    return {"key": key, "caption": f"caption of {key}", "score": number / 100}


def write_scattered(folder, numbers, kind):
    """The same rows in another order, and in three files."""
    numbers = random.Random(0).sample(numbers, len(numbers))
    for part in range(3):
        path = folder / f"part-{part}.{kind}"
        if kind == "tar":
            folder.mkdir(exist_ok=True)
            members = members_of("a", numbers[part::3], lambda key, _: {"caption": f"caption of {key}".encode()})
            path.write_bytes(tar_bytes(members))
        else:
            write_file(path, [meta(f"a_{number:05}", number) for number in numbers[part::3]])
    return {"shards": str(folder), "key": None if kind == "tar" else "key"}


def write_img2dataset(folder, shards=12, count=20):
    """Each Parquet file also has rows for failed downloads."""
    write_subset(folder, "a", [count] * shards)
    write_counts(folder, count)
    for shard in range(shards):
        rows = [meta(f"a_{n:05}", n) | {"status": "success"} for n in range(shard * count, (shard + 1) * count)]
        rows.insert(3, meta(f"lost_{shard}", 999) | {"status": "failed_to_download"})
        write_file(folder / f"a-{shard:03}.parquet", rows)


@pytest.mark.parametrize("kind", [*KINDS, "tar"])
def test_the_sides_may_differ_in_format_order_and_sharding(kind, tmp_path):
    join = {"m": write_scattered(tmp_path / "m", list(range(130)), kind)}
    own = {"shards": write_subset(tmp_path, "a", [70, 0, 50]), "join": join, "fields": {"txt": "txt", "c": "m.caption"}}
    batches = list(shardmix.Mixer({"a": own}, 16, stop="once"))
    assert sorted(flat(batches)) == all_keys("a", 120)
    for batch in batches:
        captions = [f"caption of {key}" for key in batch["__key__"]]
        assert batch["c"] == (list(map(str.encode, captions)) if kind == "tar" else captions)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "HTTP with faults"])
def test_joins_resume(remote, server, tmp_path):
    write_subset(tmp_path, "a", [170, 130])
    write_rows(tmp_path, "a", [170, 130], "parquet", meta)
    write_scattered(tmp_path / "more", list(range(0, 300, 2)), "jsonl")
    root = server.url if remote else tmp_path
    more = {"shards": f"{root}/more/part-{{0..2}}.jsonl", "key": "key", "missing": "keep"}
    join = {"meta": {"shards": f"{root}/a-{{000..001}}.parquet", "key": "key"}, "more": more}
    subsets = {
        "a": {"shards": f"{root}/a-{{000..001}}.tar", "join": join, "where": {"meta.score": {"min": 0.2}}},
        "b": write_subset(tmp_path, "b", [40]),
    }
    server.fault_rate, server.faults = 0.03, ("reset", "503", "cut")
    first, _ = check_resume(subsets, batch_size=32, stop="total", network={"backoff": 0.001})
    for batch in first:
        for key, paired, other in zip(batch["__key__"], batch["meta.key"], batch["more.key"]):
            assert paired == (key if key[0] == "a" else None)
            assert other == (key if key[0] == "a" and int(key[2:]) % 2 == 0 else None)


@pytest.mark.quick
def test_joined_fields_serve_decode_and_split_by(tmp_path):
    write_subset(
        tmp_path / "pictures", "a", [6], lambda key, number: {"png": image_bytes(8, 8), "cls": b"%d" % (number % 2)}
    )
    own = {"shards": write_rows(tmp_path, "a", [6], "jsonl"), "key": "id", "join": {"P": tmp_path / "pictures"}}
    mix = shardmix.Mixer({"a": own | {"split_by": "P.cls"}}, 3, batching="per_subset", stop="once", decode=["P.PNG"])
    batches = {batch["__subset__"][0]: batch for batch in mix}
    assert sorted(batches["a/1"]["__key__"]) == all_keys("a", 6)[1::2]
    assert (batches["a/0"]["P.png"].shape, batches["a/0"]["P.cls"]) == ((3, 3, 8, 8), [b"0"] * 3)


@pytest.mark.quick
def test_the_first_choice_that_a_sample_has_wins(tmp_path):
    shards = write_subset(tmp_path, "a", [3])
    rows = [{"key": "a_00000", "caption": "new"}, {"key": "a_00001", "caption": None}]
    join = {"m": {"shards": write_file(tmp_path / "m.jsonl", rows), "key": "key", "missing": "keep"}}
    old = list(map(text_of, all_keys("a", 3)))
    assert [row["c"] for row in rows_in(shards, join=join, fields={"c": "m.caption;txt"})] == ["new", *old[1:]]
    assert [row["c"] for row in rows_in(shards, join=join, fields={"c": "txt;m.caption"})] == old
    with pytest.raises(shardmix.ConfigError, match=r"asks for 'm.text', but the samples have .*m\.caption"):
        rows_in(shards, join=join, fields={"c": "m.text"})


@pytest.mark.quick
def test_missing(tmp_path):
    shards = write_subset(tmp_path, "a", [6, 6])
    side = write_scattered(tmp_path / "m", list(range(0, 12, 3)), "parquet")
    with pytest.raises(shardmix.DataError, match="sample 'a_00001' and 3 more there: no such key is in the join 'm'"):
        everything(shards, join={"m": side})
    assert everything(shards, join={"m": side}, where={"cls": 0}) == all_keys("a", 12)[::3]
    with pytest.warns(shardmix.ShardmixWarning, match="8 of 12 samples have no usable value for the join m"):
        assert everything(shards, join={"m": side | {"missing": "drop"}}) == all_keys("a", 12)[::3]
    kept = rows_in(shards, join={"m": side | {"missing": "keep"}}, fields="m.score?")
    assert [row["m.score"] for row in kept[:4]] == [0, None, None, 0.03]
    with pytest.raises(shardmix.DataError, match=r"whose first key is 'part-0\.parquet:0'\. Set its key"):
        everything(shards, join={"m": side["shards"]})


@pytest.mark.parametrize("is_large", [False, True])
def test_a_missing_key_is_named_or_substituted(is_large, tmp_path, monkeypatch):
    if is_large:  # then only reading finds it
        monkeypatch.setattr(resolving, "_QUICK_BYTES", 0)

    def row(key, number):
        return meta("other" if number == 47 else key, number)

    own = {"shards": write_subset(tmp_path, "a", [2] * 40)}
    own["join"] = {"m": {"shards": write_rows(tmp_path, "a", [2] * 40, "jsonl", row), "key": "key"}}
    with pytest.raises(shardmix.DataError, match="sample 'a_00047': no such key"):
        mix = shardmix.Mixer({"a": own}, 80, stop="once")
        if is_large:
            list(mix)
    with pytest.warns(shardmix.ShardmixWarning, match="a_00047"):
        [batch] = shardmix.Mixer({"a": own}, 80, stop="once", on_error="substitute")
    assert int(batch["__pad__"].sum()) == 1


def test_repeated_keys(tmp_path):
    for shard in range(2):  # each shard numbers its samples from 0
        (tmp_path / f"img-{shard}.tar").write_bytes(tar_bytes(members_of("a", range(3))))
        write_file(tmp_path / f"meta-{shard}.jsonl", [meta(key, shard) for key in all_keys("a", 3)][::-1][: 3 - shard])
    join = {"shards": tmp_path / "meta-*.jsonl", "key": "key", "missing": "keep"}
    found = rows_in(tmp_path / "*.tar", join={"m": join}, fields="m.score?")
    assert [row["m.score"] for row in found] == [0, 0, 0, None, 0.01, 0.01]
    (tmp_path / "meta-1.jsonl").rename(tmp_path / "meta-7.jsonl")
    with pytest.raises(shardmix.DataError, match=r"duplicate key .* in .*meta-0\.jsonl and .*meta-7\.jsonl"):
        everything(tmp_path / "*.tar", join={"m": join})
    twice = write_file(tmp_path / "img-0.jsonl", [meta("a_00001", 1)] * 2)
    with pytest.raises(shardmix.DataError, match="duplicate key 'a_00001'"):
        everything(tmp_path / "img-0.tar", join={"m": join | {"shards": twice}})
    once = write_file(tmp_path / "once.jsonl", [meta(key, 5) for key in all_keys("a", 3)])
    assert [row["m.key"] for row in rows_in(tmp_path / "*.tar", join={"m": join | {"shards": once}})] == all_keys(
        "a", 3
    ) * 2


@pytest.mark.filterwarnings("ignore:The shards of")
@pytest.mark.parametrize("indexed", [False, True])
def test_shards_that_correspond_need_no_preparation_and_a_where_reads_no_tar(indexed, server, tmp_path):
    write_img2dataset(tmp_path, 40)
    if indexed:
        own = {"shards": "*.tar", "join": {"meta": {"shards": "*.parquet", "key": "key"}}}
        index(write_config(tmp_path / "mix.json", subsets={"a": own}))
    join = {"meta": {"shards": f"{server.url}/a-{{000..039}}.parquet", "key": "key"}}
    own = {"shards": f"{server.url}/a-{{000..039}}.tar", "join": join}
    shardmix.Mixer({"a": own}, 8)
    assert len({request.path for request in server.requests if request.path.endswith(".parquet")}) == (
        0 if indexed else 40
    )
    server.forget()
    mix = shardmix.Mixer({"a": own | {"where": {"meta.score": {"min": 7}}}}, 8, stop="once")
    assert {request.path for request in server.requests if request.path.endswith(".tar")} <= {"/a-000.tar"}
    assert len([path for path, *_ in server.log if path.endswith(".offsets")]) < 20  # the index has the partners
    batches = list(mix)
    assert sorted(flat(batches)) == all_keys("a", 800)[700:]
    assert all(batch["meta.key"] == batch["__key__"] for batch in batches)


def test_rows_that_are_not_in_the_order_of_an_unindexed_tar_are_noticed(tmp_path):
    write_subset(tmp_path, "a", [4])
    write_counts(tmp_path, 4)
    write_file(tmp_path / "a-000.parquet", [meta(key, 0) | {"status": "success"} for key in all_keys("a", 4)[::-1]])
    join = {"meta": {"shards": tmp_path / "*.parquet", "key": "key"}}
    with pytest.raises(shardmix.ConfigError, match=r"its partner has the key 'a_00003'\. Run `shardmix index`"):
        shardmix.Mixer({"a": {"shards": tmp_path / "*.tar", "join": join}}, 4)
    rows = [meta(f"a_{number:05}", 0) | {"status": "success"} for number in (0, 1, 3, 2)]
    write_file(tmp_path / "a-000.parquet", rows)
    with pytest.raises(shardmix.ConfigError, match="sample 'a_00002': its partner has the key 'a_00003'"):
        everything(tmp_path / "*.tar", {"on_error": "substitute"}, join=join, fields="txt")
    index(tmp_path)
    assert all(own["__key__"] == own["meta.key"] for own in samples_of(tmp_path, join=join))


def test_index_and_check_cover_the_joined_shards(server, tmp_path):
    write_subset(tmp_path, "a", [9])
    write_scattered(tmp_path / "m", list(range(9)), "jsonl.zst")
    own = {"shards": "a-000.tar", "join": {"m": {"shards": "m", "key": "key"}}, "where": {"m.score": {"max": 0.02}}}
    index(config := write_config(tmp_path / "mix.json", subsets={"a": own}))
    own |= {"shards": server.url, "join": {"m": {"shards": f"{server.url}/m", "key": "key"}}, "fields": "txt"}
    assert everything(**own) == all_keys("a", 3)
    assert server.bytes_sent(".zst") < 1000 and server.bytes_sent("part-1.jsonl.zst") == 0
    (tmp_path / "m/part-1.jsonl.zst").write_bytes((tmp_path / "m/part-1.jsonl.zst").read_bytes()[:-5])
    assert "part-1.jsonl.zst: its zstd data is cut off" in shardmix_cli("check", config, status=1).stdout


def test_a_large_join_and_selection_are_worked_out_once(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "LARGE", 10)
    join = {"m": write_scattered(tmp_path / "m", list(range(30)), "parquet")}
    own = {"shards": write_subset(tmp_path, "a", [30]), "join": join, "where": {"m.score": {"min": 0.25}}}
    assert everything(**own) == all_keys("a", 30)[25:]
    with monkeypatch.context() as patch:
        patch.setattr(matching, "match_all", None)
        patch.setattr(selection, "Selector", None)
        assert everything(**own) == all_keys("a", 30)[25:]
    assert everything(**own | {"where": {"m.score": {"min": 0.28}}}) == all_keys("a", 30)[28:]
    for part in range(3):
        write_file(tmp_path / f"m/part-{part}.parquet", [meta(f"a_{n:05}", 29 - n) for n in range(part, 30, 3)])
    assert everything(**own) == all_keys("a", 5)


def test_a_key_of_another_shard_is_not_taken_where_each_shard_has_the_same_keys(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes(members_of("a", range(4))))
    for shard in range(2):
        write_file(tmp_path / f"{shard}.jsonl", [meta(key, shard) for key in all_keys("a", 3 + shard)])
    join = {"m": {"shards": tmp_path / "*.jsonl", "key": "key", "missing": "keep"}}
    assert [row["m.score"] for row in rows_in(tmp_path / "0.tar", join=join, fields="m.score?")] == [0, 0, 0, None]
    with pytest.raises(shardmix.ConfigError, match=r"no sample has a partner.*Set its key"):
        everything(tmp_path / "0.tar", join={"m": join["m"] | {"key": None}})
    own = {"shards": "0.tar", "join": {"m": {"shards": "0.jsonl", "key": "key"}}}
    config = write_config(tmp_path / "mix.json", subsets={"a": own})
    assert "sample 'a_00003': no such key" in shardmix_cli("check", config, status=1).stdout


def test_indexing_again_follows_rows_that_were_reordered(tmp_path):
    join = {"m": {"shards": tmp_path / "a-000.parquet", "key": "key"}}
    own = {"shards": write_subset(tmp_path, "a", [6]), "join": join, "where": {"m.score": {"min": 0.04}}}
    config = write_config(
        tmp_path / "mix.json", subsets={"a": own | {"join": {"m": {"shards": "*.parquet", "key": "key"}}}}
    )
    for step in (1, -1):
        rows = [meta(key, number) for number, key in enumerate(all_keys("a", 6))]
        write_file(tmp_path / "a-000.parquet", rows[::step], compression="none")
        index(config)
        assert everything(**own, fields="txt") == all_keys("a", 6)[4:]


def test_damage_among_the_joined_keys_costs_one_row_group_and_is_named(tmp_path):
    path = tmp_path / "a-000.parquet"
    write_rows(tmp_path, "a", [30], "parquet", meta, group=10, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"a_00015", b"x_00015", 1))
    join = {"m": {"shards": path, "key": "key", "missing": "drop"}}
    with pytest.warns(shardmix.ShardmixWarning, match=r"a-000\.parquet: row group 1 is corrupt"):
        keys = everything(write_subset(tmp_path, "a", [30]), {"on_error": "substitute"}, join=join, fields="txt")
    assert keys == all_keys("a", 10) + all_keys("a", 30)[20:]


def test_a_local_file_whose_rows_were_reordered_needs_no_new_index(tmp_path):
    rows = [meta(key, number) for number, key in enumerate(all_keys("a", 6))]
    write_file(tmp_path / "a-000.parquet", rows, compression="none")
    subset = {"shards": write_subset(tmp_path, "a", [6]), "where": {"m.score": {"min": 0.04}}, "fields": "txt"}
    subset["join"] = {"m": {"shards": str(tmp_path / "a-000.parquet"), "key": "key"}}
    index(write_config(tmp_path / "mix.json", subsets={"a": subset}))
    write_file(tmp_path / "a-000.parquet", rows[::-1], compression="none")
    assert everything(**subset) == all_keys("a", 6)[4:]


def test_keep_finds_a_partner_that_lies_in_another_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(resolving, "_QUICK_BYTES", 0)
    swapped = {2: "a_00004", 4: "a_00002"}  # in shards that are not probed
    side = write_rows(tmp_path, "a", [2] * 40, "jsonl", lambda key, number: meta(swapped.get(number, key), number))
    join = {"m": {"shards": side, "key": "key", "missing": "keep"}}
    assert [row["m.key"] for row in rows_in(write_subset(tmp_path, "a", [2] * 40), join=join)] == all_keys("a", 80)


def test_many_samples_find_one_partner_in_any_shard_though_the_names_correspond(tmp_path):
    for shard, picture in enumerate(("cat", "dog")):
        write_file(tmp_path / f"questions/{shard}.jsonl", [{"of": "cat"}, {"of": "dog"}])
        write_file(tmp_path / f"pictures/{shard}.jsonl", [{"id": picture}])
    join = {"p": {"shards": tmp_path / "pictures", "key": "id", "missing": "keep"}}
    assert [row["p.id"] for row in rows_in(tmp_path / "questions", key="of", join=join)] == ["cat", "dog"] * 2


def test_shards_that_count_their_keys_anew_never_get_the_partners_of_another(tmp_path):
    def write(folder, *names):
        return [write_file(tmp_path / folder / f"{name}.jsonl", [{"n": 0, "file": name}]) for name in names]

    def joined(ours, theirs):
        rows = rows_in(write("ours", *ours), key="n", join={"m": {"shards": write("theirs", *theirs), "key": "n"}})
        return [row["m.file"] for row in rows]

    assert joined(["x.en", "y.de"], ["x.de", "x.en", "y.de"]) == ["x.en", "y.de"]
    assert joined(["0", "1"], ["0.meta", "1.meta"]) == ["0.meta", "1.meta"]
    for ours, theirs in (
        (["train-0", "val-1"], ["train-1", "val-0"]),
        (["x.en", "y.de"], ["x.de", "y.en"]),
        (["2023/0", "2024/1"], ["2023/1", "2024/0"]),
    ):
        with pytest.raises(shardmix.DataError, match="duplicate key"):
            joined(ours, theirs)
    with pytest.raises(shardmix.ConfigError, match=r"1\.jsonl: the join 'm' has no file of its name"):
        joined(["0", "1"], ["0"])


def test_the_name_of_a_join_hides_nothing(tmp_path):
    join = {"meta": write_file(tmp_path / "more/a.jsonl", [{"lang": "en", "score": 1}])}
    with pytest.raises(shardmix.ConfigError, match=r"have 'meta\.lang', which the join 'meta' would hide"):
        everything(write_file(tmp_path / "flat/a.jsonl", [{"meta.lang": "de"}]), join=join)
    nested = write_file(tmp_path / "nested/a.parquet", [{"meta": {"lang": "de"}}])
    with pytest.raises(shardmix.ConfigError, match=r"have 'meta\.lang', which the join 'meta' would hide"):
        everything(nested, join=join, where={"meta.lang": "en"})
    assert everything(nested, join=join, where={"meta.score": 1}) == ["a.parquet:0"]
