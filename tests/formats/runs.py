"""The runs over thousands of real shards and lanes that are recorded through the public API alone.

They cover Parquet, packing, buckets, shared reads, joins and changes of a running mix. The shards are hard links to a
few small files. Those of Parquet are kept in runs-v2/, because a state knows a file by its footer, which names the
release of pyarrow that wrote it.

A recorded case never changes, nor does its data or the way it is looked at. Add a new case instead.
"""

import gzip
import itertools
import json
import os
from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

import shardmix
from tests.formats.records import HERE, digest
from tests.support.data import tar_bytes
from tests.support.token_files import megatron_index

COUNTS = (96, 130, 71)  # of the files that the shards link to, in turn
SHARDS = {"parquet": 2000, "meta.parquet": 1000, "tar": 1000, "jsonl": 400, "jsonl.gz": 1000, "wide.parquet": 300}
WORDS = 50
LOOKED_AT = 9  # batches in a row, which is more than a rank has lanes
COLUMNS = ("__key__", "__subset__", "__pad__", "input_ids", "position_ids", "sequence_ids", "labels", "meta.n")


def rows_of(template):
    rows = []
    for row in range(COUNTS[template]):
        length = 1 + (row * row * 7 + template * 5) % 23 + 70 * (row % 61 == 60)
        ids = [1 + (row + place * place) % (WORDS - 1) for place in range(length)]
        text = " ".join(f"w{word}" for word in ids)
        rows.append({"id": f"{template}_{row:03}", "n": length, "group": row * row % 5, "input_ids": ids, "text": text})
    return rows


def file_of(ending, template):
    rows = rows_of(template)
    if ending == "wide.parquet":
        return (HERE / "runs-v3/wide.parquet").read_bytes()  # 1,050 rows of 3 KB, in row groups of 100
    if ending.endswith("parquet"):
        return (HERE / f"runs-v2/{template}.parquet").read_bytes()  # these rows, in row groups of 8
    if ending == "tar":
        return tar_bytes((f"{row['id']}.cls", str(row["group"]).encode()) for row in rows)
    lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    return gzip.compress(lines, mtime=0) if ending.endswith(".gz") else lines


def write_shards(folder):
    for ending, count in SHARDS.items():
        paths = [
            folder / ending / f"{shard:04}.{ending.removeprefix('meta.').removeprefix('wide.')}"
            for shard in range(count)
        ]
        paths[0].parent.mkdir(parents=True)
        for shard, path in enumerate(paths):
            if shard < len(COUNTS):
                path.write_bytes(file_of(ending, shard))
            else:
                os.link(paths[shard % len(COUNTS)], path)
    write_sparse_megatron(folder / "sparse.idx")
    write_sparse_megatron(folder / "long.idx", files=1, documents=300_000)
    return folder


def write_sparse_megatron(folder, files=3, documents=40_000):
    """Files whose documents have 400 tokens on average, which are all 0."""
    folder.mkdir()
    for shard in range(files):
        lengths = 1 + (np.arange(documents) ** 2 + shard) % 811
        (folder / f"{shard:04}.sparse.idx").write_bytes(megatron_index(lengths))
        with open(folder / f"{shard:04}.sparse.bin", "wb") as data:
            data.truncate(2 * lengths.sum())


def by_function(text):
    return [int(word[1:]) for word in text.split()]


def by_library():
    tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def shards(ending, weight=None, count=None, **settings):
    last = (count or SHARDS[ending]) - 1
    return {
        "shards": f"{ending}/{{0000..{last:04}}}.{ending.removeprefix('meta.').removeprefix('wide.')}",
        "weight": weight,
        **settings,
    }


def placed(source, folder):
    joins = {name: placed(join, folder) for name, join in source.get("join", {}).items()}
    source = {key: value for key, value in source.items() if value is not None}
    return source | {"shards": f"{folder}/{source['shards']}"} | ({"join": joins} if joins else {})


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    return value if value is None or isinstance(value, str) else np.asarray(value).tolist()


def shard_names(addresses):
    return list(map(shard_names, addresses)) if isinstance(addresses, list) else os.path.basename(addresses)


