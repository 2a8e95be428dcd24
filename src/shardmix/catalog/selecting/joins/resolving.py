"""Decides how a join's partners are found, and refuses a join that would give wrong ones.

Where the two sides' shards correspond one to one, are large or remote, and every sample must have a
partner, nothing is matched up front. A reader then matches a pair of shards when it first comes to
it, unless `shardmix index` has done that. Otherwise all keys are matched when the subset is opened.
"""

import functools
from collections.abc import Iterator

import numpy as np

from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.joins import matching, shard_pairs
from shardmix.catalog.selecting.joins.matching import PairMatch
from shardmix.catalog.selecting.joins.partner_files import PartnerFile
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.values import keys_of
from shardmix.catalog.shard_start import first_of, peek_at_fields
from shardmix.errors import ConfigError
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints
from shardmix.util.text import printable
from shardmix.util.threads import in_order

_PROBED_PAIRS = 8  # of shards, which are matched to see whether all pairs correspond
_QUICK_BYTES = 2**28  # up to this size, the keys of local shards are all matched at the start
_SET_KEYS = "Set key, on the subset and on the join, to the column that identifies a row"


def resolve(catalog: Catalog, name: str, other: Catalog, missing: str, storage: Storage) -> Join:
    """Join a subset's shards with others.

    Args:
        catalog: The subset's own shards.
        name: The join's name.
        other: The join's shards.
        missing: The setting for samples without a partner: error, drop or keep.
        storage: Has the subset's options.
    """
    if goes_by_number(catalog, other):
        join = _join_by_number(catalog, name, other, missing)
    else:
        join = _join_by_key(catalog, name, other, missing, storage)
    matches_nothing = join.partners is not None and join.partners.max(initial=-1) < 0
    if missing == "keep" and matches_nothing and catalog.starts[-1]:
        reason = _why_no_partner(join, storage)
        raise ConfigError(f"{catalog.description}: no sample has a partner, since {reason}")
    return join


def goes_by_number(catalog: Catalog, other: Catalog) -> bool:
    """Tell whether neither side has keys, so that rows match by number in like-named files."""
    return catalog.has_numbered_keys and other.has_numbered_keys


def partners_in(catalog: Catalog, join: Join, shard: int, storage: Storage) -> Ints:
    """Return the number of each of a shard's partners in the join's stored order, or -1."""
    if join.partners is not None:
        return join.partners[catalog.starts[shard] : catalog.starts[shard + 1]].astype(np.int64)
    assert join.partner_shards is not None
    if goes_by_number(catalog, join.catalog):
        return _partners_by_number(catalog, join.catalog, join.partner_shards, shard)
    return matching.partners_in_pair(catalog, join.catalog, join.partner_shards, storage, shard)


def files_for_index(
    catalog: Catalog, other: Catalog, storage: Storage
) -> Iterator[tuple[str, bytes]]:
    """Yield the URL and content of each `PartnerFile` that the shared index lacks or has wrong.

    All pairs are matched again, since reordering its rows may not change a file's fingerprint.
    """
    if goes_by_number(catalog, other):
        return
    pairs = shard_pairs.pairs_by_name(catalog, other)
    if pairs is None:
        return

    def changed_file(shard: int) -> tuple[str, bytes] | None:
        their_shard = int(pairs[shard])
        file = PartnerFile.of(catalog, shard, other, their_shard)
        if file is None:
            return None
        partners = matching.match_pair(catalog, other, pairs, storage, shard).partners
        data = file.encode(partners - other.starts[their_shard], storage)
        return None if data == storage.find(file.url) else (file.url, data)

    yield from filter(None, each_shard(catalog, changed_file, matching.progress_title(other)))


def _join_by_number(catalog: Catalog, name: str, other: Catalog, missing: str) -> Join:
    pairs = shard_pairs.pairs_by_stem(catalog, other)
    for shard, their_shard in enumerate(pairs.tolist()):
        if their_shard == shard_pairs.AMBIGUOUS:
            raise ConfigError(
                f"{catalog.describe_shard(shard)}: its name and folders do not tell which file of "
                f"the join {printable(name)!r} belongs to it. {_SET_KEYS}"
            )
        if their_shard != shard_pairs.UNPAIRED:
            _refuse_unequal_counts(catalog, shard, other, their_shard)
    if _pairs_have_room(catalog, other, pairs):
        return Join(name, other, missing, pairs, None)
    partners, by_shard = matching.no_partners(catalog, other)
    for shard in np.flatnonzero(pairs >= 0).tolist():
        by_shard[shard][:] = _partners_by_number(catalog, other, pairs, shard)
    return Join(name, other, missing, None, partners)


def _refuse_unequal_counts(catalog: Catalog, shard: int, other: Catalog, their_shard: int) -> None:
    if shard in catalog.damaged or their_shard in other.damaged:
        return
    count = catalog.rows["count"][shard]
    their_count = other.rows["count"][their_shard]
    if their_count and their_count != count:
        raise ConfigError(
            f"{catalog.describe_shard(shard)}: it has {count:,} rows, but "
            f"{urls.redact_url(other.url(their_shard))} has {their_count:,}, so rows with the same "
            f"number need not belong together. {_SET_KEYS}"
        )


def _pairs_have_room(catalog: Catalog, other: Catalog, pairs: Ints) -> bool:
    """Tell whether every shard has a counterpart with at least as many samples."""
    return bool(pairs.min() >= 0 and (other.rows["count"][pairs] >= catalog.rows["count"]).all())


