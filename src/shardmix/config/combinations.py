"""Refuses the combinations of a mix's settings that cannot work, each with its cause and cure."""

from collections.abc import Mapping
from itertools import pairwise

from shardmix.config.decoding import Crop, Resize, ShortSide, check_clips
from shardmix.config.lengths import (
    ATTENTION_MASK,
    CHAT_OPTIONS,
    SPLITTING,
)
from shardmix.config.subset import choices_in
from shardmix.config.subset_choices import SubsetChoices
from shardmix.config.views import check_stackable


def check_combinations(settings: SubsetChoices) -> None:
    """Raise `ValueError` for the first combination that cannot work."""
    _check_lengths(settings)
    _check_chats(settings)
    _check_too_long(settings)
    _check_pack(settings)
    for name in settings.subsets:
        check_lengths_of(settings, name)
    for name in settings.subsets:
        _check_batches_of(settings, name)
        check_clips(settings.for_samples_of(name).decode or {}, settings.subsets[name].values)
    _check_shared_views(settings)
    _check_schedule(settings)
    _check_amounts(settings)
    _check_holdouts(settings)


def _check_lengths(settings: SubsetChoices) -> None:
    """Refuse settings about lengths where nothing goes by length."""
    if settings.batching == "by_length":
        if settings.pack:
            raise ValueError(
                "pack cannot go with batching: by_length, since its rows all have one length"
            )
        if not settings.batch_budget:
            raise ValueError(
                "batching: by_length needs batch_budget, the most that a batch's size times "
                "its longest length may be"
            )
        return
    for key in ("batch_budget", "buckets"):
        if key in settings.model_fields_set:
            raise ValueError(f"{key} needs batching: by_length")
    in_use = {
        "too_long": settings.given_too_long is not None,
        "no_length": settings.no_length == "drop",
        "raw_lengths": settings.raw_lengths,
    }
    for key, is_used in in_use.items():
        if is_used and not settings.pack:
            raise ValueError(f"{key} needs batching: by_length or pack")


def _check_chats(settings: SubsetChoices) -> None:
    """Refuse settings that only chats can use where there are none, and the reverse."""
    if settings.pack is None:
        return
    packs = {name: settings.pack_of(name) for name in settings.subsets}
    with_chats = {name for name, pack in packs.items() if pack and pack.chat}
    of_mix = {"too_long": settings.given_too_long} | settings.pack.keys_set
    _check_keys_for_chats("pack", of_mix, bool(with_chats), len(with_chats) == len(packs))
    for name, subset in settings.subsets.items():
        if subset.pack:
            has_chats = name in with_chats
            keys = subset.pack.keys_set
            _check_keys_for_chats(f"subsets.{name}.pack", keys, has_chats, has_chats)
    if with_chats and settings.raw_lengths:
        raise ValueError("raw_lengths cannot go with pack.chat, whose template adds all tokens")


def _check_too_long(settings: SubsetChoices) -> None:
    if settings.pack and len({settings.given_too_long, settings.pack.too_long} - {None}) > 1:
        raise ValueError("too_long and pack.too_long differ. Set only one of them")
    for name in settings.subsets:
        too_long = settings.too_long_of(name)
        if too_long in ("split", "truncate") and not settings.token_pack_of(name):
            raise ValueError(
                f"too_long: {too_long} is for packed tokens. A whole sample can only be dropped"
            )


def _check_pack(settings: SubsetChoices) -> None:
    if settings.pack and settings.scales:
        raise ValueError("pack cannot go with scales")
    if settings.packs_tokens and settings.pad:
        raise ValueError("pack cannot go with pad, since it pads its rows itself")
    for name, subset in settings.subsets.items():
        if subset.pack and not settings.pack:
            raise ValueError(f"subsets.{name}.pack needs a pack on the mix, with the length")
        if bool(settings.token_pack_of(name)) != settings.packs_tokens:
            raise ValueError(
                "rows of tokens and rows of whole samples cannot share a mix. Set pack.by for "
                f"both or neither of the subsets {next(iter(settings.subsets))!r} and {name!r}"
            )


