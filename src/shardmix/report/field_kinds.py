"""Reads the first samples from which a subset's kinds are inferred, and compares the subsets.

The rules of the inference are in `shardmix.process.inference`.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardmix.catalog.catalog import describe_source
from shardmix.config.decoding import LABEL_KINDS, Kind
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.mixture.mixture import Mixture
from shardmix.process.ambiguity import decode_line
from shardmix.process.kind_inferrer import FirstSample, KindInferrer
from shardmix.process.kinds import configured_kind, key_in_decode
from shardmix.read.fields import Column
from shardmix.report.first_samples import KEPT_GLANCES, FirstSamples, StoredSample
from shardmix.util import urls
from shardmix.util.text import printable

_COSTLY_BYTES = 2**28


def infer_kinds(settings: Settings, name: str, sources: Sequence[FirstSamples]) -> InferredKinds:
    """Infer the kinds of a subset's fields, and read values only where a kind depends on them.

    Args:
        settings: The settings of the mix.
        name: The subset's name in those settings.
        sources: The first samples of the subset's shards, followed by those of each of its joins.
    """
    if not settings.decodes_fields(name):
        return {}
    inferrer = KindInferrer(settings, name)
    # With only a geometry, a field that the first sample lacks is checked in the batch that has it.
    configured = (settings.for_samples_of(name).decode or {}).values()
    asks_for_inference = any(kind.name in ("auto", "audio", *LABEL_KINDS) for kind in configured)
    max_samples = KEPT_GLANCES if asks_for_inference else 1
    with errors_at(describe_source(name, None)):
        examples = [_example_values(source, inferrer, max_samples) for source in sources]
        wanted = _fields_to_read(sources, examples, inferrer)
    if not wanted:
        return {}

    samples = sources[0].read(wanted, inferrer.can_use)
    joins = []
    for source, columns in zip(sources[1:], examples[1:]):
        has_wanted_field = any(column.name in wanted for column in columns)
        if has_wanted_field and (partners := source.read(wanted, inferrer.can_use)):
            joins.append(partners)
    with errors_at(describe_source(name, None)):
        inferred = inferrer.infer(_with_partners(samples, joins))
    if samples and not samples[0].is_selected:
        # The kinds come from samples that `where` leaves out, so check every later image in full.
        return {field: found._replace(image_check="pixels") for field, found in inferred.items()}
    return inferred


def _example_values(
    source: FirstSamples, inferrer: KindInferrer, max_samples: int
) -> dict[Column, Any]:
    """Return the fields of the first samples, each with a value or a placeholder of its type."""
    picker = source.picker
    examples: dict[Column, Any] = {}
    if picker.choices and source.format.fields_are_files:
        # The setting `fields` names the files, and all files are bytes. Nothing has to be read.
        for choice in itertools.chain(*picker.choices.values()):
            examples |= source.named({choice.removeprefix(picker.prefix).lower(): b""})
        return examples
    with contextlib.suppress(DataError):  # reading reports it later, or substitutes
        for fields in itertools.islice(source.glances(), max_samples):
            for column, value in source.named(fields).items():
                if examples.get(column) is None:
                    examples[column] = value
            if any(inferrer.needs_values(column, value) for column, value in examples.items()):
                break
    return examples


def _fields_to_read(
    sources: Sequence[FirstSamples], examples: list[dict[Column, Any]], inferrer: KindInferrer
) -> set[str]:
    """Return the names of the fields whose values are read. There may be none.

    Those are the fields whose kinds depend on their values, and the pictures to compare them with.
    Local maps are cheap, so they are read in any case, and a mistake in their kinds shows at once.
    """
    fields = [field for of_source in examples for field in of_source.items()]
    undecided = {column.name for column, value in fields if inferrer.needs_values(column, value)}
    if not undecided:
        is_local = urls.all_local(shard.url for source in sources for shard in source.shards)
        if not is_local or not any(inferrer.is_configured_map(column) for column, _ in fields):
            return set()
    pictures = {column.name for column, _ in fields if inferrer.is_configured_picture(column)}
    return undecided | pictures


def _with_partners(
    samples: list[StoredSample], joins: list[list[StoredSample]]
) -> list[FirstSample]:
    """Add to each sample the fields of its partner in each join.

    If the partner is not among the join's first samples, another of those takes its place.
    """
    if not samples:  # all the fields that were needed are in the joins
        is_exact = len(joins) == 1
        return [FirstSample(each.values, is_exact) for each in itertools.chain(*joins)]
    joined = [FirstSample(dict(sample.values), sample.is_selected) for sample in samples]
    for partners in joins:
        by_key = {partner.key: partner for partner in partners if partner.key is not None}
        for index, sample in enumerate(samples):
            true_partner = by_key.get(sample.key or "")
            partner = true_partner or partners[index % len(partners)]
            is_exact = joined[index].is_exact and true_partner is not None
            joined[index] = FirstSample(partner.values | joined[index].stored, is_exact)
    return joined


def warn_of_cost(
    settings: Settings, inferred: Mapping[str, InferredKinds], bytes_fetched: float
) -> None:
    """Warn if inference fetched many bytes, as with Parquet's large pages of photos.

    Args:
        settings: The settings of the mix.
        inferred: The inferred kinds of each subset.
        bytes_fetched: What reading the first samples of all subsets has fetched.
    """
    subset = next((name for name, fields in inferred.items() if fields), None)
    if subset is None or bytes_fetched < _COSTLY_BYTES:
        return
    kinds = {field: found.kind for field, found in inferred[subset].items()}
    warn(
        f"inferring the kinds of fields fetched {bytes_fetched / 2**20:,.0f} MiB of first samples, "
        "as it does on each rank at every start. To avoid that, run `shardmix index`, or write the "
        f"kinds that `shardmix plan` shows. For subset {printable(subset)!r}, that is "
        f"{_decode_line_with(settings, subset, kinds)}"
    )


def refuse_unlike_subsets(mixture: Mixture) -> None:
    """Raise if subsets share batches, and inference gave one field two sample rates or two kinds.

    Kinds and rates may differ where the user has written all of them in `decode`.
    """
    if mixture.settings.per_subset:
        return
    subsets = list(dict.fromkeys(catalog.name for catalog in mixture.catalogs))
    kinds: defaultdict[str, dict[str, Kind]] = defaultdict(dict)  # by field, and then by subset
    for subset in subsets:
        for field, found in mixture.opener.inferred_kinds[subset].items():
            kinds[field][subset] = found.kind
    for field, kind_by_subset in sorted(kinds.items()):
        _refuse_two_sample_rates(mixture.settings, subsets, field, kind_by_subset)
        _refuse_rgb_with_depth(mixture.settings, field, kind_by_subset)


def _refuse_two_sample_rates(
    settings: Settings, subsets: list[str], field: str, inferred: dict[str, Kind]
) -> None:
    """Raise if a field's `inferred` rate in one subset differs from its rate in any other."""
    # Each of these maps a rate to a subset that has it.
    inferred_rates = {kind.rate: subset for subset, kind in inferred.items() if kind.rate}
    if not inferred_rates:
        return
    configured_rates = {}
    for subset in subsets:
        if subset not in inferred and (rate := _configured_rate(settings, subset, field)):
            configured_rates[rate] = subset
    rates = inferred_rates | configured_rates
    if len(rates) == 1:
        return
    subset = next(iter(inferred_rates.values()))
    suggestion = inferred[subset].changed(rate=min(configured_rates or rates))
    line = _decode_line_with(settings, subset, {field: suggestion})
    listed = ", ".join(f"{rate} in subset {printable(rates[rate])!r}" for rate in sorted(rates))
    raise ConfigError(
        f"the field {printable(field)!r} has the sample rate {listed}, and a batch has one. Set "
        f"batching: per_subset, or resample all subsets to one rate with this line: {line}"
    )


