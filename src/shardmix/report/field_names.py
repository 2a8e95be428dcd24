"""Refuses a misspelt name in `fields`, `decode` or `key` before training, by the first samples of each subset."""

import contextlib
import itertools
from collections.abc import Iterator

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.formats.base import RESERVED
from shardmix.mixture.mixture import Mixture
from shardmix.read.fields import KEY, FieldPicker
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.text import first_few, printable
from shardmix.util.threads import in_order

_LOOKED_AT = 2000  # samples in which a picked field must occur


def check_fields(mixture: Mixture) -> None:
    """A name in `fields` must be in every subset that has it, and one in `decode` in any."""
    settings, monitor, matched = mixture.settings, Monitor(), {"*"}
    unmatched: dict[str, set[str]] = {}  # names in decode, with the fields that were there instead

    def look(catalog: Catalog) -> None:
        own = settings.for_samples_of(catalog.name)
        picker, seen = FieldPicker(settings, catalog.name, None, catalog.format), set[str]()
        unpicked, undecoded = set(picker.required), set(own.decode or ()) - matched - picker.choices.keys()
        try:
            for source in (*catalog.with_joins[1:], catalog):
                # What may be in the subset's own shards is not searched for in a join's, nor the other way round.
                picks = settings.subsets[catalog.name].picks_from(source.join, own.fields) or {}
                here = {name for name in undecoded if settings.subsets[catalog.name].source_of(name)[0] == source.join}
                needed = (unpicked & picks.keys()) | here | ({KEY} if source.key else set())
                for names, fields in _first_samples(source, settings, monitor, needed):
                    seen |= fields
                    unpicked -= names
                    found = {name for name in here if name in fields or _as_in_a_tar(source, name) in fields}
                    undecoded -= found
                    needed -= names | found
                if KEY in needed and source.starts[-1]:
                    raise ConfigError(
                        f"{source.description}: key is {printable(source.key)!r}, but the rows have "
                        f"{first_few(sorted(own.removeprefix(f'{source.join}.') for own in seen), 10)}"
                    )
        except DataError:  # reading reports it, or substitutes
            return
        for name in sorted(unpicked):
            hint = "" if catalog.format.has_rows else ". A key ends at the first dot of a file's name"
            raise ConfigError(
                f"{catalog.describe_shard(catalog.first_shard)}: fields.{printable(name)} asks for "
                f"{';'.join(picker.choices[name])!r}, but the samples have {first_few(sorted(seen), 20)}. End the "
                f"value with ? if the field may be absent{hint}"
            )
        matched.update(set(own.decode or ()) - undecoded)
        for name in undecoded:
            unmatched.setdefault(name, set()).update(seen)

    list(in_order(look, mixture.catalogs, SUBSETS_AT_ONCE, "Looking at the fields of subsets"))
    mixture.opener.traffic.update(monitor.take())
    for name in sorted(unmatched.keys() - matched):
        raise ConfigError(
            f"decode names the field {printable(name)!r}, but the samples have "
            f"{first_few(sorted(unmatched[name]), 10)}. If the field is rare, list it in fields with a ? at its end"
        )


def _as_in_a_tar(catalog: Catalog, name: str) -> str:
    prefix = f"{catalog.join}." if catalog.join else ""
    return name if catalog.format.has_rows else prefix + name.removeprefix(prefix).lower()


def _first_samples(
    catalog: Catalog, settings: Settings, monitor: Monitor, needed: set[str]
) -> Iterator[tuple[set[str], set[str]]]:
    """Each one's names in a batch, and its fields, for as long as the caller has left anything in `needed`."""
    picker, shard = FieldPicker(settings, catalog.name, catalog.join, catalog.format), catalog.first_shard
    may_lose_columns = catalog.format.has_rows and not (picker.choices or picker.prefix)
    if not (needed or may_lose_columns):
        return
    samples = catalog.format.glance(Storage(catalog.storage_options, settings, monitor), catalog.url(shard))
    with errors_at(catalog.describe_shard(shard)), contextlib.closing(samples):
        for _, fields in itertools.islice(samples, _LOOKED_AT):
            if may_lose_columns and (lost := sorted(fields.keys() & set(RESERVED) - {catalog.key})):
                may_lose_columns = False
                warn(
                    f"{catalog.description}: a batch has its own {first_few(lost)}, so the stored ones are left out. "
                    "To have them, name them in fields or in key"
                )
            yield {column.name for column in picker.columns(tuple(fields))}, {picker.prefix + name for name in fields}
            if not needed:
                return
