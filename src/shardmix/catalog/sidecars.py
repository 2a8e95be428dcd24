"""Files beside a single shard: img2dataset's statistics, and the offsets of Energon and DALI."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmix.catalog.manifests import count, reading
from shardmix.config.text import parse
from shardmix.formats.base import WHOLE, Summary
from shardmix.formats.tar import offsets
from shardmix.formats.tar.offsets import Offsets, Writer
from shardmix.storage.store import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints

_DALI_FILE = re.compile(r"((\S+) +(\d+) +(\d+) +(.+?)\.\2(?: +|$))")  # a name may hold spaces


def _energon_starts(data: bytes) -> Ints:
    """Where each sample's first header is, and then the end, as 64-bit integers."""
    if not data or len(data) % 8:
        raise ValueError("it is cut off, or is no index of Energon or DALI")
    starts = np.frombuffer(data, "<u8").astype(np.int64)
    sizes = np.diff(starts)
    if (starts < 0).any() or (starts[:-1] % 512).any() or (sizes < 512).any():
        raise ValueError("its offsets are damaged")
    return starts


def _energon(data: bytes) -> Writer:
    writer = Writer()
    for start, end in itertools.pairwise(_energon_starts(data).tolist()):
        writer.add("", [(WHOLE, start, end - start, 0)])
    return writer


def _dali_lines(data: bytes) -> list[str]:
    """A version and a count, then a line per sample with each file's extension, offset, size and name."""
    head, *lines = filter(None, map(str.strip, data.decode("utf-8-sig", "surrogateescape").splitlines()))
    version, _, claimed = head.partition(" ")
    if len(lines) != count(claimed, "line 1"):
        raise ValueError(f"line 1 promises {claimed} samples, but {len(lines)} follow")
    if version != "v1.2" and lines:
        raise ValueError("line 2 is not in the layout of DALI's v1.2")
    return lines


def _dali(data: bytes) -> Writer:
    writer = Writer()
    for number, line in enumerate(_dali_lines(data), 2):
        files = _DALI_FILE.findall(line)
        if "".join(file[0] for file in files) != line or len({file[4] for file in files}) > 1:
            raise ValueError(f"line {number} is not in the layout of DALI's v1.2")
        rows = [(file[1].lower(), int(file[2]), int(file[3]), 0) for file in files]
        if any(offset < 512 or offset % 512 for _, offset, _, _ in rows):
            raise ValueError("its offsets are damaged")
        writer.add(files[0][4], rows)
    return writer


def _is_dali(data: bytes) -> bool:
    return data.removeprefix(b"\xef\xbb\xbf").startswith(b"v1.")


def _count_offsets(data: bytes) -> int:
    return len(_dali_lines(data)) if _is_dali(data) else len(_energon_starts(data)) - 1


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

    def index_of(self, storage: Storage, url: str) -> tuple[Offsets | None, int]:
        """The offsets in our own format, and the memory that they hold.

        None if there is more in the shard, since only its headers can tell whether that is samples.
        """
        data = storage.read(self.beside(url))
        with reading(self.beside(url)):
            writer = _dali(data) if _is_dali(data) else _energon(data)
            file = writer.file(Summary(writer.samples))
        if storage.stat(url).size - writer.length > storage.limits.padding_bytes + 512:
            return None, 0
        return Offsets(offsets.in_memory(file), limits=storage.limits), len(file)


SIDECARS = {
    sidecar.suffix: sidecar
    for sidecar in (
        Sidecar(".tar.idx", _count_offsets),
        Sidecar(".idx", _count_offsets),
        Sidecar("_stats.json", lambda data: count(parse(data, ".json")["successes"], "successes")),
    )
}
