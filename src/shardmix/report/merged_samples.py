"""Notices names with dots, such as ``img.001.jpg``. A key ends at the first dot, so their samples merge into one."""

import contextlib
import itertools
from collections import defaultdict

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.indexes import open_index
from shardmix.errors import ConfigError, ShardmixError
from shardmix.formats.base import FIELD
from shardmix.mixture.mixture import Mixture
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.arrays import starts_of
from shardmix.util.text import first_few, printable
from shardmix.util.threads import in_order

_INDEXED_SAMPLES, _SCANNED_SAMPLES = 256, 4  # that are looked at, with an index and without one
_MANY = 16
_REMOTE_SUBSETS = 8  # that are looked at, since each costs requests


def refuse_merged_samples(mixture: Mixture) -> None:
    """Refuse a subset whose first samples look merged."""
    monitor = Monitor()

    def look(catalog: Catalog) -> str | None:
        shard = catalog.first_shard
        try:
            samples = _first_samples(catalog, shard, Storage(catalog.storage_options, mixture.settings, monitor))
        except ShardmixError:  # reading reports it
            return None
        for key, fields in samples:
            if _looks_merged(fields, [own for _, own in samples]):
                files = first_few((f"{key}.{field}" for field in fields), 4)
                return (
                    f"{catalog.describe_shard(shard)}: the files {files} are all one sample, {printable(key)!r}, "
                    "because a key ends at the first dot of a file's name. If they are several, repack them with no "
                    "dots in their keys. If not, name the fields in fields"
                )
        return None

    # Whoever picks fields has been told of wrong ones. A command is not run just for this.
    tars = [catalog for catalog in mixture.catalogs if not catalog.format.has_rows]
    unpicked = [c for c in tars if not c.piped and not mixture.settings.for_samples_of(c.name).fields]
    local, remote = [c for c in unpicked if not c.remote], [c for c in unpicked if c.remote]
    for problem in itertools.chain(map(look, local), in_order(look, remote[:_REMOTE_SUBSETS], SUBSETS_AT_ONCE)):
        if problem:
            raise ConfigError(problem)
    mixture.opener.traffic.update(monitor.take())


def _first_samples(catalog: Catalog, shard: int, storage: Storage) -> list[tuple[str, list[str]]]:
    """Their keys and fields."""
    if catalog.seekable and catalog.origin(shard).offsets in ("index", "cache"):
        index = open_index(catalog, shard, storage).offsets
        if all("." not in field for field in index.fields):
            return []
        keys, widths, members = index.locate(0, min(index.summary.samples, _INDEXED_SAMPLES))
        fields = [index.fields[number] for number in members[:, FIELD].tolist()]
        return [(key, fields[start:end]) for key, (start, end) in zip(keys, itertools.pairwise(starts_of(widths)))]
    if catalog.remote:  # building a mix reads no remote shard that it need not
        return []
    with contextlib.closing(catalog.format.glance(storage, catalog.url(shard))) as found:
        return [(key, list(fields)) for key, fields in itertools.islice(found, _SCANNED_SAMPLES)]


def _looks_merged(fields: list[str], samples: list[list[str]]) -> bool:
    """Whether a sample's fields repeat a set of extensions, under names that are not those of every sample.

    So ``left.jpg`` and ``right.jpg`` in each sample are fine. Bare numbers are not, if there are many or each has
    several files.
    """
    extensions = defaultdict(set)
    for field in fields:
        name, _, extension = field.removesuffix(".gz").rpartition(".")
        extensions[name].add(extension)
    first, *others = extensions.values()
    if "" in extensions or not others or not all(own & first for own in others):
        return False
    if len(samples) == 1:
        numbered = all(any(map(str.isdigit, name)) for name in extensions)
        return numbered or (len(first) > 1 and all(own == first for own in others))
    if all(name.replace(".", "").isdecimal() for name in extensions) and (len(first) > 1 or len(others) >= _MANY):
        return True
    return any(sum(field in own for own in samples) == 1 for field in fields)
