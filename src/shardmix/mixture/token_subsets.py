"""Opens subsets of token files under `pack.fit: cut`, whose catalogs have stretches for samples."""

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.opening import open_subset
from shardmix.catalog.selecting import token_views
from shardmix.catalog.selecting.holdout import divide
from shardmix.catalog.selecting.sample_set import Runs
from shardmix.catalog.selecting.selection import Selection, select
from shardmix.config.settings import Settings
from shardmix.mixture.items.building import OpenedSubset
from shardmix.mixture.items.stretch_rows import StretchRows
from shardmix.storage.storage import Storage


class DocumentViews:
    """Counts the documents of a catalog of stretches when they are first needed, and keeps them."""

    def __init__(self) -> None:
        self._by_name: dict[str, Catalog] = {}

    def of(self, catalog: Catalog, settings: Settings, storage: Storage | None = None) -> Catalog:
        """Return a catalog of the same shards whose samples are no stretches."""
        if not catalog.stretch_tokens:
            return catalog
        if catalog.name not in self._by_name:
            storage = storage or Storage(catalog.storage_options, settings)
            view = open_subset(catalog.name, settings, storage, ManifestCache())
            token_views.refuse_other_files(catalog, view)
            self._by_name[catalog.name] = view
        return self._by_name[catalog.name]


def cut_by_size(
    stretches: Catalog,
    settings: Settings,
    views: DocumentViews,
    used: Runs | None,
    storage: Storage,
) -> OpenedSubset:
    """Make the rows of a catalog of stretches. Only a hold-out has its documents counted.

    Args:
        used: The tokens that an earlier run has used, which the first pass leaves out.
    """
    total = int(token_views.token_starts_of(stretches)[-1])
    held = Runs.joined([])
    division = None
    if settings.has_holdout:  # even without one of its own, it could train on another's
        documents = views.of(stretches, settings, storage)
        everything = select(documents, settings.subsets[documents.name], None, storage)
        division = divide(documents, everything, settings, False, storage).division
        if division:
            held = token_views.tokens_of(division.held, documents, stretches, storage)
    pack = settings.token_pack_of(stretches.name)
    assert pack is not None
    rows = StretchRows(stretches, pack, held if settings.is_held_out else held.complement(total))
    if used is not None:
        rows.leave_out(used)
    selection = Selection({None: rows.selected}, lacking={}, damaged={}, division=division)
    return OpenedSubset(stretches, selection, {None: rows}, used=None)
