"""Each sample's length, for batches by length and for packing. Lengths are per-sample values, and are kept as those."""

import io
import itertools
import json
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog import joins, values
from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.tokenizer import Tokenizer
from shardmix.catalog.value_arrays import Values
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, places_by_value
from shardmix.util.caches import SharedCache
from shardmix.util.containers import open_container, packets_of, sound_file
from shardmix.util.extras import missing_extra
from shardmix.util.npy import is_npy, read_header
from shardmix.util.text import describe_error, printable

_WITH_HEADERS = frozenset("npy wav flac mp3 ogg oga opus m4a mp4 aac aif aiff au sph webm mka wma amr".split())  # noqa: SIM905
_KEPT_BYTES = 2**27  # of lengths that were loaded, by the shard


class LengthSource(NamedTuple):
    """Where the lengths of one subset of the config come from."""

    name: str  # in messages
    choices: dict[str | None, list[str]]  # the values or fields, by their join or None, and best first
    tokenizer: Tokenizer | None

    @classmethod
    def of(cls, settings: Settings, subset: str, tokenizer: Tokenizer | None) -> "LengthSource | None":
        """None if the settings ask for no lengths."""
        own, pack = settings.for_samples_of(subset), settings.pack
        if not (name := (pack.by or pack.document_field) if pack else own.length):
            return None
        choices: dict[str | None, list[str]] = {}
        sources = map(settings.subsets[subset].source_of, choices_in((own.fields or {}).get(name, name)))
        for join, run in itertools.groupby(sources, key=lambda source: source[0]):
            if join in choices:
                raise ConfigError(
                    f"subset {printable(subset)!r}: fields.{printable(name)} gives the length, so list its choices "
                    "from the same shards next to each other"
                )
            choices[join] = [choice for _, choice in run]
        return cls(name, choices, tokenizer)

    def path(self, join: str | None, shard_format: ShardFormat) -> str:
        """The value that they are gathered and kept as, for the subset's own shards or those of a join."""
        choices = self.choices[join]
        if self.tokenizer:
            return values.Derived(
                f"__tokens__={json.dumps([*choices, self.tokenizer.fingerprint])}", choices, self._count
            )
        first, *others = choices
        if shard_format.has_rows or others or first.rpartition(".")[2].lower() in _WITH_HEADERS:
            return values.Derived(f"__length__={json.dumps(choices)}", choices, _measure)
        return first

    def _count(self, documents: list[Any]) -> list[Any]:
        assert self.tokenizer is not None
        return [ids if isinstance(ids, DataError) else len(ids) for ids in self.tokenizer.ids(documents)]


def _measure(found: list[Any]) -> list[Any]:
    return list(map(_length_of, found))


def _length_of(value: Any) -> Any:
    """A number itself, the entries of a list or along an array's first axis, or the seconds of a sound."""
    if isinstance(value, list | memoryview):
        return len(value)
    if not isinstance(value, bytes):
        return values.usable(value)
    try:
        return read_header(io.BytesIO(value))[0][0] if is_npy(value) else _seconds(value)
    except ImportError as error:
        raise missing_extra("audio", "the length of a sound", error) from None
    except Exception as error:  # decoders raise all kinds
        return DataError(f"it is no sound and no array, or is damaged ({describe_error(error)})")


def _seconds(data: bytes) -> float:
    with sound_file(data) as file:
        if file is not None and file.frames < 2**62:
            return file.frames / file.samplerate
    with open_container(data) as container:
        stream = container.streams.audio[0]
        return float(sum(packet.duration or 0 for packet in packets_of(container, stream)) * stream.time_base)


class Lengths:
    """Loads the lengths of one catalog's shards, and keeps the latest. Several threads may ask at once."""

    def __init__(self, catalog: Catalog, source: LengthSource, storage: Storage) -> None:
        self._catalog, self._storage, self.source = catalog, storage, source
        self._joins = {join.name: join for join in catalog.joins}
        formats = {own.join: own.format for own in catalog.with_joins}
        self.paths = {join: source.path(join, formats[join]) for join in source.choices}
        self._loaded: SharedCache[Floats] = SharedCache(_KEPT_BYTES, lambda lengths: lengths.nbytes)

    def of_shard(self, shard: int) -> Floats:
        """Each sample's from the first place that has one. NaN for a sample that has none, or a negative one."""
        found = (
            self._stored(self._catalog, shard) if join is None else self._of_partners(self._joins[join], shard)
            for join in self.paths
        )
        lengths = next(found)
        while np.isnan(lengths).any() and (fallback := next(found, None)) is not None:
            lengths = np.where(np.isnan(lengths), fallback, lengths)
        return lengths

    def _of_partners(self, join: Join, shard: int) -> Floats:
        partners = joins.partners_in(self._catalog, join, shard, self._storage)
        lengths, matched = np.full(len(partners), np.nan), np.flatnonzero(partners >= 0)
        shards, indexes = join.catalog.locate(partners[matched])
        for own, places in places_by_value(shards):
            lengths[matched[places]] = self._stored(join.catalog, own)[indexes[places]]
        return lengths

    def _stored(self, catalog: Catalog, shard: int) -> Floats:
        def load() -> Floats:
            storage = self._storage.with_options(catalog.storage_options)
            measure = values.Measure((self.paths[catalog.join],), Values.numbers)
            [lengths], _ = values.measured(catalog, shard, storage, [measure])
            return np.where((lengths >= 0) & (lengths < 2**40), lengths.astype(float), np.nan)

        return self._loaded.get((catalog.join, shard), load) if catalog.rows["count"][shard] else np.empty(0)
