"""Decides which of a subset's first samples have to be read to settle its kinds, and compares the subsets' kinds."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardmix.catalog.catalog import describe_source
from shardmix.config.decoding import Kind
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.mixture.mixture import Mixture
from shardmix.process.doubts import decode_line
from shardmix.process.kinds import kind_of, name_in
from shardmix.process.settling import FirstSample, Settler
from shardmix.read.fields import Column
from shardmix.report.first_samples import KEPT_GLANCES, FirstSamples, StoredSample
from shardmix.util import urls
from shardmix.util.text import printable

_COSTLY_BYTES = 2**28


def infer_kinds(settings: Settings, name: str, sources: Sequence[FirstSamples]) -> InferredKinds:
    """Settle the kinds of a subset, whose own shards are the first of the `sources` and whose joins are the others.

    Values are read only if a kind depends on them. Local maps are read too, so that a mistake in their kinds shows now.
    """
    subset = settings.for_samples_of(name)
    if not settings.decodes_fields(name):
        return {}
    settler = Settler(settings, name)
    # Under resize alone, a field that the first sample lacks is left to the batch that brings it.
    glances = (
        KEPT_GLANCES
        if any(kind.name in ("auto", "audio") for kind in (subset.decode or {}).values())
        else 1
    )
    with errors_at(describe_source(name, None)):
        examples = [_examples(source, settler, glances) for source in sources]
        needed = {
            c.name
            for found in examples
            for c, example in found.items()
            if settler.needs_values(c, example)
        }
        is_local = urls.all_local(shard.url for source in sources for shard in source.shards)
        if not needed and not (
            is_local and any(settler.is_map(column) for found in examples for column in found)
        ):
            return {}
    wanted = needed | {
        column.name for found in examples for column in found if settler.is_picture(column)
    }
    main = sources[0].read(wanted)
    joins = [
        join.read(wanted)
        for join, found in zip(sources[1:], examples[1:])
        if wanted & {c.name for c in found}
    ]
    with errors_at(describe_source(name, None)):
        settled = settler.settle(_with_partners(main, [samples for samples in joins if samples]))
    if (
        main and not main[0].is_selected
    ):  # other samples have stood in, so every picture has to bear them out
        return {field: found._replace(image_check="pixels") for field, found in settled.items()}
    return settled


def _examples(source: FirstSamples, settler: Settler, glances: int) -> dict[Column, Any]:
    """Return the fields that the first samples have, each with a value or a stand-in for one."""
    picker, found = source.picker, dict[Column, Any]()
    if (
        picker.choices and not source.format.has_rows
    ):  # the names say all, with no look into the shard
        for choice in itertools.chain(*picker.choices.values()):
            found |= source.named({choice.removeprefix(picker.prefix).lower(): b""})
        return found
    with contextlib.suppress(DataError):  # reading reports it, or substitutes
        for fields in itertools.islice(source.glances(), glances):
            found |= {c: value for c, value in source.named(fields).items() if found.get(c) is None}
            if any(settler.needs_values(column, example) for column, example in found.items()):
                break
    return found


def _with_partners(main: list[StoredSample], joins: list[list[StoredSample]]) -> list[FirstSample]:
    """Give each sample its partners. Where a partner is not among its join's first samples, another stands in."""
    samples = [FirstSample(dict(sample.values), sample.is_selected) for sample in main]
    for partners in joins:
        if not main:  # no column of the subset's own rows was needed
            samples += [
                FirstSample(partner.values, is_exact=len(joins) == 1) for partner in partners
            ]
        by_key = {partner.key: partner for partner in partners if partner.key is not None}
        for number, sample in enumerate(main):
            partner = by_key.get(sample.key or "")
            values = (partner or partners[number % len(partners)]).values | samples[number].stored
            samples[number] = FirstSample(values, samples[number].is_exact and partner is not None)
    return samples


