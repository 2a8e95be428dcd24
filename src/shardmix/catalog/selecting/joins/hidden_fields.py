"""Refuses a join whose name hides something of its subset's own: ``meta.lang`` cannot mean two values."""

import contextlib
from collections.abc import Iterable

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing.shard_start import first_sample
from shardmix.catalog.selecting import values
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.storage.storage import Storage
from shardmix.util.text import printable


def refuse_hidden_fields(catalog: Catalog, settings: Settings, storage: Storage) -> None:
    """Compare the names of a subset's joins with the fields of its first sample."""
    subset = settings.subsets[catalog.name]
    if not subset.join or not catalog.starts[-1]:
        return
    length = settings.pack.by if settings.pack else settings.for_samples_of(catalog.name).length
    paths = list(
        filter(None, [*subset.where, subset.split_by, *(subset.aspect.size_from or ()), length])
    )
    _, fields = first_sample(catalog.format, storage, catalog.url(catalog.first_shard)) or ("", {})
    for join in subset.join:
        hidden = [field for field in fields if field.startswith(f"{join}.")]
        if join in fields and not hidden:
            hidden = _with_values(
                catalog, [path for path in paths if subset.source_of(path)[0] == join], storage
            )
        if hidden:
            raise ConfigError(
                f"{catalog.description}: its own samples have {printable(hidden[0])!r}, which the join "
                f"{printable(join)!r} would hide. Give the join another name"
            )


def _with_values(catalog: Catalog, paths: Iterable[str], storage: Storage) -> list[str]:
    """Return the paths at which any sample of the first shard has a value."""
    hidden = []
    for path in paths:
        with contextlib.suppress(
            ConfigError, DataError
        ):  # the field holds no values, or reading reports it
            [found], _ = values.measured(
                catalog, catalog.first_shard, storage, [values.as_they_are(path)]
            )
            if any(value is not None for value in found):
                hidden.append(path)
    return hidden
