"""Groups a tar's files into samples, by WebDataset's rules.

A sample is a run of neighbouring files with the same key. The key is the path up to the first dot
of the base name. The rest, in lower case, is the field.
"""

import contextlib
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import TypeAlias

from cachetools import LRUCache

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import REPEATED, RESERVED
from shardmix.formats.compression import Decompressed, Peeked, compression_of
from shardmix.formats.links import LONE_HARD_LINKS
from shardmix.formats.tar.seen_keys import SeenKeys
from shardmix.formats.tar.walk import BLOCK, FILE, LINK, Member, Walk, quoted
from shardmix.storage.base import BytesSource, Source
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.text import printable

TarSample: TypeAlias = tuple[str, dict[str, Member]]  # the key, and the file of each field

_is_metadata = re.compile(rb"__[^/]*__($|/)|(.*/)?__MACOSX/", re.DOTALL).match
_NO_LIMIT = 2**62
_LINK_CACHE_BYTES = 2**22  # of the files that hard links have pointed to
_MAX_CACHED_FILE_BYTES = 2**20


def group_into_samples(
    members: Iterator[Member | None],
    notes: Counter[str],
    follow_link: Callable[[Member], Member],
    on_repeat: Callable[[DataError], None],
    remembered_keys: int = _NO_LIMIT,
) -> Iterator[TarSample]:
    """Yield the samples that some files make up.

    Args:
        members: The files and hard links, with None between archives that were concatenated.
        notes: Counts what is odd but not corrupt.
        follow_link: Maps a hard link to the file that it points to.
        on_repeat: Is given the error about a file whose field its sample has already. Unless it
            raises, the file is left out.
        remembered_keys: How many of the first keys are kept, to notice a shard that is not sorted.
    """
    field_names: dict[bytes, str] = {}  # by the extension as it is stored
    seen = SeenKeys(remembered_keys)
    key = b""
    files: dict[str, Member] = {}
    has_links = False

    def finish_sample() -> TarSample | None:
        if not files:
            return None
        text = key.decode("utf-8", "surrogateescape")
        earlier_field = seen.add(key, next(iter(files)))
        if earlier_field is not None:
            if earlier_field not in files:
                raise _not_sorted(text)
            notes["repeated keys"] += 1
        if not has_links:
            return text, files
        if len(files) == 1:  # a second name for a file that is already a sample's
            notes[LONE_HARD_LINKS] += 1
            return None
        notes["hard links"] += 1
        return text, _with_links_followed(files, follow_link)

    for member in members:
        if member is None:
            if sample := finish_sample():
                yield sample
            key = b""
            files = {}
            seen = SeenKeys(remembered_keys)
            continue
        path = member.name
        name_start = path.rfind(b"/") + 1
        dot = path.find(b".", name_start)
        # `find` is faster than `in` on bytes.
        if dot <= name_start or (path.find(b"__") >= 0 and _is_metadata(path)):
            if name_start < len(path):
                notes["hidden, macOS or extensionless files, skipped"] += 1
            continue
        if path[:dot] != key:
            if sample := finish_sample():
                yield sample
            key = path[:dot]
            files = {}
            has_links = False
        field = field_names.get(path[dot:])
        if field is None:
            field = field_names[path[dot:]] = _field_name(path, dot)
        if field in files:
            on_repeat(_repeated_field(key, field))
            notes[REPEATED] += 1
            continue
        files[field] = member
        if member.kind == LINK:
            has_links = True
    if sample := finish_sample():
        yield sample


def _with_links_followed(
    files: dict[str, Member], follow_link: Callable[[Member], Member]
) -> dict[str, Member]:
    return {
        field: follow_link(file) if file.kind == LINK else file for field, file in files.items()
    }


def _field_name(path: bytes, dot: int) -> str:
    name = path[dot + 1 :].decode("utf-8", "surrogateescape").lower()
    if name in RESERVED:
        raise DataError(f"the file {quoted(path)} has a reserved field name. Rename it")
    return name


def _not_sorted(key: str) -> DataError:
    return DataError(
        f"its members are not sorted: the files of sample {printable(key)!r} are not next to each "
        "other. Repack it with `tar --sort=name`"
    )


def _repeated_field(key: bytes, field: str) -> DataError:
    return DataError(
        f"sample {quoted(key)} has the field {printable(field)!r} twice. A key ends at the first "
        "dot of a file's name, and fields ignore case. Rename or remove one of the files"
    )


def _raise(error: DataError) -> None:
    raise error