def warn_of_cost(
    settings: Settings, settled: Mapping[str, InferredKinds], bytes_fetched: float
) -> None:
    """Say how to spare the reading of first samples where it was costly, as with Parquet's large pages of photos."""
    subset = next((name for name, fields in settled.items() if fields), None)
    if subset is None or bytes_fetched < _COSTLY_BYTES:
        return
    line = _line_with(
        settings, subset, {field: found.kind for field, found in settled[subset].items()}
    )
    warn(
        f"settling the kinds of fields fetched {bytes_fetched / 2**20:,.0f} MiB of first samples, as it does on each "
        "rank at every start. To spare that, write the kinds that `shardmix plan` shows. For subset "
        f"{printable(subset)!r}, that is {line}"
    )


def refuse_unlike_subsets(mixture: Mixture) -> None:
    """Refuse subsets that share batches, and whose first samples give one field two sample rates or two kinds.

    Kinds and rates that are all written in `decode` may differ.
    """
    if mixture.settings.per_subset:
        return
    settled = {
        catalog.name: mixture.opener.inferred_kinds[catalog.name] for catalog in mixture.catalogs
    }
    kinds: defaultdict[str, dict[str, Kind]] = defaultdict(dict)  # by field, and then by subset
    for subset, fields in settled.items():
        for field, found in fields.items():
            kinds[field][subset] = found.kind
    for field, by_subset in sorted(kinds.items()):
        _refuse_two_rates(mixture.settings, list(settled), field, by_subset)
        _refuse_two_picture_kinds(mixture.settings, field, by_subset)


def _refuse_two_rates(
    settings: Settings, subsets: list[str], field: str, settled: dict[str, Kind]
) -> None:
    settled_rates = {kind.rate: subset for subset, kind in settled.items() if kind.rate}
    if not settled_rates:
        return
    given = {
        subset: _given_kind(settings, subset, field) for subset in subsets if subset not in settled
    }
    given_rates = {kind.rate: subset for subset, kind in given.items() if kind.rate}
    rates = settled_rates | given_rates
    if len(rates) > 1:
        subset = next(iter(settled_rates.values()))
        line = _line_with(
            settings, subset, {field: settled[subset].changed(rate=min(given_rates or rates))}
        )
        found = ", ".join(
            f"{rate} in subset {printable(name)!r}" for rate, name in sorted(rates.items())
        )
        raise ConfigError(
            f"the field {printable(field)!r} has the sample rate {found}, and a batch has one. Set batching: "
            f"per_subset, or resample all subsets to one rate with this line: {line}"
        )


def _refuse_two_picture_kinds(settings: Settings, field: str, settled: dict[str, Kind]) -> None:
    subset_with = {kind.name: subset for subset, kind in settled.items()}
    if "rgb" not in subset_with or "depth" not in subset_with:
        return
    photos, deep = subset_with["rgb"], subset_with["depth"]
    if settings.collate or any(
        settings.for_samples_of(subset).transform for subset in (photos, deep)
    ):
        return  # the user's own code may bring them together
    line = _line_with(settings, deep, {field: settled[photos]})
    raise ConfigError(
        f"the field {printable(field)!r} has 8 bits in subset {printable(photos)!r} and more in subset "
        f"{printable(deep)!r}, so it would be rgb and depth in one batch. Set batching: per_subset, or give it one "
        f"kind, rgb or depth, with this line: {line}"
    )


def _given_kind(settings: Settings, subset: str, field: str) -> Kind:
    return kind_of(
        _column(settings, subset, field),
        settings.for_samples_of(subset).decode or {},
        reshaped=False,
    )


def _line_with(settings: Settings, subset: str, kinds: Mapping[str, Kind]) -> str:
    """Return a subset's `decode` line, with other kinds for some fields."""
    decode = settings.for_samples_of(subset).decode or {}
    changes = {
        name_in(decode, _column(settings, subset, field)) or field: kind
        for field, kind in kinds.items()
    }
    return decode_line(decode | changes)


def _column(settings: Settings, subset: str, field: str) -> Column:
    fields = settings.for_samples_of(subset).fields or {}
    return Column(field, choices_in(fields.get(field, field))[0])
