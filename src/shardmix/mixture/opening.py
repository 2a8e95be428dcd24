"""Opens the subsets of a config, each once, and shares the result with worker processes."""

import functools
import itertools
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.first_fields import first_fields_of_sides, outline_of
from shardmix.catalog.indexing.stretch_counts import stretch_tokens_for
from shardmix.catalog.opening import open_subset
from shardmix.catalog.selecting.entries import expand
from shardmix.catalog.selecting.first_picture import sized_by_first_picture
from shardmix.catalog.selecting.holdout import divide
from shardmix.catalog.selecting.lengths import Lengths, LengthSource
from shardmix.catalog.selecting.selection import SampleList, select
from shardmix.catalog.selecting.tokens.first_tokens import check_first_tokens
from shardmix.catalog.selecting.tokens.stored_field import field_of_stored_ids
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizers
from shardmix.catalog.selecting.values import gathering
from shardmix.catalog.value_functions import SourceOfSamples, ValueFunction, value_functions
from shardmix.config import files
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.formats.registry import MEGATRON, is_shard
from shardmix.mixture.earlier_use import EarlierUse
from shardmix.mixture.holdout import refuse_leaks
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.mixture.items.building import OpenedSubset, with_items
from shardmix.mixture.token_subsets import DocumentViews, cut_by_size
from shardmix.mixture.used_file import UsedFile
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.shared_memory import SharedPickle, starting_a_process
from shardmix.util.text import printable
from shardmix.util.threads import ThreadPool, in_order_if_waiting
from shardmix.util.urls import is_path, redact_url

_KEPT_SELECTIONS = 2  # of each subset: the one in use, and the one for the next epoch
# These may be large, so spawned workers map one copy of them.
_SHARED_ATTRIBUTES = ("after", "earlier_use", "document_views", "_catalogs", "_selections")


def load_settings(
    path: str | os.PathLike[str], replaced: Mapping[str, Any] | None = None
) -> Settings:
    """Read a config file. The settings in `replaced` take the place of its top-level keys."""
    return files.load(config_path(path), replaced)


def config_path(path: str | os.PathLike[str]) -> str:
    """Return the path of a config file as a string. Refuse a shard, which is a common mistake."""
    if is_shard(name := os.fspath(path)):
        example = "subsets: {name: SHARDS}"
        raise ConfigError(
            f"{redact_url(name)} is a shard, and a config is needed here, such as: {example}"
        )
    return name


