"""Reads and decodes one sample by its key, apart from any stream. This is `Mixer.get`."""

import contextlib
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.key_search import find_key
from shardmix.catalog.selecting.token_views import view_for_key
from shardmix.errors import ConfigError, errors_at
from shardmix.formats.cursor import ScanOptions
from shardmix.mixture.mixture import Mixture, configured_name
from shardmix.mixture.subsets import SplitValue
from shardmix.plan.plan import Batches
from shardmix.plan.scales import Scale
from shardmix.process.collate import Sample
from shardmix.process.decoding import BatchDecoder
from shardmix.process.documents import Documents
from shardmix.read.batches import BatchReader
from shardmix.read.fields import FieldPicker
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.text import first_few, printable
from shardmix.util.urls import redact_url


class _Match(NamedTuple):
    """A stored sample that has the key."""

    stored: int  # its number in the catalog
    value: SplitValue | None  # the subset that delivers it, or None if it is not selected


def read_sample(mixture: Mixture, name: str, key: str, url: str | None) -> Sample:
    """Return a sample as an evaluation's transform gets it. `Mixer.get` explains the arguments."""
    settings = mixture.settings
    subset = _subset_number(mixture, name)
    catalog = mixture.subsets[subset].catalog
    if catalog.stretch_tokens:
        return _read_document(mixture, catalog, key, url)
    match = _only_match(mixture, catalog, name, key, url)
    value = match.value or SplitValue(catalog.name, None)
    size = value.resize or settings.picture_size(catalog.name)

    shards = ShardTable(mixture, mixture.layout(lanes=1, group_size=1), Monitor())
    scale = Scale(*size, batch_size=1) if isinstance(size, tuple) else None
    raw = _read(shards, subset, match.stored, scale)
    raw.names = [value.name]
    raw.entries = None
    [sample] = BatchDecoder(shards, evaluation=True).samples(raw, key=0)
    if raw.failures:
        raise raw.failures[0]
    if settings.packs_tokens:
        sample = Documents(settings, catalog.name).before_transform(sample)
    # Token ids that only `pack` would have seen are views of the reader's memory.
    views = {field: ids.tolist() for field, ids in sample.items() if type(ids) is memoryview}
    return sample | views


def _read_document(mixture: Mixture, stretches: Catalog, key: str, url: str | None) -> Sample:
    """Read a document straight from its token file, since the mix's reader knows only stretches."""
    storage = Storage(stretches.storage_options, mixture.settings)
    catalog = view_for_key(stretches, key, storage)
    match = _only_match(mixture, catalog, catalog.name, key, url)
    shard, index = map(int, catalog.locate(np.array(match.stored)))
    with errors_at(catalog.describe_shard(shard)):
        opened = catalog.format.open(storage, catalog.url(shard), catalog.summary(shard))
        with contextlib.closing(opened.cursor(ScanOptions(), index, index + 1)) as cursor:
            [(_, table)] = cursor.read_until()
    sample: Sample = {"__key__": key, "__url__": catalog.url(shard), "__subset__": catalog.name}
    for column in FieldPicker(mixture.settings, catalog.name, None, catalog.format).columns(
        table.fields
    ):
        sample[column.name] = table.values(column.field)[0].tolist()
    return sample


def _subset_number(mixture: Mixture, name: str) -> int:
    """Return the number of any of the mixture's subsets that reads the named one's shards."""
    configured = configured_name(mixture.settings, name)
    catalog_names = [subset.catalog.name for subset in mixture.subsets]
    if configured in catalog_names and (name == configured or name in mixture.shown_names):
        return catalog_names.index(configured)
    raise ConfigError(
        f"get: {printable(name)!r} is not among the subsets that the mix draws from: "
        f"{first_few(mixture.shown_names, 10)}"
    )


def _only_match(mixture: Mixture, catalog: Catalog, name: str, key: str, url: str | None) -> _Match:
    """Return the one sample that a key means. Among several, those in the named subset count."""
    storage = Storage(catalog.storage_options, mixture.settings)
    shards = None if url is None else _shards_at(catalog, url)
    found = find_key(catalog, key, storage, shards).tolist()
    if not found:
        place = catalog.describe_shard(shards[0]) if shards else catalog.description
        raise ConfigError(f"get: {place} has no sample with the key {printable(key)!r}")

    matches = [_Match(stored, _value_with(mixture, catalog, stored)) for stored in found]
    selected = [match for match in matches if match.value]
    named = [match for match in selected if match.value and match.value.name == name]
    matches = named or selected or matches
    if len(matches) == 1:
        return matches[0]

    in_shards = np.unique(catalog.locate(np.array([match.stored for match in matches]))[0])
    places = first_few(redact_url(catalog.url(shard)) for shard in in_shards.tolist())
    cure = "Pass the sample's __url__ as url"
    if len(in_shards) == 1:
        cure = "Set key to a value that tells them apart"
    raise ConfigError(
        f"get: {catalog.description} has {len(matches):,} samples with the key "
        f"{printable(key)!r}, in {places}. {cure}"
    )


def _shards_at(catalog: Catalog, url: str) -> list[int]:
    """Return the shard that a batch's ``__url__`` names, or an address as messages show it."""
    for addresses in (catalog.addresses(), map(redact_url, catalog.addresses())):
        if shards := [shard for shard, address in enumerate(addresses) if address == url]:
            return shards
    raise ConfigError(f"get: {catalog.description} has no shard {redact_url(url)}")


def _value_with(mixture: Mixture, catalog: Catalog, stored: int) -> SplitValue | None:
    for subset in mixture.subsets:
        if subset.catalog is catalog and (numbers := subset.items.numbers_of(stored)):
            return subset.shown_as(numbers[0])
    return None


def _read(shards: ShardTable, subset: int, stored: int, scale: Scale | None) -> RawBatch:
    alone = Batches(
        numbers=np.zeros(1, np.int64),
        bounds=np.array([0, 1]),
        scales=[scale],
        subset=np.array([subset]),
        sample=np.zeros(1, np.int64),  # any will do, since the stored number is given
        pad=np.zeros(1, bool),
        pieces=np.empty((1, 0), np.int64),
    )
    with contextlib.closing(BatchReader(shards, 1, shards.settings.buffer_bytes)) as reader:
        [raw] = reader.read_now(alone, stored=np.array([stored]))
    return raw
