"""Looks at each subset's first samples, to refuse misspelt field names and to infer kinds."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.first_fields import refuse_stale_outline
from shardmix.catalog.selecting.values.entry_values import fields_on_the_way
from shardmix.config.decoding import ALL_FIELDS
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.mixture.mixture import Mixture
from shardmix.process.kinds import configured_kind
from shardmix.read.fields import KEY
from shardmix.report.field_kinds import infer_kinds, refuse_unlike_subsets, warn_of_cost
from shardmix.report.first_samples import KEPT_GLANCES, LOOKED_AT, FirstSamples, first_shards
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.text import first_few, printable
from shardmix.util.threads import in_order, in_order_if_waiting


def examine_fields(mixture: Mixture) -> None:
    """Examine the subsets that no earlier mixture of these settings had, and keep their kinds.

    A name in `fields` must occur in every subset that has the setting. One in `decode` must occur
    in any subset of the first mixture.
    """
    known_kinds = mixture.opener.inferred_kinds
    new = [catalog for catalog in mixture.catalogs if catalog.name not in known_kinds]
    try:
        if new:  # a worker has none, and starts no threads
            _examine_subsets(mixture, new)
        refuse_unlike_subsets(mixture)
    except ConfigError:
        _refuse_stale_outlines(mixture.settings, new)
        raise


def _refuse_stale_outlines(settings: Settings, catalogs: list[Catalog]) -> None:
    """Raise if a first shard has changed, since a refusal may then be about what it used to hold.

    Without a refusal no shard is asked, and reading notices the change.
    """

    def check(source: Catalog) -> None:
        refuse_stale_outline(source, Storage(source.storage_options, settings))

    sources = [source for catalog in catalogs for source in catalog.with_joins]
    list(in_order(check, sources, SUBSETS_AT_ONCE, "Looking for shards that have changed"))


def _examine_subsets(mixture: Mixture, catalogs: list[Catalog]) -> None:
    settings = mixture.settings
    opener = mixture.opener
    monitor = Monitor()
    # A held-out mix may lack the only subset that has a field.
    checks_decode = not (opener.inferred_kinds or settings.is_held_out)
    name_check = _NameCheck(settings, checks_decode)
    names = [catalog.name for catalog in catalogs]
    # A list from update_indices comes and goes, so only `where` decides which samples are first.
    with_conditions = [name for name in names if settings.subsets[name].where]
    selecting = [name for name in with_conditions if name not in mixture.overrides.samples]
    opened = opener.open(selecting, {}) if selecting else []
    selections = {subset.catalog: subset.selection for subset in opened}

    def examine(catalog: Catalog) -> InferredKinds:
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
                name_check.check_subset(catalog, sources)
            return infer_kinds(settings, catalog.name, sources)

    is_remote = any(source.remote for catalog in catalogs for source in catalog.with_joins)
    title = "Looking at the fields of subsets"
    kinds = list(in_order_if_waiting(examine, catalogs, SUBSETS_AT_ONCE, title, is_remote))
    traffic = monitor.take()
    opener.traffic.update(traffic)
    name_check.refuse_unmatched()
    opener.inferred_kinds.update(zip(names, kinds))
    warn_of_cost(settings, opener.inferred_kinds, traffic.get("bytes_fetched", 0))


@dataclass
class _Search:
    """The names that are still to be found in a subset and its joins, and the fields seen."""

    in_fields: set[str]
    in_decode: set[str]
    seen: set[str] = field(default_factory=set)


class _NameCheck:
    """Compares the names in `fields`, `decode` and `key` with the fields that samples have."""

    def __init__(self, settings: Settings, checks_decode: bool) -> None:
        self._settings = settings
        self._checks_decode = checks_decode
        self._matched = {ALL_FIELDS}  # the names in `decode` that some subset has
        self._unmatched: dict[str, set[str]] = {}  # the others, with the fields that were there

    def check_subset(self, catalog: Catalog, sources: Sequence[FirstSamples]) -> None:
        """Read a subset's `sources`, its own and its joins', until every name has been found."""
        picker = sources[0].picker
        in_decode: set[str] = set()
        if self._checks_decode:
            in_decode = set(self._settings.for_samples_of(catalog.name).decode or ())
        search = _Search(set(picker.required), in_decode - self._matched - picker.choices.keys())
        for join, samples in zip(catalog.joins, sources[1:]):
            self._search_in(join.catalog, samples, search)
        self._search_in(catalog, sources[0], search)
        self._refuse_absent_times(catalog, sources)

        if search.in_fields:
            name = min(search.in_fields)
            raise ConfigError(
                f"{sources[0].shards[0].description}: fields.{printable(name)} asks for "
                f"{';'.join(picker.choices[name])!r}, but the samples have "
                f"{first_few(sorted(search.seen), 20)}. End the value with ? if the field may be "
                f"absent{catalog.format.missing_field_hint}"
            )
        self._matched.update(in_decode - search.in_decode)
        for name in search.in_decode:
            self._unmatched.setdefault(name, set()).update(search.seen)

    def _search_in(self, source: Catalog, samples: FirstSamples, search: _Search) -> None:
        """Look for the names that may be in these shards, and strike those found off the search."""
        subset = self._settings.subsets[source.name]
        picks = subset.picks_from(source.join, self._settings.for_samples_of(source.name).fields)
        prefix = samples.picker.prefix
        decoded = {name for name in search.in_decode if subset.source_of(name)[0] == source.join}
        needed = search.in_fields.intersection(picks or ()) | decoded
        self._refuse_absent_files(source, samples)
        if source.key:
            needed.add(KEY)
        if not needed:
            return

        for stored in itertools.islice(samples.glances(), LOOKED_AT):
            picked = {column.name for column in samples.picker.columns(tuple(stored))}
            found = {
                name
                for name in decoded
                if source.format.stored_name(name.removeprefix(prefix)) in stored
            }
            search.seen.update(prefix + name for name in stored)
            search.in_fields -= picked
            search.in_decode -= found
            needed -= picked | found
            if not needed:
                return
        if KEY in needed and source.starts[-1]:
            columns = sorted(name.removeprefix(prefix) for name in search.seen)
            holders = "samples" if source.format.fields_are_files else "rows"
            raise ConfigError(
                f"{source.description}: key is {printable(source.key)!r}, but the {holders} have "
                f"{first_few(columns, 10)}"
            )

    def _refuse_absent_files(self, source: Catalog, samples: FirstSamples) -> None:
        """Raise for a column in `files` that the first rows lack, unless `fields` has it."""
        picked = {
            field for name in samples.picker.choices for field in samples.picker.choices_here(name)
        }
        absent = source.file_folders.keys() - picked
        if not (absent and source.starts[-1]):
            return
        seen: set[str] = set()
        for stored in itertools.islice(samples.glances(), LOOKED_AT):
            seen.update(stored)
            if absent <= seen:
                return
        raise ConfigError(
            f"{source.description}: files names the column {printable(min(absent - seen))!r}, but "
            f"the rows have {first_few(sorted(seen), 10)}. If the column is rare, list it in "
            "fields with a ? at its end"
        )

    def _refuse_absent_times(self, catalog: Catalog, sources: Sequence[FirstSamples]) -> None:
        """Raise if the first samples have a sound or a video, but no field for its clip's times."""
        decode = self._settings.for_samples_of(catalog.name).decode or {}
        if not any(kind.time_paths for kind in decode.values()):
            return
        seen: set[str] = set()
        paths: set[str] = set()
        for samples in sources:
            for stored in itertools.islice(samples.glances(), KEPT_GLANCES):
                seen.update(samples.picker.prefix + name for name in stored)
                for column in samples.named(stored):
                    paths.update(configured_kind(column, decode, has_geometry=False).time_paths)
        expand = self._settings.subsets[catalog.name].expand
        absent = [path for path in sorted(paths) if not fields_on_the_way(path, expand, seen)]
        if absent and not self._settings.tolerant:  # which lets first samples lack a field
            raise ConfigError(
                f"{catalog.description}: a clip names the value {printable(absent[0])!r}, "
                f"but the samples have {first_few(sorted(seen), 10)}. Give seconds, a stored value "
                "such as json.start, or for start the word random"
            )

    def refuse_unmatched(self) -> None:
        """Raise for a name in `decode` that no subset has."""
        if names := self._unmatched.keys() - self._matched:
            name = min(names)
            raise ConfigError(
                f"decode names the field {printable(name)!r}, but the samples have "
                f"{first_few(sorted(self._unmatched[name]), 10)}. If the field is rare, list it in "
                "fields with a ? at its end. Keys inside a file are reached only through fields, "
                "as in {boxes: json.boxes}"
            )