class SubsetOpener:
    """Makes catalogs and selections, and keeps them for all mixtures of the same settings.

    Args:
        samples: Makes the samples for the functions in `values`, which takes the decoders of a
            higher layer. A mix that has no such functions can do without it.
        parent: That of another mix of the same subsets. Its functions are used, with the samples
            that they get there, so that no value differs or is gathered again.

    Attributes:
        settings: The user's, with the subsets marked that have turned out to store token ids.
        examine: Is called with each new mixture, to look at the first samples of subsets that are
            not yet in `inferred_kinds`. That takes the decoders of a higher layer. A mixture that
            is only planned can do without it.
        functions: Those of each opened subset's `values`.
        inferred_kinds: The kinds of each subset's fields.
        id: Tells this mix's warnings from those of others, also in its workers.
        traffic: The remote reads that opening took.
        configured: The subsets of the mixture that has no overrides.
        after: The file that the setting of that name gives.
        earlier_use: Finds what that file has as used in the present shards.
        document_views: Has the documents of the subsets that are cut by size.
    """

    def __init__(
        self,
        settings: Settings,
        examine: Callable[[Any], None] | None = None,
        samples: SourceOfSamples | None = None,
        parent: "SubsetOpener | None" = None,
    ) -> None:
        self.settings = settings
        self.examine = examine
        self.inferred_kinds: dict[str, InferredKinds] = {}
        self.id = uuid.uuid4().hex
        self.traffic: Counter[str] = Counter()
        self.configured: list[str] = []
        self.tokenizers = Tokenizers(settings)
        self.after = (
            UsedFile.read(settings.after, Storage({}, settings)) if settings.after else None
        )
        self.document_views = DocumentViews()
        self.earlier_use = EarlierUse(self.after, self.document_views)
        self.functions: dict[str, dict[str, ValueFunction]]
        self.functions = dict(parent.functions) if parent else {}
        self._source_of_samples = samples
        self._without_leaks: set[str] = set()  # the configured subsets that have been checked
        self._catalogs: dict[str, Catalog] = {}
        self._selections: dict[str, LRUCache[SampleList | None, OpenedSubset]] = {}
        self._shared: SharedPickle | None = None  # what is opened, as spawned workers map them

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        opened: Any = {name: vars(self)[name] for name in _SHARED_ATTRIBUTES}
        if starting_a_process():
            opened = self._shared = self._shared or SharedPickle(opened)
        return vars(self) | dict.fromkeys([*_SHARED_ATTRIBUTES, "_shared"]), opened

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        attributes, opened = state
        vars(self).update(attributes)
        if isinstance(opened, SharedPickle):
            opened = opened.load()
        vars(self).update(opened)

    def lengths_of(self, catalog: Catalog, storage: Storage) -> Lengths | None:
        """Return the lengths of a subset's samples, or None if the settings ask for none."""
        source = LengthSource.of(self.settings, catalog.name, self.tokenizers)
        return source and Lengths(catalog, source, storage)

    def open(self, names: list[str], samples: Mapping[str, SampleList]) -> list[OpenedSubset]:
        """Open some subsets side by side.

        Args:
            names: Subsets of the config.
            samples: The lists that `update_indices` gave for some of them.
        """
        unknown = [name for name in names if name not in self.functions]
        self.functions |= value_functions(self.settings, unknown, self._source_of_samples)
        manifests = ManifestCache()
        monitor = Monitor()
        requests = ThreadPool(self.settings.network.concurrency)
        changing_settings = threading.Lock()

        def storage_of(name: str) -> Storage:
            options = self.settings.subsets[name].storage_options
            return Storage(options, self.settings, monitor, requests)

        def catalog_of(name: str, storage: Storage) -> Catalog:
            if name not in self._catalogs:
                stretch = stretch_tokens_for(self.settings, name)
                catalog = open_subset(name, self.settings, storage, manifests, stretch)
                if catalog.format.name == MEGATRON.name and not self.settings.subsets[name].format:
                    with changing_settings:
                        self.settings = self.settings.with_format(name, MEGATRON.name)
                if tokenizer := self.tokenizers.of(self.settings, name):
                    check_first_tokens(catalog, self.settings, tokenizer, storage)
                first_fields = first_fields_of_sides(catalog, storage)
                if field := field_of_stored_ids(self.settings, name, first_fields):
                    with changing_settings:
                        self.settings = self.settings.with_stored_ids(name, field)
                    # Other fields are now read, and the catalog has their sizes.
                    catalog = open_subset(name, self.settings, storage, manifests)
                if name in self.functions:
                    catalog = replace(catalog, functions=self.functions[name])
                self._catalogs[name] = catalog
            return self._catalogs[name]

        def values_to_gather(name: str) -> list[gathering.GatherJob]:
            storage = storage_of(name)
            return gathering.jobs_for(catalog_of(name, storage), storage)

        def open_one(name: str) -> OpenedSubset:
            storage = storage_of(name)
            catalog = catalog_of(name, storage)
            selections = self._selections.setdefault(name, LRUCache(_KEPT_SELECTIONS))
            listed = samples.get(name)
            if listed not in selections:
                selections[listed] = self._select(catalog, listed, storage)
                self._shared = None
            return selections[listed]

        try:
            # All are open already in every worker, which then starts no threads.
            if all(name in self._catalogs for name in names):
                opened = list(map(open_one, names))
            else:
                title = "Opening subsets" if len(names) > 1 else None
                addresses = (url for name in names for url in self.settings.subsets[name].shards)
                remote = not all(map(is_path, addresses))
                # Functions run between the two rounds of threads, since a fork must not catch one
                # at work. One pool of processes then serves the shards of all subsets.
                new = [name for name in names if name not in self._catalogs]
                with_functions = [name for name in new if name in self.functions]
                jobs = in_order_if_waiting(
                    values_to_gather, with_functions, SUBSETS_AT_ONCE, title, remote
                )
                gathering.run(list(itertools.chain(*jobs)), self.settings)
                opened = list(in_order_if_waiting(open_one, names, SUBSETS_AT_ONCE, title, remote))
        finally:
            monitor.stopped.set()  # after an error or Ctrl-C, this stops the other subsets
            requests.shutdown()
            self.traffic.update(monitor.take())
        if not self.settings.is_held_out:  # which may lack the subsets that these are about
            self._refuse_unmatched_blocklists(opened)
            self._refuse_leaks(names, opened, has_lists=bool(samples))
        return opened

    def _select(
        self, catalog: Catalog, listed: SampleList | None, storage: Storage
    ) -> OpenedSubset:
        """Select a subset's samples, take its side of `holdout`, `expand`, and make its items."""
        if catalog.stretch_tokens and listed is None:
            tokens = self.earlier_use.tokens_in(catalog, self.settings)
            used_runs = tokens.runs if tokens else None
            return cut_by_size(catalog, self.settings, self.document_views, used_runs, storage)
        catalog = self.document_views.of(catalog, self.settings, storage)
        first_url = catalog.url(catalog.first_shard)
        find_outline = functools.partial(outline_of, catalog, catalog.first_shard, storage)
        subset = sized_by_first_picture(
            self.settings, catalog.name, catalog.format, first_url, storage, find_outline
        )
        selection = select(catalog, subset, listed, storage)
        selection = divide(catalog, selection, self.settings, listed is not None, storage)
        selection = expand(catalog, selection, subset, storage)
        lengths = self.lengths_of(catalog, storage)
        used = self.earlier_use.samples_in(catalog, self.settings)
        return with_items(catalog, selection, lengths, self.settings, storage, used)

    def _refuse_leaks(self, names: list[str], opened: list[OpenedSubset], has_lists: bool) -> None:
        """Call `refuse_leaks`, unless these subsets have passed it together."""
        if not has_lists and self._without_leaks.issuperset(names):
            return
        known = [subset for cached in self._selections.values() for subset in cached.values()]
        refuse_leaks(self.settings, opened, known)
        if not has_lists:
            self._without_leaks = set(names)

    def _refuse_unmatched_blocklists(self, opened: list[OpenedSubset]) -> None:
        """Refuse a blocklist that matches no sample, unless it does in another subset.

        One list often serves a whole mix, and a match anywhere shows that its values have the right
        form.
        """
        unmatched = [
            (subset.catalog, blocklist)
            for subset in opened
            for blocklist in subset.selection.blocklists
            if blocklist.refusal
        ]
        if not unmatched:
            return
        matched = self._matched_blocklists()
        for catalog, blocklist in unmatched:
            if blocklist.identity(self.settings.subsets[catalog.name]) not in matched:
                setting = f"where.{printable(blocklist.path)}.{blocklist.setting}"
                raise ConfigError(f"{catalog.description}: {setting}: {blocklist.refusal}")

    def _matched_blocklists(self) -> set[object]:
        """Return the blocklists that match a sample, also in subsets that are no longer drawn."""
        identities: set[object] = set()
        for name, selections in self._selections.items():
            subset = self.settings.subsets[name]
            for opened in selections.values():
                blocklists = opened.selection.blocklists
                matched = [blocklist for blocklist in blocklists if not blocklist.refusal]
                identities.update(blocklist.identity(subset) for blocklist in matched)
        return identities