def next_batches(loader):
    """Describe the loader's next batches by reading them."""
    epoch, steps, batches = loader.epoch, len(loader), []
    for batch in itertools.islice(loader, LOOKED_AT):
        columns = {name: plain(batch[name]) for name in COLUMNS if name in batch}
        batches.append(columns | {"shards": shard_names(batch["__url__"])})
    return {"epoch": epoch, "steps": steps, "first": batches[0]["__key__"][:2], "hash": digest(batches)}


@dataclass(frozen=True)
class Run:
    """A job of 256 ranks and 2,048 lanes that goes through some `changes`, and is then resumed on other machines.

    A change is a number of steps to skip, or the weights to pass to `reweight`. `resumed` has the keywords of the mix
    that differ in the resume, and `subsets` may be one of them.
    """

    subsets: dict
    settings: dict
    changes: tuple = (5,)
    resumed: dict = field(default_factory=lambda: {"world_size": 128})
    adapt: bool = False

    def mixer(self, folder, **replaced):
        settings = {"subsets": self.subsets, "rank": 37, "world_size": 256, "lanes": 2048, **self.settings, **replaced}
        subsets = {name: placed(subset, folder) for name, subset in settings.pop("subsets").items()}
        return shardmix.Mixer(subsets, **settings)

    def change(self, loader):
        for change in self.changes:
            if isinstance(change, int):
                loader.skip(change)
            else:
                loader.reweight(change)

    def save(self, folder):
        """The states at the start, and after the changes."""
        loader = shardmix.Loader(self.mixer(folder))
        start = loader.state_dict()
        self.change(loader)
        return {"start": start, "changed": loader.state_dict()}

    def outcome(self, folder, states):
        mixer = self.mixer(folder)
        found = {"new run": next_batches(shardmix.Loader(mixer))}

        loader = shardmix.Loader(mixer)
        loader.load_state_dict(states["start"])
        self.change(loader)
        found["changed"] = next_batches(loader)

        loader = shardmix.Loader(self.mixer(folder, **self.resumed))
        loader.load_state_dict(states["changed"], adapt=self.adapt)
        found["resumed"] = next_batches(loader)
        loader.set_epoch(loader.epoch + 2)
        found["two epochs later"] = next_batches(loader)
        return found


@dataclass(frozen=True)
class AdaptedRun(Run):
    """A run that the release has adapted already. Only the state that it saved then is gone on with."""

    def save(self, folder):
        loader = shardmix.Loader(self.mixer(folder, **self.resumed))
        loader.load_state_dict(super().save(folder)["changed"], adapt=True)
        loader.skip(2)
        return {"adapted": loader.state_dict()}

    def outcome(self, folder, states):
        loader = shardmix.Loader(self.mixer(folder, **self.resumed))
        loader.load_state_dict(states["adapted"])
        return {"resumed": next_batches(loader)}


SMALL_WINDOWS = {"shuffle_window": 64, "stop": "total"}
BY_LENGTH = {"batching": "by_length", "length": "n", "batch_budget": 96, "buckets": 6, "fields": ["n"]}
PER_SUBSET = {"batching": "per_subset", "batch_size": 4}
ROWS = {"a": shards("parquet", 3), "b": shards("jsonl", 1)}
FEWER_LANES = {"world_size": 96, "lanes": 1056}
META = shards("meta.parquet", key="id")

