"""Each sample's length, for batches by length and for packing. Lengths are per-sample values, and are kept as those."""

import functools
import io
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import joins, values
from shardmix.catalog.selecting.lengths.document_value import DocumentValue
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.paths import usable
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import Storage, digest
from shardmix.util.arrays import Floats, objects, places_by_value
from shardmix.util.caches import SharedCache
from shardmix.util.extras import missing_extra
from shardmix.util.npy import is_npy, read_header
from shardmix.util.sound.files import packet_seconds, sound_seconds
from shardmix.util.text import describe_error, printable

RAW = "raw"  # the edition of the lengths that `raw_lengths` asks for
# The raw length of these is the exact one, so both have one name.
_WITH_PLAIN_HEADERS = frozenset("npy flac aif aiff au sph".split())  # noqa: SIM905
_WITH_HEADERS = _WITH_PLAIN_HEADERS | frozenset(
    ["wav", "mp3", "ogg", "oga", "opus", "m4a", "mp4", "aac", "webm", "mka", "wma", "amr"]
)
_KEPT_BYTES = 2**27  # of lengths that were loaded, by the shard
# In place of the length of a value that is there. A sample that has no value has NaN.
_UNUSABLE, _BROKEN = -1, -2
_DAMAGED = "damaged: "  # starts the text that is kept for a broken one


class LengthSource(NamedTuple):
    """Where the lengths of one subset of the config come from."""

    name: str  # in messages
    choices: dict[
        str | None, list[str]
    ]  # the values or fields, by their join or None, and best first
    tokenizer: Tokenizer | None
    beside: dict[
        str | None, dict[str, list[str]]
    ]  # by join: the choices of each field with labels or a mask
    edition: str  # empty, or `RAW`, or else a mark that sets new counts apart from stale ones of the same function

    @classmethod
    def of(
        cls, settings: Settings, subset: str, tokenizer: Tokenizer | None
    ) -> "LengthSource | None":
        """None if the settings ask for no lengths."""
        own, pack = settings.for_samples_of(subset), settings.pack
        if not (name := (pack.by or pack.document_field) if pack else own.length):
            return None
        choices: dict[str | None, list[str]] = {}
        sources = map(
            settings.subsets[subset].source_of, choices_in((own.fields or {}).get(name, name))
        )
        for join, run in itertools.groupby(sources, key=lambda source: source[0]):
            if join in choices:
                raise ConfigError(
                    f"subset {printable(subset)!r}: fields.{printable(name)} gives the length, so list its choices "
                    "from the same shards next to each other"
                )
            choices[join] = [choice for _, choice in run]
        beside: dict[str | None, dict[str, list[str]]] = {join: {} for join in choices}
        for field, pick in settings.beside_tokens_of(subset).items():
            for join, choice in map(settings.subsets[subset].source_of, choices_in(pick)):
                beside.setdefault(join, {}).setdefault(field, []).append(choice)
        return cls(name, choices, tokenizer, beside, RAW if settings.raw_lengths else "")

    def in_edition(self, edition: str) -> "LengthSource":
        """Return the source of the same lengths in another edition, which must exist."""
        tokenizer = self.tokenizer.as_raw() if self.tokenizer and edition == RAW else self.tokenizer
        return self._replace(tokenizer=tokenizer, edition=edition)

    def as_raw(self) -> "LengthSource | None":
        """Return the source that `raw_lengths` would give, or None if that setting would be refused."""
        return None if self.tokenizer and not self.tokenizer.as_raw() else self.in_edition(RAW)

    @property
    def falls_back(self) -> bool:
        """Whether a sample that has no value in one place takes that of another. Some values are then never used."""
        return len(self.choices) > 1

    def path(self, join: str | None, shard_format: ShardFormat) -> str:
        """The value that they are gathered and kept as, for the subset's own shards or those of a join."""
        choices, is_raw = self.choices[join], self.edition == RAW
        extensions = {choice.rpartition(".")[2].lower() for choice in choices}
        beside = {} if is_raw else self.beside[join]
        if self.tokenizer:
            name = f"__tokens__={json.dumps([*choices, self.tokenizer.fingerprint])}"
            name += "" if is_raw else f" exact {digest(beside, self.edition)}"
        elif shard_format.has_rows or len(choices) > 1 or extensions <= _WITH_HEADERS:
            is_plain = not shard_format.has_rows and extensions <= _WITH_PLAIN_HEADERS
            name = f"__length__={json.dumps(choices)}" + ("" if is_raw or is_plain else " exact")
        else:
            return choices[0]
        compute, nested = self.measure, not self.tokenizer
        if self.falls_back:
            name, compute, nested = f"{name} or its fault", self._measure_or_mark, False
        if self.tokenizer and beside:
            return DocumentValue(name, choices, compute, beside, self.tokenizer.takes_text)
        return values.Derived(name, choices, compute, nested)

    def measure(self, found: list[Any]) -> list[Any]:
        """The length of each value, None if it has none, or a `DataError`."""
        if self.tokenizer is None:
            return list(map(self._length_of, found))
        return [
            ids if isinstance(ids, DataError) else len(ids) for ids in self.tokenizer.ids(found)
        ]

    def _length_of(self, value: Any) -> Any:
        """A number itself, the entries of a list or along an array's first axis, or the seconds of a sound."""
        if isinstance(value, list | memoryview):
            if self.edition != RAW and (entries := _uncounted_entries(value)):
                raise ConfigError(
                    f"{printable(self.name)} is a list of {entries}, and their number is no length in tokens. Name a "
                    "field with each sample's token count or its ids. To go by the number of entries, set "
                    "raw_lengths: true"
                )
            return len(value)
        if not isinstance(value, bytes):
            return usable(value)
        seconds_of = packet_seconds if self.edition == RAW else sound_seconds
        try:
            return read_header(io.BytesIO(value))[0][0] if is_npy(value) else seconds_of(value)
        except ImportError as error:
            raise missing_extra("audio", "the length of a sound", error) from None
        except Exception as error:  # decoders raise all kinds
            return DataError(
                f"it is no sound and no array, or is damaged ({describe_error(error)})"
            )

    def _measure_or_mark(self, found: list[Any]) -> list[Any]:
        """A value without a length must not pass for an absent one, and damage is an error only where it is used."""
        return [
            f"{_DAMAGED}{own}" if isinstance(own, DataError) else _UNUSABLE if own is None else own
            for own in self.measure(found)
        ]


