"""Keeps a subset to one split of its dataset, so that held-out data stays out of training.

The manifests of Energon and timm state the split of each shard, and there train is the default. For
other shards `split_names` guesses it from their paths, and there is no default.
"""

from collections.abc import Mapping, Sequence

from shardmix.catalog.finding import split_names
from shardmix.catalog.finding.folders import common_folder
from shardmix.catalog.finding.manifests import Manifest, canonical_name, dataset_root
from shardmix.catalog.finding.patterns import ResolvedAddress
from shardmix.catalog.finding.split_names import TRAIN
from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError, errors_at
from shardmix.util import urls
from shardmix.util.text import first_few, suggest
from shardmix.util.urls import redact_url

_ALL = "all"


def keep_one_split(
    listing: Listing,
    addresses: Sequence[ResolvedAddress],
    manifests: Mapping[str, Manifest],
    wanted: str | None,
) -> Listing:
    """Return the shards of the `wanted` split.

    Args:
        listing: All shards of the subset. Keys that a manifest excludes are noted in it.
        addresses: Where those shards came from.
        manifests: The manifests that were found in and above the shards' folders, by URL.
        wanted: The `split` setting. It may be ``all``, or None if it is not set.
    """
    stated, dropped = _apply_manifests(listing, addresses, manifests, wanted)
    if wanted != _ALL:
        _refuse_unreadable_splits(listing, stated, manifests)
        if wanted is None:
            _refuse_several_by_name(addresses, stated, dropped)
        else:
            dropped |= _other_splits_by_name(addresses, stated, wanted)
    if not dropped:
        return listing
    return listing.only([url not in dropped for url in listing.urls])


def relative_paths(shards: Sequence[str]) -> tuple[str, list[str]]:
    """Return the name of the folder that holds all the `shards`, and their paths below it."""
    addresses = [redact_url(url) if urls.is_pipe(url) else urls.unsigned(url) for url in shards]
    folder = common_folder(addresses)
    paths = [address[len(folder) :].removeprefix("/") for address in addresses]
    return urls.name_of(folder), paths


def _apply_manifests(
    listing: Listing,
    addresses: Sequence[ResolvedAddress],
    manifests: Mapping[str, Manifest],
    wanted: str | None,
) -> tuple[set[str], set[str]]:
    """Return the shards whose split a manifest states, and those of them that are to be dropped."""
    stated: set[str] = set()
    dropped: set[str] = set()
    with_splits = {
        url: manifest
        for url, manifest in manifests.items()
        if manifest.splits or manifest.excluded_shards
    }
    if not with_splits:
        return stated, dropped

    # The user and a manifest may spell a shard's URL differently.
    shard_by_name = {canonical_name(shard): shard for shard in listing.urls}
    for url, manifest in with_splits.items():
        covered = {shard for name, shard in shard_by_name.items() if name in manifest.entry_numbers}
        if not covered:
            continue
        excluded = _look_up(set(map(canonical_name, manifest.excluded_shards)), shard_by_name)
        stated |= covered
        dropped |= excluded
        _copy_excluded_keys(manifest, listing, shard_by_name)

        shards_by_split = _shards_by_split(manifest, shard_by_name)
        split = _choose_split(url, list(shards_by_split), wanted)
        if split is None:
            continue
        of_other_splits = covered - excluded - shards_by_split[split]
        if wanted is None:
            _refuse_dropping_named_shards(of_other_splits, addresses, url, split)
        dropped |= of_other_splits
    return stated, dropped


def _look_up(names: set[str], shard_by_name: Mapping[str, str]) -> set[str]:
    """Return those of the subset's shards that have one of these canonical `names`."""
    return {shard_by_name[name] for name in shard_by_name.keys() & names}


def _copy_excluded_keys(
    manifest: Manifest, listing: Listing, shard_by_name: Mapping[str, str]
) -> None:
    for url, keys in manifest.listing.excluded.items():
        if shard := shard_by_name.get(canonical_name(url)):
            listing.excluded[shard] = keys