RUNS = {
    "Parquet beside tars": Run({"a": shards("parquet", 2), "b": shards("tar", 1)}, {"batch_size": 8}),
    "Parquet, selected, each once": Run(
        {"a": shards("parquet", where={"n": {"min": 5}})}, {"batch_size": 8, "stop": "once", "shuffle_window": 64}
    ),
    "packed ids, reweighted": Run(ROWS, {"pack": 64, "batch_size": 2, **SMALL_WINDOWS}, (3, {"b": 5}, 4)),
    "packed text by a function, adapted": Run(
        {"b": shards("jsonl")},
        {"pack": {"length": 48, "tokenizer": by_function, "end_token": 0, "too_long": "truncate"}},
        resumed=FEWER_LANES | {"batch_size": 2},
        adapt=True,
    ),
    "packed text by a tokenizer": Run(
        {"b": shards("jsonl")}, {"pack": {"length": 32, "tokenizer": by_library()}, **SMALL_WINDOWS}
    ),
    "packed samples": Run({"a": shards("parquet", fields=["n"])}, {"pack": {"length": 96, "by": "n"}, **SMALL_WINDOWS}),
    "buckets, reweighted and adapted": Run(
        ROWS, BY_LENGTH | SMALL_WINDOWS, (9, {"b": 4}, 6), {"world_size": 64, "lanes": 1024}, adapt=True
    ),
    "buckets, sequential, ranks apart": Run(
        {"c": shards("jsonl.gz")}, BY_LENGTH | {"sync_ranks": False, "drop_last": True}, resumed={"world_size": 100}
    ),
    "shared reads of Parquet": Run({"a": shards("parquet", split_by="group")}, PER_SUBSET | SMALL_WINDOWS),
    "shared reads of sequential tars": Run(
        {"t": shards("tar", split_by="cls", access="sequential")}, PER_SUBSET | {"shuffle_window": 64}
    ),
    "a join": Run({"t": shards("tar", join={"meta": META})}, {"batch_size": 4}),
    "a join that selects": Run(
        {"t": shards("tar", join={"meta": META}, where={"meta.n": {"below": 20}})}, {"batch_size": 4, **SMALL_WINDOWS}
    ),
    "paused, and adapted to more shards": Run(
        {"t": shards("tar", 3, count=900), "b": shards("jsonl", 1)},
        {"batch_size": 8, "stop": {"steps": 40}},
        (4, {"b": 0}, 3, {"b": 2}, 2),
        FEWER_LANES | {"subsets": {"t": shards("tar", 3), "b": shards("jsonl", 1)}, "batch_size": 12},
        adapt=True,
    ),
    "a schedule that was adapted": AdaptedRun(
        {"t": shards("tar", 3), "b": shards("jsonl", 1)},
        {"batch_size": 4, "stop": {"steps": 40}, "schedule": [{"step": 9, "ramp": 4, "weights": {"b": 9}}]},
        resumed=FEWER_LANES,
    ),
}

WIDE = {"batch_size": 8, "fields": ["n", "text"], "stop": "total", "lanes": 256}
RUNS_OF_ORDER_3 = {
    name: RUNS[name]
    for name in (
        "packed ids, reweighted",
        "packed samples",
        "buckets, reweighted and adapted",
        "paused, and adapted to more shards",
    )
} | {
    "blocks of row groups": Run(
        {"w": shards("wide.parquet", 3), "s": shards("wide.parquet", 1, where={"n": {"min": 5}})},
        WIDE | {"shuffle_window": 800},
        (4, {"s": 2}, 3),
    ),
    "documents of token files": Run(
        {"m": shards("sparse.idx", count=3)}, {"pack": 512, "batch_size": 2, "lanes": 256, "shuffle_window": 256}
    ),
    "multiples, in a token file of two parts": Run(
        {"m": {"shards": "long.idx/0000.sparse.idx", "weight": 1}},
        {"pack": {"length": 512, "multiple": 16}, "batch_size": 2, "lanes": 256, "shuffle_window": 256},
    ),
    "rows cut by lengths, reweighted": Run(
        {"a": shards("parquet", 3, count=200), "b": shards("jsonl", 1, count=20)},
        {"pack": {"length": 32, "fit": "cut"}, "batch_size": 2, "lanes": 256, **SMALL_WINDOWS},
        (3, {"b": 5}, 4),
    ),
    "rows cut by size": Run(
        {
            "m": shards("sparse.idx", 3, count=1),
            "h": {"shards": "sparse.idx/{0001..0002}.sparse.idx", "weight": 1, "holdout": 0.01},
        },
        {"pack": {"length": 512, "fit": "cut"}, "batch_size": 2, "lanes": 256},
        (3, {"h": 5}, 4),
    ),
    "shared reads of scattered tars": Run(
        {"t": shards("tar", split_by="cls")}, PER_SUBSET | {"shuffle_window": 200, "lanes": 256}
    ),
}
