"""The formats ``megatron`` and ``tokens``."""

import abc
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats.base import INDEX_SUFFIX, UNKNOWN, ShardFormat, ShardIndexer, Summary
from shardmix.formats.cursor import ScanOptions, ShardCursor
from shardmix.formats.offsets import encode_index
from shardmix.formats.tokens import names, summaries
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.flat import open_flat
from shardmix.formats.tokens.listed import IndexPlaces
from shardmix.formats.tokens.megatron import open_megatron
from shardmix.formats.tokens.shard import TokenShard, section_samples
from shardmix.storage.base import Hidden, NotFound, Stat, changed
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.text import printable


class TokenFormat(ShardFormat):
    """A shard is a file of token ids, together with its companions. A sample is a document."""

    reads_fields_separately = True
    fingerprint_covers_order = False  # it is a hash of sizes and first bytes
    lists_lengths = True

    @abc.abstractmethod
    def _open_layout(self, storage: Storage, url: str, known: Summary) -> TokenFile:
        """Read the sizes and headers of a shard's files."""

    @abc.abstractmethod
    def _companions(self, url: str) -> list[str | None]:
        """Return the addresses at which a shard may have companions."""

    def open_file(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> TokenFile:
        """Open a shard's files, and compare them with each other and with what is `known`.

        This never goes through the documents.
        """
        if urls.is_pipe(url):
            raise ConfigError(
                "a token file is read by ranges, so it cannot come from a command. Give its address"
            )
        file = self._open_layout(storage, url, known)
        if int(known.mark, 16) and known.mark == summaries.fingerprint_of(file):
            return file  # it was checked as it was counted
        file.samples.check_ends()
        if int(known.mark, 16):
            raise changed("other tokens, documents, mask or dtype")
        return file

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> TokenShard:
        file = self.open_file(storage, url, known)
        is_counted = int(known.mark, 16) and known.samples >= 0
        summary = _summary_of(file, known.samples if is_counted else file.samples.count)
        return TokenShard(file, file.samples, summary, storage.limits)

    def stat(self, storage: Storage, url: str) -> Stat:
        size, stamp = storage.stat(url)
        stats = []
        if names.can_have_companions(url):
            for companion in filter(None, self._companions(url)):
                stats.append(_stat_if_there(storage, companion))
        return Stat(size, digest(self.name, stamp, *stats))

    def quick_summary(self, storage: Storage, url: str) -> Summary | None:
        with contextlib.suppress(DataError):  # indexing reports it
            file = self.open_file(storage, url)
            return _summary_of(file, file.samples.count)
        return None

    def indexer(self, storage: Storage, url: str, stat: Stat) -> ShardIndexer:
        return _TokenIndexer(self, storage, url, stat)


class MegatronFormat(TokenFormat):
    """A shard goes by the address of its ``.bin``."""

    name = "megatron"
    suffixes = (names.MEGATRON_DATA, names.MEGATRON_INDEX)

    def _open_layout(self, storage: Storage, url: str, known: Summary) -> TokenFile:
        return open_megatron(storage, url, known.size)

    def _companions(self, url: str) -> list[str | None]:
        return [names.megatron_index_of(url)]


class FlatFormat(TokenFormat):
    """Files of one run of tokens. Each `dtype` makes a format of its own, with its own name."""

    suffixes = names.FLAT_SUFFIXES

    def __init__(self, dtype: str | None) -> None:
        self.name = f"tokens-{dtype}" if dtype else "tokens"
        self._dtype = dtype

    def _open_layout(self, storage: Storage, url: str, known: Summary) -> TokenFile:
        cache_path = functools.partial(self.cache_path, storage, url, INDEX_SUFFIX)
        places = IndexPlaces(cache_path, known.index_url)
        return open_flat(storage, url, self._dtype, known.size, places)

    def _companions(self, url: str) -> list[str | None]:
        return [names.documents_of(url), names.mask_of(url)]

    def quick_summary(self, storage: Storage, url: str) -> Summary | None:
        return None if _stat_of_list(storage, url) else super().quick_summary(storage, url)

    def counted_share(self, storage: Storage, url: str, stat: Stat) -> float:
        listed = _stat_of_list(storage, url)
        return listed.size / max(1, stat.size) if listed else 0


def _stat_of_list(storage: Storage, url: str) -> Stat | None:
    """Look for a file's ``.csv.gz``. Counting reads all of that, but only the ends of any other."""
    if not (urls.name_of(url).endswith(names.NPY) and names.can_have_companions(url)):
        return None
    listed = names.documents_of(url)
    return _stat_if_there(storage, listed) if listed else None


def _stat_if_there(storage: Storage, url: str) -> Stat | None:
    with contextlib.suppress(NotFound, Hidden), errors_at(printable(urls.name_of(url))):
        return storage.stat(url)
    return None


def _summary_of(file: TokenFile, samples: int) -> Summary:
    return Summary(
        samples=samples,
        size=file.size,
        length=file.tokens * summaries.TOKEN_BYTES,
        mark=summaries.fingerprint_of(file),
        group_rows=section_samples(samples, file.tokens),
    )


class _TokenIndexer(ShardIndexer):
    """Takes all from opening the shard, and reads tokens only for a caller who wants them."""

    def __init__(self, shard_format: TokenFormat, storage: Storage, url: str, stat: Stat) -> None:
        super().__init__(storage, url, stat)
        self._format = shard_format
        self._shard: TokenShard | None = None

    def _cursors(self, options: ScanOptions) -> Iterator[ShardCursor]:
        self._shard = self._format.open(self._storage, self._url, Summary(-1, self._stat.size))
        if options.pick(self._shard.fields):
            yield self._shard.cursor(options)

    def finish(self) -> tuple[Summary, bytes]:
        summary = self._shard.summary if self._shard else Summary(0)
        size, stamp = self._stat
        summary = replace(summary, size=size, stamp=stamp, damage=self._corruption)
        pages = self._shard.samples.index_pages() if self._shard else []
        return summary, encode_index(summary, pages)