def _shards_by_split(manifest: Manifest, shard_by_name: Mapping[str, str]) -> dict[str, set[str]]:
    """Return the subset's shards in each split of a manifest. Splits with none are left out."""
    shards_by_split = {}
    for split, names in manifest.names_by_split.items():
        if shards := _look_up(names, shard_by_name):
            shards_by_split[split] = shards
    return shards_by_split


def _choose_split(manifest_url: str, available: list[str], wanted: str | None) -> str | None:
    """Return which of a manifest's `available` splits to read, or None to read all shards."""
    if wanted == _ALL:
        return None
    if wanted:
        split = wanted
    elif not available:
        return None
    elif len(available) == 1:
        split = available[0]
    else:
        split = TRAIN
    if split not in available:
        raise ConfigError(
            f"split: {redact_url(manifest_url)} has no split {split!r} among these shards. "
            f"{suggest(wanted, available)}"
        )
    return split


def _refuse_dropping_named_shards(
    dropped: set[str], addresses: Sequence[ResolvedAddress], manifest_url: str, split: str
) -> None:
    """Refuse to let the default split drop shards that the user has named one by one."""
    named: set[str] = set()
    for address in addresses:
        if address.kind in ("names", "list"):
            named.update(dropped.intersection(address.shards))
    if named:
        raise ConfigError(
            f"{redact_url(min(named))} is among the shards, but {redact_url(manifest_url)} does "
            f"not have it in the split {split}. Set split: {split} to leave such shards out, or "
            "split: all to read them too"
        )


def _refuse_unreadable_splits(
    listing: Listing, stated: set[str], manifests: Mapping[str, Manifest]
) -> None:
    """Refuse shards whose split only a missing or corrupt file could have stated."""
    for url, manifest in manifests.items():
        if not manifest.splits_error:
            continue
        root = f"{dataset_root(url)}/"
        if any(shard.startswith(root) and shard not in stated for shard in listing.urls):
            raise ConfigError(
                f"{manifest.splits_error}. Without that file, validation or test shards cannot be "
                "told from the others. Restore it, or set split: all to read them all"
            )


def _refuse_several_by_name(
    addresses: Sequence[ResolvedAddress], stated: set[str], dropped: set[str]
) -> None:
    for address in addresses:
        if address.kind == "names":  # the user has written each of them, and so means them
            continue
        shards = [url for url in address.shards if url not in dropped]
        if stated.issuperset(shards):
            continue
        _, paths = relative_paths(shards)
        with errors_at(redact_url(address.text)):
            split_names.refuse_several_splits(paths)


def _other_splits_by_name(
    addresses: Sequence[ResolvedAddress], stated: set[str], wanted: str
) -> set[str]:
    """Return the shards whose paths say that they are not in the `wanted` split.

    An address whose paths tell no split at all is read whole.
    """
    of_other_splits: set[str] = set()
    splits_seen: set[str] = set()
    found_wanted = bool(stated)  # a manifest that lacks it has raised an error by now
    for address in addresses:
        shards = [url for url in address.shards if url not in stated]
        if not shards:
            continue
        folder_name, paths = relative_paths(shards)
        are_wanted = split_names.are_in_split(wanted, folder_name, paths)
        if are_wanted is None:
            continue
        of_other_splits.update(url for url, is_wanted in zip(shards, are_wanted) if not is_wanted)
        splits_seen |= split_names.splits_among(folder_name, paths)
        found_wanted |= any(are_wanted)

    if found_wanted:
        return of_other_splits
    if splits_seen:
        raise ConfigError(
            f"split: no shard's name has the split {wanted!r}. Choose from: "
            f"{first_few(sorted(splits_seen))}"
        )
    raise ConfigError(
        f"split: {wanted!r} is set, but the shards have no splits, either in their names or in an "
        "Energon or timm manifest. Remove split"
    )