def _refuse_rgb_with_depth(settings: Settings, field: str, inferred: dict[str, Kind]) -> None:
    """Raise if a field's `inferred` kind is `rgb` in one subset and `depth` in another."""
    subset_by_kind = {kind.name: subset for subset, kind in inferred.items()}
    if "rgb" not in subset_by_kind or "depth" not in subset_by_kind:
        return
    rgb_subset = subset_by_kind["rgb"]
    depth_subset = subset_by_kind["depth"]
    transforms = [settings.for_samples_of(name).transform for name in (rgb_subset, depth_subset)]
    if settings.collate or any(transforms):
        return  # the user's code may convert one to the other
    line = _decode_line_with(settings, depth_subset, {field: inferred[rgb_subset]})
    raise ConfigError(
        f"the field {printable(field)!r} has 8 bits in subset {printable(rgb_subset)!r} and more "
        f"in subset {printable(depth_subset)!r}, so it would be rgb and depth in one batch. Set "
        f"batching: per_subset, or give it one kind, rgb or depth, with this line: {line}"
    )


def _configured_rate(settings: Settings, subset: str, field: str) -> int | None:
    """Return the sample rate that `decode` gives a subset's field, if it gives one."""
    decode = settings.for_samples_of(subset).decode or {}
    column = _column_of(settings, subset, field)
    return configured_kind(column, decode, has_geometry=False).rate


def _decode_line_with(settings: Settings, subset: str, kinds: Mapping[str, Kind]) -> str:
    """Return a subset's `decode` line, with new kinds for some fields."""
    decode = settings.for_samples_of(subset).decode or {}
    changes = {}
    for field, kind in kinds.items():
        key = key_in_decode(decode, _column_of(settings, subset, field))
        changes[key or field] = kind
    return decode_line(decode | changes)


def _column_of(settings: Settings, subset: str, field: str) -> Column:
    """Return the column for a name in the batch, going by its first choice in `fields`."""
    picks = settings.for_samples_of(subset).fields or {}
    first_choice = choices_in(picks.get(field, field))[0]
    return Column(field, first_choice)