def _uncounted_entries(value: Any) -> str | None:
    """Say what a list holds if that is texts or records, each of which may stand for any number of tokens."""
    while isinstance(value, list):
        value = next((entry for entry in value if entry is not None), None)
    return (
        "texts"
        if isinstance(value, str)
        else "messages or other records"
        if isinstance(value, dict)
        else None
    )


class Lengths:
    """Loads the lengths of one catalog's shards, and keeps the latest. Several threads may ask at once."""

    def __init__(self, catalog: Catalog, source: LengthSource, storage: Storage) -> None:
        self._catalog, self._storage, self.source = catalog, storage, source
        self._joins = {join.name: join for join in catalog.joins}
        formats = {own.join: own.format for own in catalog.with_joins}
        self.paths = {join: source.path(join, formats[join]) for join in source.choices}
        self._loaded: SharedCache[Floats] = SharedCache(_KEPT_BYTES, lambda lengths: lengths.nbytes)

    def with_source(self, source: LengthSource) -> "Lengths":
        """Return the lengths of the same shards from another source."""
        return (
            self
            if source.edition == self.source.edition
            else Lengths(self._catalog, source, self._storage)
        )

    def of_shard(self, shard: int) -> Floats:
        """From the first place that has a value for each sample, as reading takes it. NaN where that has no length."""
        return self._loaded.get((None, shard), lambda: self._first_found(shard))

    def _first_found(self, shard: int) -> Floats:
        lengths = np.full(self._catalog.rows["count"][shard], np.nan)
        for join in self.paths:
            absent = np.isnan(lengths)
            if not absent.any():
                break
            found = (
                self._measured(self._catalog, shard, _as_lengths)
                if join is None
                else self._of_partners(join, shard)
            )
            lengths = np.where(absent, found, lengths)
            broken = np.flatnonzero(lengths == _BROKEN)
            if len(broken) and not self._storage.config.tolerant:
                raise self._damage(join, shard, int(broken[0]))
        return np.where(lengths < 0, np.nan, lengths)

    def _of_partners(self, name: str, shard: int) -> Floats:
        join = self._joins[name]
        partners = joins.partners_in(self._catalog, join, shard, self._storage)
        lengths, matched = np.full(len(partners), np.nan), np.flatnonzero(partners >= 0)
        shards, indexes = join.catalog.locate(partners[matched])
        for own, places in places_by_value(shards):
            load = functools.partial(self._measured, join.catalog, own, _as_lengths)
            lengths[matched[places]] = self._loaded.get((name, own), load)[indexes[places]]
        return lengths

    def _measured(
        self, catalog: Catalog, shard: int, compute: Callable[[Values], NDArray[Any]]
    ) -> NDArray[Any]:
        measure = values.Measure((self.paths[catalog.join],), compute)
        return values.measured(
            catalog, shard, self._storage.with_options(catalog.storage_options), [measure]
        )[0][0]

    def _damage(self, name: str | None, shard: int, index: int) -> DataError:
        catalog, key = self._catalog, values.keys_of(self._catalog, shard, self._storage)[index]
        if name is not None:
            partner = joins.partners_in(catalog, self._joins[name], shard, self._storage)[
                index : index + 1
            ]
            catalog = self._joins[name].catalog
            [shard], [index] = (own.tolist() for own in catalog.locate(partner))
        problem = self._measured(catalog, shard, lambda own: own.mapped(objects))[
            index
        ].removeprefix(_DAMAGED)
        damage = values.damaged_field(key, self.source.choices[name], printable(problem))
        return DataError(f"{catalog.describe_shard(shard)}, {damage}")


def _as_lengths(found: Values) -> Floats:
    numbers = found.numbers().astype(float)
    lengths = np.where((numbers < 0) | (numbers >= 2**40), _UNUSABLE, numbers)
    if isinstance(found.distinct, np.ndarray):
        return lengths
    marks = found.mapped(lambda distinct: np.array(list(map(_mark_of, distinct)), float))
    return np.where(np.isnan(lengths), marks, lengths)


def _mark_of(value: Any) -> float:
    """What stands for a value if it is no number."""
    return np.nan if value is None else _BROKEN if str(value).startswith(_DAMAGED) else _UNUSABLE
