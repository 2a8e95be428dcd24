"""Files beside a single shard: img2dataset's statistics, and the offsets of Energon and DALI."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmix.config.text import parse
from shardmix.formats.tar import offsets
from shardmix.formats.tar.offsets import WHOLE, Offsets, Summary
from shardmix.shards.manifests import count, reading
from shardmix.storage import urls
from shardmix.storage.store import Storage

_DALI_FILE = re.compile(r"((\S+) +(\d+) +(\d+) +(.+?)\.\2(?: +|$))")  # a name may hold spaces


def _energon(data: bytes) -> Offsets:
    """Where each sample's first header is, and then the end, as 64-bit integers."""
    if not data or len(data) % 8:
        raise ValueError("it is cut off, or is no index of Energon or DALI")
    starts = np.frombuffer(data, "<u8").astype(np.int64)
    sizes = np.diff(starts)
    if (starts < 0).any() or (starts[:-1] % 512).any() or (sizes < 512).any():
        raise ValueError("its offsets are damaged")
    members = np.stack([np.zeros_like(sizes), starts[:-1], sizes, np.zeros_like(sizes)], axis=1)
    return Offsets(offsets.encode(Summary(len(sizes)), [WHOLE], [""] * len(sizes), np.ones_like(sizes), members))


def _dali(text: str) -> Offsets:
    """A version and a count, then a line per sample with each file's extension, offset, size and name."""
    head, *lines = filter(None, map(str.strip, text.splitlines()))
    version, _, claimed = head.partition(" ")
    if len(lines) != count(claimed, "line 1"):
        raise ValueError(f"line 1 promises {claimed} samples, but {len(lines)} follow")
    fields: dict[str, int] = {}
    keys, widths, rows = [], [], []
    for number, line in enumerate(lines, 2):
        files = _DALI_FILE.findall(line)
        if version != "v1.2" or "".join(file[0] for file in files) != line or len({file[4] for file in files}) > 1:
            raise ValueError(f"line {number} is not in the layout of DALI's v1.2")
        keys.append(files[0][4])
        widths.append(len(files))
        rows += [(fields.setdefault(file[1].lower(), len(fields)), int(file[2]), int(file[3]), 0) for file in files]
    members = np.array(rows, np.int64).reshape(-1, 4)
    if (members[:, offsets.OFFSET] < 512).any() or (members[:, offsets.OFFSET] % 512).any():
        raise ValueError("its offsets are damaged")
    return Offsets(offsets.encode(Summary(len(keys)), list(fields), keys, np.array(widths, np.int64), members))


def _offsets(data: bytes) -> Offsets:
    text = data.removeprefix(b"\xef\xbb\xbf")
    return _dali(text.decode("utf-8", "surrogateescape")) if text.startswith(b"v1.") else _energon(data)


class Sidecar(NamedTuple):
    suffix: str  # takes the place of ".tar"
    count: Callable[[bytes], int]

    @property
    def has_offsets(self) -> bool:
        return self.suffix.endswith(".idx")

    def beside(self, url: str) -> str:
        return urls.unsigned(url).rpartition(".tar")[0] + self.suffix

    def find_count(self, storage: Storage, url: str) -> int | None:
        data = storage.find(self.beside(url)) if ".tar" in urls.name_of(url) and urls.folder_of(url) else None
        with reading(self.beside(url)):
            return None if data is None else self.count(data)

    def offsets(self, storage: Storage, url: str) -> Offsets:
        data = storage.read(self.beside(url))
        with reading(self.beside(url)):
            return _offsets(data)


SIDECARS = {
    sidecar.suffix: sidecar
    for sidecar in (
        Sidecar(".tar.idx", lambda data: _offsets(data).summary.samples),
        Sidecar(".idx", lambda data: _offsets(data).summary.samples),
        Sidecar("_stats.json", lambda data: count(parse(data, ".json")["successes"], "successes")),
    )
}
