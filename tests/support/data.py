"""Real tar files for tests, and helpers that read batches back."""

import io
import json
import os
import subprocess
import sys
import tarfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import shardmix
from shardmix.cli.index import command as index_command
from shardmix.storage.storage import digest

ROOT = Path(__file__).parents[2]


def tar_bytes(members, format=tarfile.PAX_FORMAT, encoding="utf-8"):
    """`members` are (name, bytes) pairs, or TarInfo objects for anything but a plain file."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, encoding=encoding) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size, info.mtime = len(member[1]), 1.5  # a fraction gets a PAX header, as webdataset's members do
            archive.addfile(info, io.BytesIO(member[1]))
    return file.getvalue()


def link(name, target, kind=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def text_of(key):
    return f"text of {key}".encode()


def usual_fields(key, number):
    return {"cls": str(number % 3).encode(), "txt": text_of(key)}


def members_of(name, numbers, fields=usual_fields):
    keys = {number: f"{name}_{number:05}" for number in numbers}
    return [(f"{key}.{field}", data) for number, key in keys.items() for field, data in fields(key, number).items()]


def write_subset(folder, name, counts, fields=usual_fields):
    """Writes name-000.tar and so on, with the keys name_00000 and so on. Returns a pattern for them."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, start in enumerate(np.cumsum([0, *counts[:-1]]).tolist()):
        members = members_of(name, range(start, start + counts[shard]), fields)
        (folder / f"{name}-{shard:03}.tar").write_bytes(tar_bytes(members))
    return str(folder / f"{name}-{{000..{len(counts) - 1:03}}}.tar")


def write_linked(folder, name, shards, count, fields=usual_fields, values=()):
    """Many indexed shards at the cost of one. They are hard links, and so all have the same keys."""
    first = folder / f"{name}-000.tar"
    index(write_subset(folder, name, [count], fields), value=list(values))
    parts = list((folder / "_shardmix/shards").glob(f"{digest(first.name)}.*"))
    for shard in range(1, shards):
        path = folder / f"{name}-{shard:03}.tar"
        os.link(first, path)
        for part in parts:
            os.link(part, part.with_name(part.name.replace(digest(first.name), digest(path.name))))
    index(folder / f"{name}-*.tar", value=list(values))  # finds each shard's files current, and lists them


def padded(size):
    """The usual fields, and one more of `size` bytes."""
    return lambda key, number: usual_fields(key, number) | {"bin": bytes(size)}


def write_counts(folder, count):
    """What img2dataset leaves beside each shard."""
    for path in folder.glob("*.tar"):
        path.with_name(f"{path.stem}_stats.json").write_text(json.dumps({"count": count + 2, "successes": count}))


def all_keys(name, count):
    return [f"{name}_{number:05}" for number in range(count)]


def keys_of(batches):
    """Each batch's keys. Also checks that each text arrived with its own key."""
    found = []
    for batch in batches:
        if "txt" in batch and isinstance(batch["txt"][0], bytes):
            assert batch["txt"] == [text_of(key) for key in batch["__key__"]]
        for key, body in zip(batch["__key__"], batch.get("body", ())):  # a row's text, or None for a tar's sample
            assert body is None or ":" in key or body == f"body of {key}"
        found.append(batch["__key__"])
    return found


def flat(batches):
    return [key for batch in keys_of(batches) for key in batch]


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if warning.category is shardmix.ShardmixWarning]


def image_bytes(height, width, kind="PNG", colour=(200, 30, 90), **options):
    file = io.BytesIO()
    Image.new("RGB", (width, height), colour).save(file, kind, **options)
    return file.getvalue()


def write_config(path, **config):
    path.write_text(json.dumps(config))
    return str(path)


def shardmix_cli(*args, status=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", "shardmix", *map(str, args)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def cli_json(*args, **options):
    return json.loads(shardmix_cli(*args, "--json", **options).stdout)


def index(*shards, out=None, options=None, **keywords):
    """`shardmix index`, in this process."""
    index_command(list(map(str, shards)), out, workers=1, storage_options=options and json.dumps(options), **keywords)


def everything(shards, mix=(), **subset):
    """A subset's keys in stored order."""
    subsets = {"s": shardmix.Subset(shards, **subset)}
    return flat(shardmix.Mixer(subsets, 16, stop="once", shuffle=False, **dict(mix)))
