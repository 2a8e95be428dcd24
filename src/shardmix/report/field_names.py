"""Looks at the first samples of each subset as it is opened: refuses misspelt names of fields, and infers kinds."""

import contextlib
import itertools
from collections.abc import Sequence

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.config.decoding import ALL_FIELDS
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.mixture.mixture import Mixture
from shardmix.read.fields import KEY
from shardmix.report.field_kinds import infer_kinds, refuse_unlike_subsets, warn_of_cost
from shardmix.report.first_samples import FirstSamples, first_shards
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.text import first_few, printable
from shardmix.util.threads import in_order

_LOOKED_AT = 2000  # samples in which a picked field must occur


def examine_fields(mixture: Mixture) -> None:
    """Look into the subsets that no earlier mixture of these settings had, and keep their kinds in the opener.

    A name in `fields` must be in every subset that has it, and one in `decode` in any subset of the first mixture.
    """
    settings, opener, monitor = mixture.settings, mixture.opener, Monitor()
    names = _NameCheck(settings, checks_decode=not opener.inferred_kinds)
    new = [catalog for catalog in mixture.catalogs if catalog.name not in opener.inferred_kinds]
    # A list from update_indices comes and goes, so only `where` decides which samples are the first.
    selecting = [
        c.name
        for c in new
        if settings.subsets[c.name].where and c.name not in mixture.overrides.samples
    ]
    selections = dict(opener.open(selecting, {})) if selecting else {}

    def look(catalog: Catalog) -> InferredKinds:
        with contextlib.ExitStack() as stack:
            sources = []
            for source in catalog.with_joins:
                shards = first_shards(source, selections.get(source))
                storage = Storage(source.storage_options, settings, monitor)
                samples = FirstSamples(
                    settings, catalog.name, source.join, source.format, shards, storage
                )
                sources.append(stack.enter_context(contextlib.closing(samples)))
            with contextlib.suppress(DataError):  # reading reports it, or substitutes
                names.check_subset(catalog, sources)
            return infer_kinds(settings, catalog.name, sources)

    if new:  # in a worker there are none, and it starts no threads
        found = list(in_order(look, new, SUBSETS_AT_ONCE, "Looking at the fields of subsets"))
        traffic = monitor.take()
        opener.traffic.update(traffic)
        names.refuse_unmatched()
        opener.inferred_kinds.update(zip((catalog.name for catalog in new), found))
        warn_of_cost(settings, opener.inferred_kinds, traffic.get("bytes_fetched", 0))
    refuse_unlike_subsets(mixture)


class _NameCheck:
    """Compares the names in `fields`, `decode` and `key` with the fields that samples have."""

    def __init__(self, settings: Settings, checks_decode: bool) -> None:
        self._settings, self._checks_decode = settings, checks_decode
        self._matched = {ALL_FIELDS}  # names in decode that some subset has
        self._unmatched: dict[
            str, set[str]
        ] = {}  # the others, with the fields that were there instead

    def check_subset(self, catalog: Catalog, sources: Sequence[FirstSamples]) -> None:
        """Read no further than it takes to find every name."""
        subset, sample_settings = (
            self._settings.subsets[catalog.name],
            self._settings.for_samples_of(catalog.name),
        )
        picker, seen = sources[0].picker, set[str]()
        in_decode = set(sample_settings.decode or ()) if self._checks_decode else set()
        unpicked, undecoded = (
            set(picker.required),
            in_decode - self._matched - picker.choices.keys(),
        )
        pairs = list(zip(catalog.with_joins, sources))
        for source, samples in (*pairs[1:], pairs[0]):
            # What may be in the subset's own shards is not searched for in a join's, nor the other way round.
            picks = subset.picks_from(source.join, sample_settings.fields) or {}
            here = {name for name in undecoded if subset.source_of(name)[0] == source.join}
            needed = (unpicked & picks.keys()) | here | ({KEY} if source.key else set())
            for stored in itertools.islice(samples.glances(), _LOOKED_AT if needed else 0):
                picked = {column.name for column in samples.picker.columns(tuple(stored))}
                fields = {samples.picker.prefix + field for field in stored}
                found = {
                    name for name in here if name in fields or _as_in_a_tar(source, name) in fields
                }
                seen |= fields
                unpicked -= picked
                undecoded -= found
                needed -= picked | found
                if not needed:
                    break
            if KEY in needed and source.starts[-1]:
                raise ConfigError(
                    f"{source.description}: key is {printable(source.key)!r}, but the rows have "
                    f"{first_few(sorted(field.removeprefix(f'{source.join}.') for field in seen), 10)}"
                )
        if unpicked:
            name = min(unpicked)
            hint = (
                "" if catalog.format.has_rows else ". A key ends at the first dot of a file's name"
            )
            raise ConfigError(
                f"{sources[0].shards[0].description}: fields.{printable(name)} asks for "
                f"{';'.join(picker.choices[name])!r}, but the samples have {first_few(sorted(seen), 20)}. End the "
                f"value with ? if the field may be absent{hint}"
            )
        self._matched.update(in_decode - undecoded)
        for name in undecoded:
            self._unmatched.setdefault(name, set()).update(seen)

    def refuse_unmatched(self) -> None:
        if names := self._unmatched.keys() - self._matched:
            name = min(names)
            raise ConfigError(
                f"decode names the field {printable(name)!r}, but the samples have "
                f"{first_few(sorted(self._unmatched[name]), 10)}. If the field is rare, list it in fields with a ? at "
                "its end"
            )


def _as_in_a_tar(catalog: Catalog, name: str) -> str:
    prefix = f"{catalog.join}." if catalog.join else ""
    return name if catalog.format.has_rows else prefix + name.removeprefix(prefix).lower()
