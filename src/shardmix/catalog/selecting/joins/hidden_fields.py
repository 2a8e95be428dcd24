"""Refuses a join whose name hides a field of its subset: ``meta.lang`` cannot mean two values."""

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.first_fields import first_fields
from shardmix.catalog.selecting.values import value_at, values_of
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.storage.storage import Storage
from shardmix.util.text import printable


def refuse_hidden_fields(catalog: Catalog, settings: Settings, storage: Storage) -> None:
    """Compare the names of a subset's joins with the fields of its first sample."""
    subset = settings.subsets[catalog.name]
    if not subset.join or not catalog.starts[-1]:
        return
    length = settings.length_of(catalog.name)
    named = [*subset.where, subset.split_by, *(subset.aspect.size_from or ()), length]
    paths = [path for path in named if path]
    fields = first_fields(catalog, storage) or {}
    for join in subset.join:
        hidden = [field for field in fields if field.startswith(f"{join}.")]
        if join in fields and not hidden:  # then only a value inside that field can be hidden
            into_join = [path for path in paths if subset.source_of(path)[0] == join]
            hidden = [path for path in into_join if _first_shard_has(catalog, path, storage)]
        if hidden:
            raise ConfigError(
                f"{catalog.description}: its own samples have {printable(hidden[0])!r}, which the "
                f"join {printable(join)!r} would hide. Give the join another name"
            )


def _first_shard_has(catalog: Catalog, path: str, storage: Storage) -> bool:
    try:
        values = values_of(catalog, catalog.first_shard, storage, value_at(path))
    except (ConfigError, DataError):  # the field holds no values, or reading will report it
        return False
    return any(value is not None for value in values)
