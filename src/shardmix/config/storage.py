"""Settings for reaching shards. None of them changes the order of samples."""

from typing import Annotated, Literal

from pydantic import Field, PrivateAttr

from shardmix.config.model import Model
from shardmix.config.values import Bytes, Count, Location, Positive, Whole, Word
from shardmix.errors import DataError

MIB = 2**20
GIB = 2**30


class Limits(Model):
    """Sizes past which data is refused instead of allocated."""

    member_bytes: Bytes = 4 * GIB
    """The largest file in a shard."""
    line_bytes: Bytes = 256 * MIB
    """The longest line of JSON Lines."""
    # Names in caches go by the repr, and this limit only refuses, so it changes no cached result.
    json_array_bytes: Bytes = Field(2 * GIB, repr=False)
    """The largest file that is one JSON array of rows, after decompression."""
    row_group_bytes: Bytes = 16 * GIB
    """The largest Parquet row group or Arrow record batch: the picked columns, decompressed."""
    pax_bytes: Bytes = 4 * MIB
    """The largest PAX or GNU long-name header."""
    decompressed_bytes: Bytes = GIB
    """The largest field, index or sidecar after decompression."""
    shard_bytes: Bytes = 1024 * GIB
    """The largest compressed or piped shard after decompression."""
    padding_bytes: Bytes = 11 * 1024
    """The most zeros at the end of an archive, unless they fill it to a power of two."""
    require_end_marker: bool = True
    """False accepts a tar that ends after a whole file, or an Arrow stream after a whole record
    batch. One that was cut off just there then goes unnoticed."""
    skip_links: bool = False
    """True leaves out a tar's symbolic links, and hard links that are a sample's only file,
    instead of refusing."""
    image_pixels: Count = 2**28
    """The largest image that is decoded."""
    auto_index_bytes: Bytes = GIB
    """The most data per subset that is indexed on first use, if it is remote or has counts without
    offsets."""


class Network(Model):
    """Timeouts and retries of remote reads."""

    timeout: Positive = 30.0
    """Seconds to wait for a connection, for the next 4 KiB of a reply, or for the next bytes of a
    command."""
    retries: Whole = 8
    """Further tries after a request fails without bringing a byte."""
    backoff: Positive = 0.1
    """Seconds before the first retry. It doubles each time, up to 10 s."""
    longest_wait: Positive = 300.0
    """The most seconds before a retry, whatever a server asks for."""
    concurrency: Count = 128
    """Requests in flight per process."""


class Cache(Model):
    """A disk cache of remote bytes, shared by a machine's processes."""

    max_bytes: Bytes
    """The size limit. The least recently used pieces go first."""
    dir: Location | None = None
    """The folder. By default it is in the per-user cache folder."""


class StorageConfig(Model):
    """Everything that reading a shard needs besides its address."""

    limits: Limits = Limits()
    """Sizes past which data is refused."""
    network: Network = Network()
    """Timeouts and retries."""
    cache: Cache | None = None
    """An optional disk cache for remote shards."""
    on_error: Annotated[Literal["raise", "substitute"], Word] = "raise"
    """substitute replaces a damaged sample with another of its subset."""

    _commits: dict[tuple[str, str], str] = PrivateAttr(default_factory=dict)

    @property
    def commits(self) -> dict[tuple[str, str], str]:
        """The commit at which each branch on the Hub is read, by endpoint and repository.

        Storage fills it in at a repository's first use. It is kept here because all subsets and
        workers of one mix share these settings, and no other mix does.
        """
        return self._commits

    def for_indexing(self) -> "StorageConfig":
        """Return only the limits, the network and the shared commits.

        Indexing reads each shard once, so it needs no cache, and it tolerates no corrupt data.
        """
        other = StorageConfig(limits=self.limits, network=self.network)
        other._commits = self._commits
        return other

    @property
    def tolerant(self) -> bool:
        """Whether reading goes on past corrupt data."""
        return self.on_error == "substitute"

    def tolerate(self, error: Exception) -> None:
        """Raise `error`, unless it is a `DataError` and `on_error` is substitute."""
        if not (self.tolerant and isinstance(error, DataError)):
            raise error