def _partners_by_number(catalog: Catalog, other: Catalog, pairs: Ints, shard: int) -> Ints:
    their_shard = pairs[shard]
    partners = other.starts[their_shard] + np.arange(catalog.rows["count"][shard])
    return np.where(partners < other.starts[their_shard + 1], partners, -1)


def _join_by_key(
    catalog: Catalog, name: str, other: Catalog, missing: str, storage: Storage
) -> Join:
    pairs = shard_pairs.pairs_by_name(catalog, other)
    probes = [] if pairs is None else _probe_pairs(catalog, other, pairs, storage)
    shards_correspond = (
        pairs is not None
        and bool(probes)
        and all((probe.partners >= 0).all() for probe in probes)
        and _pairs_have_room(catalog, other, pairs)
    )
    # To drop samples, all those without a partner must be known before the plan is made.
    partner_shards = pairs if shards_correspond and missing != "drop" else None
    if partner_shards is not None:
        probed_all = len(probes) == np.count_nonzero(catalog.rows["count"])
        if probed_all or (missing == "error" and not _is_quick_to_match(catalog, other)):
            return Join(name, other, missing, partner_shards, None)

    def match() -> prepared.Result:
        probed_keys = [probe.keys for probe in probes]
        partners = matching.match_all(catalog, other, pairs, probed_keys, storage)
        if pairs is None:
            _refuse_borrowed_partners(catalog, other, partners)
        return {}, partners

    _, partners = prepared.once([catalog, other], storage, lambda: "join by key", match)
    return Join(name, other, missing, partner_shards, partners)


def _probe_pairs(
    catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage
) -> list[PairMatch]:
    """Match a few pairs, spread evenly over the shards that have samples."""
    filled = np.flatnonzero(catalog.rows["count"])
    if not len(filled):
        return []
    spread = np.linspace(0, len(filled) - 1, _PROBED_PAIRS).astype(int)
    shards = np.unique(filled[spread]).tolist()
    match = functools.partial(matching.match_pair, catalog, other, pairs, storage)
    probes = list(in_order(match, shards, _PROBED_PAIRS, matching.progress_title(other)))
    if matching.goes_by_status(catalog, other):
        _check_first_key(catalog, shards[0], probes[0].keys[0], storage)
    return probes


def _is_quick_to_match(catalog: Catalog, other: Catalog) -> bool:
    """Tell whether all keys can be matched now, so that a missing one does not end a run later."""
    return all(
        not side.remote and side.starts[-1] * side.sample_bytes <= _QUICK_BYTES
        for side in (catalog, other)
    )


def _check_first_key(catalog: Catalog, shard: int, expected: str | None, storage: Storage) -> None:
    """Refuse rows that were taken as a list of a tar's samples, if it begins with another key."""
    if catalog.origin(shard).offsets is not None or expected is None:
        return
    key, fields = first_of(peek_at_fields(catalog.format, storage, catalog.url(shard))) or ("", {})
    if fields and key != expected:
        raise ConfigError(
            f"{catalog.describe_shard(shard)}, sample {printable(key)!r}: {wrong_partner(expected)}"
        )


def _refuse_borrowed_partners(catalog: Catalog, other: Catalog, partners: Ints) -> None:
    """Refuse a join that covers only some shards, where each shard seems to number its keys anew.

    The samples of a shard that has no counterpart would get the partners of another shard's.
    """
    pairs = shard_pairs.pairs_by_stem(catalog, other)
    if pairs.max() < 0:
        return
    by_shard = np.split(partners, catalog.starts[1:-1])
    is_taken = np.zeros(other.starts[-1], bool)
    for shard in np.flatnonzero(pairs >= 0).tolist():
        matched = by_shard[shard][by_shard[shard] >= 0]
        their_shards, _ = other.locate(matched)
        if len(np.unique(matched)) < len(matched) or (their_shards != pairs[shard]).any():
            return  # so keys refer to the whole join, as those of questions do to their pictures
        is_taken[matched] = True
    for shard in np.flatnonzero(pairs == shard_pairs.UNPAIRED).tolist():
        matched = by_shard[shard][by_shard[shard] >= 0]
        borrowed = matched[is_taken[matched]]
        if len(borrowed):
            their_shards, _ = other.locate(borrowed[:1])
            their_url = urls.redact_url(other.url(int(their_shards[0])))
            raise ConfigError(
                f"{catalog.describe_shard(shard)}: the join {printable(other.join)!r} has no file "
                f"of its name, and its keys are in {their_url}, which is named after another "
                "shard. If equal keys mean the same in all shards, rename that file. Otherwise "
                "list only the shards that the join covers"
            )


def no_partner(join: Join, storage: Storage | None = None) -> str:
    """Return the message for a sample without a partner. With a storage, it shows a real key."""
    return f"{_why_no_partner(join, storage)}. To go on without it, set missing to drop or keep"


def wrong_partner(key: str) -> str:
    """Return the message for a partner that was found by its position and has another key."""
    return f"its partner has the key {printable(key)!r}. Run `shardmix index` on both sides"


def _why_no_partner(join: Join, storage: Storage | None) -> str:
    other = join.catalog
    searched = f"the join {printable(join.name)!r}"
    if join.partners is None:
        searched = f"the file of the same name in {searched}"
    reason = f"no such key is in {searched}"
    if storage and other.starts[-1]:
        key = keys_of(other, other.first_shard, storage.with_options(other.storage_options))[0]
        if key is None:
            reason += f", whose first row has no {printable(other.key)!r}"
        else:
            reason += f", whose first key is {printable(key)!r}"
    if other.has_numbered_keys:
        reason += ". Set its key to the column that has the keys"
    return reason