def check_lengths_of(settings: SubsetChoices, name: str) -> None:
    """Refuse a subset whose samples could not be measured or packed."""
    samples = settings.for_samples_of(name)
    if settings.batching == "by_length" and not samples.length:
        raise ValueError(f"subset {name!r} needs length, such as json.duration")
    if settings.batching != "by_length" and samples.length:
        raise ValueError(
            "length needs batching: by_length. To pack samples by a stored length, set "
            "pack: {by: ...}"
        )
    pack = settings.token_pack_of(name)
    if pack is None:
        return
    if samples.fields and pack.document_field not in samples.fields:
        raise ValueError(
            f"pack takes the field {pack.document_field!r}, which the fields of subset "
            f"{name!r} leave out"
        )

    def joins_of(pick: str) -> set[str | None]:
        return {settings.subsets[name].source_of(choice)[0] for choice in choices_in(pick)}

    for field, pick in settings.beside_tokens_of(name).items():
        decides_length = field == ATTENTION_MASK or pack.chat
        if decides_length and not joins_of(pick) <= joins_of(settings.document_pick_of(name)):
            raise ValueError(
                f"subset {name!r}: {field} decides a document's length, so it must come from "
                f"the same shards as {pack.document_field}"
            )


def _check_batches_of(settings: SubsetChoices, name: str) -> None:
    """Refuse a subset whose batch size or picture size does not fit the mix's batching."""
    subset = settings.subsets[name]
    if subset.batch_size and not settings.per_subset:
        raise ValueError(f"subsets.{name}.batch_size needs batching: per_subset")
    if subset.split_by == "aspect" and not settings.per_subset:
        raise ValueError(
            f"subsets.{name}.split_by: aspect needs batching: per_subset, to keep its shapes apart"
        )
    samples = settings.for_samples_of(name)
    if settings.scales and samples.resize:
        raise ValueError(f"subset {name!r} has resize, but scales decide the size of every image")
    if samples.views:
        _check_views_of(settings, name)
    else:
        _check_crop(f"subset {name!r}", samples.crop, settings.picture_size(name))


def _check_views_of(settings: SubsetChoices, name: str) -> None:
    views = settings.views_of(name)
    for view_name, view in views.items():
        owner = f"view {view_name!r} of subset {name!r}"
        size = view.resize or settings.picture_size(name)
        _check_crop(owner, view.crop, size)
        check_stackable(view, size, owner)
    has_buckets = settings.subsets[name].split_by == "aspect"
    if (settings.scales or has_buckets) and all(view.resize for view in views.values()):
        raise ValueError(
            f"{'scales' if settings.scales else 'aspect buckets'} would size none of the views of "
            f"subset {name!r}, since each has its own resize. Remove it from those that are to "
            "follow them"
        )


def _check_shared_views(settings: SubsetChoices) -> None:
    """Refuse subsets whose pictures would have different names or counts in one batch."""
    if settings.per_subset or not settings.view_names:
        return
    counts = {
        name: {view_name: view.count for view_name, view in settings.views_of(name).items()}
        for name in filter(settings.has_geometry, settings.subsets)
    }
    for one, other in pairwise(counts):
        if counts[one] != counts[other]:
            raise ValueError(
                f"the subsets {one!r} and {other!r} share batches, so they need views of the "
                "same names and counts. Set views on the mix, or set batching: per_subset"
            )


def _check_holdouts(settings: SubsetChoices) -> None:
    """Refuse subsets that would put equal values of one `holdout.by` on different sides."""
    first_with: dict[str, str] = {}
    for name in settings.subsets:
        holdout = settings.holdout_of(name)
        if holdout is None or holdout.by is None or _goes_by_paths(settings, name):
            continue
        first = first_with.setdefault(holdout.by, name)
        if holdout != settings.holdout_of(first):
            raise ValueError(
                f"the subsets {first!r} and {name!r} hold out different fractions by "
                f"{holdout.by}, so one would train on values that the other holds out. Give "
                "both the same fraction"
            )


def _goes_by_paths(settings: SubsetChoices, name: str) -> bool:
    """Tell whether a folder's holdout has no `by`. Its files are then compared once it is open."""
    subset = settings.subsets[name]
    holdout = subset.holdout or settings.holdout
    return bool(subset.folder and holdout and not holdout.by)


