"""Groups a shard's members into samples, by webdataset's rules.

A sample is a run of neighbouring files with the same key. The key is the path up to the first dot of the base
name, and the rest, in lower case, is the field.
"""

import contextlib
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TypeAlias

from cachetools import LRUCache

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import REPEATED, RESERVED
from shardmix.formats.compression import Peeked, Unpacked, compression_of
from shardmix.formats.links import LONE_HARD_LINKS
from shardmix.formats.tar.seen_keys import SeenKeys
from shardmix.formats.tar.walk import FILE, LINK, Member, Walk, quoted
from shardmix.storage.base import BytesSource, Source
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.text import printable

Sample: TypeAlias = tuple[str, dict[str, Member]]

_META = re.compile(rb"__[^/]*__($|/)|(.*/)?__MACOSX/", re.DOTALL).match
_NO_LIMIT = 2**62
_RENAME = "A key ends at the first dot of a file's name, and fields ignore case. Rename or remove one of the files"


def samples_of(
    members: Iterator[Member | None],
    notes: Counter[str],
    follow: Callable[[Member], Member],
    on_repeat: Callable[[DataError], None],
    remember: int = _NO_LIMIT,
) -> Iterator[Sample]:
    """The samples that some members make.

    `follow` resolves a hard link. The first `remember` keys are kept, to notice a shard that is not sorted.
    A file that its sample has already is left out, unless `on_repeat` raises the error that it is given.
    """
    names: dict[bytes, str] = {}
    seen = SeenKeys(remember)
    key, fields = b"", dict[str, Member]()
    linked = False

    def finished() -> Iterator[Sample]:
        text = key.decode("utf-8", "surrogateescape")
        if (first_field := seen.add(key, next(iter(fields)))) is not None:
            if first_field not in fields:
                raise DataError(
                    f"its members are not sorted: the files of sample {printable(text)!r} are not next to each other. "
                    "Repack it with `tar --sort=name`"
                )
            notes["repeated keys"] += 1
        if not linked:
            yield text, fields
        elif len(fields) == 1:  # a second name for a file that is already a sample's
            notes[LONE_HARD_LINKS] += 1
        else:
            notes["hard links"] += 1
            yield (
                text,
                {
                    name: follow(file) if file.kind == LINK else file
                    for name, file in fields.items()
                },
            )

    for member in members:
        if member is None:
            if fields:
                yield from finished()
            key, fields, linked = b"", {}, False
            seen = SeenKeys(remember)
            continue
        path = member.name
        base = path.rfind(b"/") + 1
        dot = path.find(b".", base)
        if dot <= base or (b"__" in path and _META(path)):
            if base < len(path):
                notes["hidden, macOS or extensionless files, skipped"] += 1
            continue
        if path[:dot] != key:
            if fields:
                yield from finished()
            key, fields, linked = path[:dot], {}, False
        name = names.get(path[dot:]) or names.setdefault(path[dot:], _field_name(path, dot))
        if name in fields:
            on_repeat(
                DataError(
                    f"sample {quoted(key)} has the field {printable(name)!r} twice. {_RENAME}"
                )
            )
            notes[REPEATED] += 1
            continue
        fields[name] = member
        if member.kind == LINK:
            linked = True
    if fields:
        yield from finished()


def values_of(files: Mapping[str, Member]) -> dict[str, bytes]:
    """A sample's bytes by field, as the rest of shardmix gets them."""
    return {name: file.data for name, file in files.items()}


def _field_name(path: bytes, dot: int) -> str:
    name = path[dot + 1 :].decode("utf-8", "surrogateescape").lower()
    if name in RESERVED:
        raise DataError(f"the file {quoted(path)} has a reserved field name. Rename it")
    return name


def _refuse(repeat: DataError) -> None:
    raise repeat


class TarShard:
    """One shard, read from its start. The other arguments are those of `Storage.open`."""

    def __init__(
        self,
        storage: Storage,
        url: str,
        size: int = -1,
        piece: int = PIECE_BYTES,
        ahead: ReadAhead | None = None,
    ) -> None:
        self._storage, self._url, self._size, self._piece, self._ahead = (
            storage,
            url,
            size,
            piece,
            ahead,
        )
        self.notes: Counter[str] = Counter()
        self.compression: str | None = None

    @contextlib.contextmanager
    def _open(self, ahead: ReadAhead | None = None) -> Iterator[Source]:
        with contextlib.closing(
            self._storage.open(self._url, self._size, self._piece, ahead)
        ) as source:
            peeked = Peeked(source)
            self.compression = compression_of(peeked.head)
            yield Unpacked(peeked, self.compression) if self.compression else peeked

    def _members(self, notes: Counter[str], payloads: bool) -> Generator[Member | None, None, None]:
        limits = self._storage.limits
        with self._open(self._ahead if payloads else None) as source:
            unbounded = self.compression or urls.is_pipe(self._url)
            most = limits.shard_bytes if unbounded else _NO_LIMIT
            yield from Walk(source, limits, notes, payloads, most).members()

    def samples(
        self,
        payloads: bool = True,
        remember: int = _NO_LIMIT,
        on_repeat: Callable[[DataError], None] = _refuse,
    ) -> Generator[Sample, None, None]:
        """The shard's samples. Close the generator to release the shard early."""
        # Hard links are rare, so their targets are found by a second walk instead of remembering every name.
        behind = self._members(Counter(), False)
        earlier: dict[bytes, Member | None] = {}
        reached = -1
        recent: LRUCache[int, bytes] = LRUCache(2**22, lambda data: len(data) + 100)

        def follow(link: Member) -> Member:
            nonlocal reached
            while reached < link.start and (member := next(filter(None, behind), None)):
                reached = member.start
                target = (
                    earlier.get(posixpath.normpath(member.data)) if member.kind == LINK else member
                )
                earlier[posixpath.normpath(member.name)] = target
            target = earlier.get(posixpath.normpath(link.name))
            if target is None or target.kind != FILE:
                name = quoted(link.name)
                raise DataError(
                    f"{name} is a hard link to no earlier file. Repack with `tar --hard-dereference`"
                )
            if not payloads:
                return target
            data = recent.get(target.offset) or self._payload(target)
            if len(data) < 2**20:
                recent[target.offset] = data
            return target._replace(data=data)

        with (
            contextlib.closing(behind),
            contextlib.closing(self._members(self.notes, payloads)) as members,
        ):
            yield from samples_of(members, self.notes, follow, on_repeat, remember)

    def _payload(self, member: Member) -> bytes:
        with self._open() as source:
            source.skip(member.offset)
            parts, left = [], member.size
            while left > 0 and (part := source.read(left)):
                parts.append(part)
                left -= len(part)
        return b"".join(parts)[: member.size]


def parse_sample(data: bytes, limits: Limits) -> Sample:
    """The one sample in a stretch of a shard, for offsets that say only where samples start."""

    def follow(_: Member) -> Member:
        raise DataError("a hard link cannot be followed with these offsets. Run `shardmix index`")

    notes: Counter[str] = Counter()
    members = Walk(
        BytesSource(data + bytes(1024 + -len(data) % 512)), limits, notes, True, _NO_LIMIT
    ).members()
    found = list(samples_of(members, notes, follow, _refuse))
    if len(found) != 1 or any(
        member.offset + member.size > len(data) for member in found[0][1].values()
    ):
        raise DataError(
            "its offsets do not frame one sample, so they are stale. Run `shardmix index`"
        )
    return found[0]
