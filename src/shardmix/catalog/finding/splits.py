"""Keeps a subset to one split of its dataset, so that validation and test data stay out of training.

The manifests of Energon and timm state their splits, and train is the default. For other shards, `split_names` goes
by their names, and there is no default.
"""

from collections.abc import Mapping, Sequence

from shardmix.catalog.finding import split_names
from shardmix.catalog.finding.folders import common_folder
from shardmix.catalog.finding.manifests import Manifest, common_name, root_of
from shardmix.catalog.finding.patterns import Found
from shardmix.catalog.finding.split_names import ALL, TRAIN
from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError, errors_at
from shardmix.util import urls
from shardmix.util.text import first_few, suggest
from shardmix.util.urls import redact_url


def of_one_split(
    listing: Listing, found: Sequence[Found], manifests: Mapping[str, Manifest], wanted: str | None
) -> Listing:
    """Return the shards of the `wanted` split. `found` says where they came from, and `manifests` lie around them."""
    stated: set[str] = set()  # the shards whose split a manifest tells
    dropped: set[str] = set()
    with_splits = {
        url: manifest for url, manifest in manifests.items() if manifest.splits or manifest.barred
    }
    spellings = {common_name(shard): shard for shard in listing.urls} if with_splits else {}
    for url, manifest in with_splits.items():
        covered = {shard for name, shard in spellings.items() if name in manifest.numbers}
        if not covered:
            continue
        barred = {
            spellings[name] for name in map(common_name, manifest.barred) if name in spellings
        }
        stated |= covered
        dropped |= barred | _outside_the_split(
            url, manifest, covered - barred, spellings, found, wanted
        )
        for shard, keys in manifest.listing.excluded.items():
            if common_name(shard) in spellings:
                listing.excluded[spellings[common_name(shard)]] = keys

    if wanted != ALL:
        _refuse_unknown_splits(listing, stated, manifests)
    if wanted is None:
        _refuse_several_by_name(found, stated, dropped)
    elif wanted != ALL:
        dropped |= _outside_by_name(found, stated, wanted)
    return listing.only([url not in dropped for url in listing.urls]) if dropped else listing


def relative_paths(shards: Sequence[str]) -> tuple[str, list[str]]:
    """Return the name of the folder that holds all of some shards, and their paths below it."""
    addresses = [redact_url(url) if urls.is_pipe(url) else urls.unsigned(url) for url in shards]
    folder = common_folder(addresses)
    return urls.name_of(folder), [address[len(folder) :].removeprefix("/") for address in addresses]


def _outside_the_split(
    url: str,
    manifest: Manifest,
    covered: set[str],
    spellings: Mapping[str, str],
    found: Sequence[Found],
    wanted: str | None,
) -> set[str]:
    """Return those of the `covered` shards that the manifest at `url` does not count to the split."""
    members = {split: spellings.keys() & names for split, names in manifest.names_of_splits.items()}
    present = {
        split: {spellings[name] for name in names} for split, names in members.items() if names
    }
    if wanted == ALL or not (wanted or present):
        return set()
    split = wanted or (TRAIN if len(present) > 1 else next(iter(present)))
    if split not in present:
        raise ConfigError(
            f"split: {redact_url(url)} has no split {split!r} here. {suggest(wanted, present)}"
        )
    outside = covered - present[split]
    named = [
        shard for address in found if address.kind in ("names", "list") for shard in address.shards
    ]
    if wanted is None and (asked_for := outside.intersection(named)):
        raise ConfigError(
            f"{redact_url(min(asked_for))} is among the shards, but {redact_url(url)} does not have it in the "
            f"split {split}. Set split: {split} to leave such shards out, or split: all to read them too"
        )
    return outside


def _refuse_unknown_splits(
    listing: Listing, stated: set[str], manifests: Mapping[str, Manifest]
) -> None:
    for url, manifest in manifests.items():
        if not manifest.lost_splits:
            continue
        inside = f"{root_of(url)}/"
        if any(shard.startswith(inside) and shard not in stated for shard in listing.urls):
            raise ConfigError(
                f"{manifest.lost_splits}. Without that file, validation or test shards cannot be told from the "
                "others. Restore it, or set split: all to read them all"
            )


def _refuse_several_by_name(found: Sequence[Found], stated: set[str], dropped: set[str]) -> None:
    for address in found:
        if address.kind == "names":  # the user has written each of them
            continue
        shards = [url for url in address.shards if url not in dropped]
        if not stated.issuperset(shards):
            with errors_at(redact_url(address.text)):
                split_names.refuse_several(relative_paths(shards)[1])


def _outside_by_name(found: Sequence[Found], stated: set[str], wanted: str) -> set[str]:
    """Return the shards whose names tell another split. An address whose names tell none is read whole."""
    outside: set[str] = set()
    others: set[str] = set()
    has_wanted = bool(stated)
    for address in found:
        shards = [url for url in address.shards if url not in stated]
        if not shards:
            continue
        folder, paths = relative_paths(shards)
        members = split_names.members_of(wanted, folder, paths)
        if members is None:
            continue
        outside.update(url for url, is_member in zip(shards, members) if not is_member)
        others |= split_names.names_among(folder, paths)
        has_wanted |= any(members)
    if has_wanted:
        return outside
    if others:
        raise ConfigError(
            f"split: no shard is named as one of {wanted!r}. The names tell {first_few(sorted(others))}"
        )
    raise ConfigError(
        f"split: {wanted!r} is set, but neither the shards' names nor an Energon or timm manifest tell a split. "
        "Remove split"
    )