def _check_schedule(settings: SubsetChoices) -> None:
    if settings.schedule and settings.stop.rule == "once":
        raise ValueError("schedule cannot go with stop: once, where weights play no part")
    for earlier, later in pairwise(settings.schedule):
        if later.unit != earlier.unit:
            raise ValueError(
                f"schedule: one stage has {earlier.unit} and the next has {later.unit}. Write "
                "all in one unit"
            )
        if later.start < earlier.start + max(earlier.ramp, 1):
            raise ValueError(
                f"schedule: the stage at {later.describe()} must start after the one at "
                f"{earlier.describe()} ends"
            )


def _check_amounts(settings: SubsetChoices) -> None:
    """Refuse a stop or a schedule in tokens or samples that cannot be planned exactly."""
    if settings.stop.amount:
        _check_countable(settings, "stop", settings.stop.rule)
        if settings.scales and settings.scales.updates:
            raise ValueError(
                f"scales.updates go by epochs, and a run that stops by {settings.stop.rule} has "
                "only one. Use stop: {steps: N}"
            )
    if settings.stage_unit == "step":
        return
    _check_countable(settings, "schedule", settings.stage_unit)
    batch = _only_batch_size(settings) * (settings.pack.length if settings.pack else 1)
    for stage in settings.schedule:
        if 0 < stage.ramp < batch:
            raise ValueError(
                f"schedule: the ramp of the stage at {stage.describe()} counts {stage.unit} "
                f"too, and {stage.ramp} are less than one batch"
            )


def _check_countable(settings: SubsetChoices, setting: str, unit: str) -> None:
    if settings.batching == "by_length":
        raise ValueError(
            f"{setting} cannot go by {unit} under batching: by_length, whose plan counts only "
            "batches. Write it in steps, or use pack"
        )
    if unit == "tokens" and not settings.pack:
        raise ValueError(
            f"{setting} can go by tokens only with pack, since it counts rows times their "
            "length. Set pack, or write it in samples"
        )
    if unit == "samples" and settings.pack:
        raise ValueError(
            f"{setting} cannot go by samples with pack, whose plan counts only rows. Write it "
            f"in tokens, of which a row has {settings.pack.length}"
        )


def _only_batch_size(settings: SubsetChoices) -> int:
    """Return the size that all batches have, as a schedule in tokens or samples needs it."""
    sizes = {subset.batch_size or settings.batch_size for subset in settings.subsets.values()}
    if settings.scales:
        cure = "Use resize in place of scales"
    elif len(sizes) > 1:
        cure = "Give all subsets the same batch_size"
    elif settings.per_subset and not settings.drop_last and sizes != {1}:
        cure = "Set drop_last, so that no pass ends with a short one"
    else:
        return sizes.pop()
    raise ValueError(
        f"a schedule in {settings.stage_unit} needs batches of one size. {cure}, or write the "
        "schedule in steps"
    )


def _check_crop(owner: str, crop: Crop | None, size: Resize | None) -> None:
    """Refuse a crop that does not go with the size. `owner` names the subset or the view."""
    if crop and crop.has_shape_of_size and isinstance(size, ShortSide):
        raise ValueError(
            f"{owner} has crop: {crop.name}, which takes its shape from one size, and "
            "resize: {short} keeps each picture's. Give resize a size, or set crop to none or "
            "random_resized"
        )
    if crop and (crop.is_random or crop.fraction) and not size:
        raise ValueError(
            f"{owner} has crop: {crop.name}, which needs a size from resize or scales. "
            "If only some subsets have pictures, set crop on those"
        )


def _check_keys_for_chats(
    setting: str, keys: Mapping[str, object], has_chats: bool, has_only_chats: bool
) -> None:
    """Refuse the keys of a pack that none of the subsets for which it is set could follow."""
    for key in CHAT_OPTIONS:
        if key in keys and not has_chats:
            raise ValueError(f"{setting}.{key} needs pack.chat, which names the field of messages")
    for key, value in SPLITTING.items():
        if keys.get(key) == value and has_only_chats:
            raise ValueError(
                f"{setting}: {key}: {value} cannot go with chat, since an answer would be parted "
                "from its question. Remove it. For long chats, set too_long: drop or truncate"
            )