class TarShard:
    """One tar, which is read from its start. The arguments are those of `Storage.open`.

    Attributes:
        notes: Counts what was odd but not corrupt, so far.
        compression: Is known once reading has begun.
    """

    def __init__(
        self,
        storage: Storage,
        url: str,
        size: int = -1,
        request_bytes: int = PIECE_BYTES,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        self._storage = storage
        self._url = url
        self._size = size
        self._request_bytes = request_bytes
        self._read_ahead = read_ahead
        self.notes: Counter[str] = Counter()
        self.compression: str | None = None

    def samples(
        self,
        payloads: bool = True,
        remembered_keys: int = _NO_LIMIT,
        on_repeat: Callable[[DataError], None] = _raise,
    ) -> Generator[TarSample, None, None]:
        """Yield the samples. Close the generator to release the shard early.

        Without `payloads`, the files' bytes are skipped. `group_into_samples` has the other
        arguments.
        """
        members = self._members(self.notes, payloads)
        second_walk = self._members(Counter(), payloads=False)
        links = _HardLinks(second_walk, self._read_payload if payloads else None)
        with contextlib.closing(second_walk), contextlib.closing(members):
            yield from group_into_samples(
                members, self.notes, links.follow, on_repeat, remembered_keys
            )

    @contextlib.contextmanager
    def _open(self, read_ahead: ReadAhead | None = None) -> Iterator[Source]:
        source = self._storage.open(self._url, self._size, self._request_bytes, read_ahead)
        with contextlib.closing(source):
            peeked = Peeked(source)
            self.compression = compression_of(peeked.head)
            yield Decompressed(peeked, self.compression) if self.compression else peeked

    def _members(self, notes: Counter[str], payloads: bool) -> Generator[Member | None, None, None]:
        limits = self._storage.limits
        with self._open(self._read_ahead if payloads else None) as source:
            may_be_endless = self.compression or urls.is_pipe(self._url)
            max_bytes = limits.shard_bytes if may_be_endless else _NO_LIMIT
            yield from Walk(source, limits, notes, payloads, max_bytes).members()

    def _read_payload(self, member: Member) -> bytes:
        parts = []
        missing = member.size
        with self._open() as source:
            source.skip(member.offset)
            while missing > 0 and (part := source.read(missing)):
                parts.append(part)
                missing -= len(part)
        return b"".join(parts)[: member.size]


class _HardLinks:
    """Finds the files that hard links point to.

    Links are rare. So instead of remembering every name, a second walk follows the first on demand.

    Args:
        second_walk: The tar's members from its start.
        read_payload: Reads a file's bytes, or is None if those are not wanted.
    """

    def __init__(
        self, second_walk: Iterator[Member | None], read_payload: Callable[[Member], bytes] | None
    ) -> None:
        self._members = filter(None, second_walk)
        self._read_payload = read_payload
        self._reached = -1  # where the second walk's latest member starts
        self._targets: dict[bytes, Member | None] = {}  # by the name of a file or link
        self._payloads: LRUCache[int, bytes] = LRUCache(
            _LINK_CACHE_BYTES, lambda data: len(data) + 100
        )

    def follow(self, link: Member) -> Member:
        """Return the file that a link points to."""
        self._walk_up_to(link)
        target = self._targets.get(posixpath.normpath(link.name))
        if target is None or target.kind != FILE:
            raise DataError(
                f"{quoted(link.name)} is a hard link to no earlier file. "
                "Repack with `tar --hard-dereference`"
            )
        if self._read_payload is None:
            return target
        data = self._payloads.get(target.offset) or self._read_payload(target)
        if len(data) < _MAX_CACHED_FILE_BYTES:
            self._payloads[target.offset] = data
        return target._replace(data=data)

    def _walk_up_to(self, link: Member) -> None:
        while self._reached < link.start and (member := next(self._members, None)):
            self._reached = member.start
            target: Member | None = member
            if member.kind == LINK:
                target = self._targets.get(posixpath.normpath(member.data))
            self._targets[posixpath.normpath(member.name)] = target


def parse_sample(data: bytes, limits: Limits) -> TarSample:
    """Return the one sample in a part of a tar, for an index that knows only where samples are."""

    def refuse_link(link: Member) -> Member:
        raise DataError("a hard link cannot be followed with these offsets. Run `shardmix index`")

    notes: Counter[str] = Counter()
    end_marker = bytes(-len(data) % BLOCK + 2 * BLOCK)
    walk = Walk(BytesSource(data + end_marker), limits, notes, True, _NO_LIMIT)
    samples = list(group_into_samples(walk.members(), notes, refuse_link, _raise))
    if len(samples) == 1:
        [(key, files)] = samples
        if all(file.offset + file.size <= len(data) for file in files.values()):
            return key, files
    raise DataError("its offsets do not frame one sample, so they are stale. Run `shardmix index`")
