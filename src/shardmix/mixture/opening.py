"""Opens the subsets of a config, each once, and shares the result with worker processes."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from cachetools import LRUCache

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.opening import open_subset
from shardmix.catalog.selecting.by_length import arranged
from shardmix.catalog.selecting.first_picture import sized_by_first_picture
from shardmix.catalog.selecting.lengths import Lengths, LengthSource
from shardmix.catalog.selecting.selection import SampleList, Selection, select
from shardmix.catalog.selecting.tokens.tokenizer import tokenizer_of
from shardmix.config import files
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.formats.registry import is_shard
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.shared_memory import SharedPickle, starting_a_process
from shardmix.util.text import printable
from shardmix.util.threads import ThreadPool, in_order
from shardmix.util.urls import redact_url

_KEPT_SELECTIONS = 2  # of each subset: the one in use, and the one for the next epoch


def load_settings(
    path: str | os.PathLike[str], replaced: Mapping[str, Any] | None = None
) -> Settings:
    """The settings in a config file. Those in `replaced` take the place of its top-level keys."""
    return files.load(config_path(path), replaced)


def config_path(path: str | os.PathLike[str]) -> str:
    """The path of a config file. A shard in its place is a common mistake, and is named as that."""
    if is_shard(name := os.fspath(path)):
        example = "subsets: {name: SHARDS}"
        raise ConfigError(
            f"{redact_url(name)} is a shard, and a config is needed here, such as: {example}"
        )
    return name


class SubsetOpener:
    """Makes catalogs and selections, and keeps them for all mixtures of the same settings.

    `examine` is called with each new mixture. It looks at the first samples of subsets not yet in `inferred_kinds`,
    which takes the decoders of a higher layer. A mixture that is only planned can do without it.
    """

    def __init__(self, settings: Settings, examine: Callable[[Any], None] | None = None) -> None:
        self.settings, self.examine = settings, examine
        self.inferred_kinds: dict[str, InferredKinds] = {}  # by subset
        self.id = (
            uuid.uuid4().hex
        )  # tells this mix's warnings from those of others, also in its workers
        self.traffic: Counter[str] = Counter()  # the remote reads that opening took
        self.configured: list[str] = []  # the subsets of the mixture that has no overrides
        self.tokenizer = tokenizer_of(settings)
        self._catalogs: dict[str, Catalog] = {}
        self._selections: dict[str, LRUCache[SampleList | None, Selection]] = {}
        self._shared: SharedPickle | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        opened: Any = self._catalogs, self._selections
        if starting_a_process():
            opened = self._shared = self._shared or SharedPickle(opened)
        examined = self.examine, self.inferred_kinds
        return (
            self.settings,
            self.id,
            self.traffic,
            self.configured,
            self.tokenizer,
            examined,
            opened,
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.settings, self.id, self.traffic, self.configured, self.tokenizer, examined, opened = (
            state
        )
        self.examine, self.inferred_kinds = examined
        self._catalogs, self._selections = (
            opened.load() if isinstance(opened, SharedPickle) else opened
        )
        self._shared = None

    def lengths_of(self, catalog: Catalog, storage: Storage) -> Lengths | None:
        """None if the settings ask for no lengths."""
        source = LengthSource.of(self.settings, catalog.name, self.tokenizer)
        return source and Lengths(catalog, source, storage)

    def open(
        self, names: list[str], samples: Mapping[str, SampleList]
    ) -> list[tuple[Catalog, Selection]]:
        """Open some subsets side by side. `samples` has the lists that `update_indices` gave for some of them."""
        manifests, monitor = ManifestCache(), Monitor()
        requests = ThreadPool(self.settings.network.concurrency)

        def open_one(name: str) -> tuple[Catalog, Selection]:
            subset, listed = self.settings.subsets[name], samples.get(name)
            storage = Storage(subset.storage_options, self.settings, monitor, requests)
            if name not in self._catalogs:
                self._catalogs[name] = open_subset(name, self.settings, storage, manifests)
            selections = self._selections.setdefault(name, LRUCache(_KEPT_SELECTIONS))
            if listed not in selections:
                catalog = self._catalogs[name]
                subset = sized_by_first_picture(
                    self.settings, name, catalog.format, catalog.url(catalog.first_shard), storage
                )
                selection = select(catalog, subset, listed, storage)
                if (lengths := self.lengths_of(catalog, storage)) and catalog.starts[-1]:
                    selection = arranged(catalog, selection, lengths, self.settings, storage)
                selections[listed], self._shared = selection, None
            return self._catalogs[name], selections[listed]

        try:
            if all(
                name in self._catalogs for name in names
            ):  # as in every worker, which then starts no threads
                opened = list(map(open_one, names))
            else:
                opened = list(
                    in_order(
                        open_one,
                        names,
                        SUBSETS_AT_ONCE,
                        "Opening subsets" if len(names) > 1 else None,
                    )
                )
        finally:
            monitor.stopped.set()  # after an error or Ctrl-C, the other subsets give up
            requests.shutdown()
            self.traffic.update(monitor.take())
        self._refuse_idle_blocklists(opened)
        return opened

    def _refuse_idle_blocklists(self, opened: list[tuple[Catalog, Selection]]) -> None:
        """Refuse a blocklist that matches no sample, unless it does in another subset.

        One list often serves a whole mix, and a match anywhere shows that its values have the right form.
        """
        idle = [
            (catalog, listed)
            for catalog, selection in opened
            for listed in selection.blocklists
            if listed.refusal
        ]
        working = self._working_blocklists() if idle else set()
        for catalog, listed in idle:
            if listed.identity(self.settings.subsets[catalog.name]) not in working:
                setting = f"where.{printable(listed.path)}.{listed.setting}"
                raise ConfigError(f"{catalog.description}: {setting}: {listed.refusal}")

    def _working_blocklists(self) -> set[object]:
        """Those of subsets that have since lost their weight count too."""
        working: set[object] = set()
        for name, selections in self._selections.items():
            for selection in selections.values():
                matched = [listed for listed in selection.blocklists if not listed.refusal]
                working.update(listed.identity(self.settings.subsets[name]) for listed in matched)
        return working
