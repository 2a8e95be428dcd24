"""From a raw batch to what the user gets: decoding, substitution, transforms and collation."""

import functools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.mixture.mixture import Blend
from shardmix.plan.plan import Batches
from shardmix.plan.randomness import key_of
from shardmix.process.collate import Sample, collate
from shardmix.process.decoding import Decoder, decoder_for
from shardmix.process.seeding import seeded
from shardmix.read.batches import BatchReader
from shardmix.read.fields import Column
from shardmix.read.reader import Raw
from shardmix.read.shards import Shards
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

_TRIES = 200  # to find a whole sample
_SPARE_BYTES = 2**24


class Finisher:
    """`stream` tells this epoch's randomness from all others."""

    def __init__(
        self, blend: Blend, shards: Shards, stream: tuple[int, ...], after: Callable[[Any], Any] | None
    ) -> None:
        self._blend, self._shards, self._stream, self._after = blend, shards, stream, after
        self._settings = settings = blend.settings
        handling = {dataset.catalog.name: settings.for_samples_of(dataset.catalog.name) for dataset in shards.datasets}
        self._handling = [handling[part.catalog.name] for part in blend.parts]
        self._picked = [list(own.fields or ()) for own in self._handling]
        self._picks = any(self._picked)
        self._once = settings.stop.rule == "once"
        transforms = any(own.transform for own in self._handling)
        self._runs_user_code = bool(transforms or settings.collate or after)
        self._bytes_only = not (
            transforms or settings.collate or settings.scales or any(own.decode or own.resize for own in self._handling)
        )
        self._decoder = functools.lru_cache(2**14)(self._choose_decoder)
        self._spare: BatchReader | None = None

    def finish(self, raw: Raw, collated: bool) -> tuple[Any, int]:
        """The batch, or else its list of samples, and how many rows were substituted."""
        if not self._runs_user_code:
            return self._batch(raw, collated), len(raw.failures)
        with seeded(key_of(*self._stream, raw.number)):
            batch = self._batch(raw, collated)
            return self._after(batch) if self._after else batch, len(raw.failures)

    def _batch(self, raw: Raw, collated: bool) -> Any:
        if self._bytes_only and collated and not raw.failures:
            return self._as_bytes(raw)
        samples = self._samples(raw)
        return (self._settings.collate or collate)(samples) if collated else samples

    def _as_bytes(self, raw: Raw) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "__key__": raw.keys,
            "__url__": raw.urls,
            "__subset__": raw.names,
        }
        for (name, _), values in raw.columns.items():
            batch[name] = [a if b is None else b for a, b in zip(batch[name], values)] if name in batch else values
        if self._picks:
            for name in (name for part in set(raw.subset.tolist()) for name in self._picked[part] if name not in batch):
                batch[name] = [None] * len(raw.keys)
        if self._once:
            batch["__pad__"] = torch.from_numpy(raw.pad.copy())
        elif self._shards.tolerant:
            batch["__substituted__"] = torch.zeros(len(raw.keys), dtype=torch.bool)
        return batch

    def _samples(self, raw: Raw) -> list[Sample]:
        samples = self._decoded(raw)
        for row, error in sorted(raw.failures.items()):
            if not (self._shards.tolerant and isinstance(error, DataError)):
                raise error
            dataset, number = self._shards.find(int(raw.shard[row]))
            self._shards.monitor.damaged(dataset.catalog.place(number), error)
            samples[row] = self._substitute(raw, row)
        for row, (part, pad) in enumerate(zip(raw.subset.tolist(), raw.pad.tolist())):
            own: Sample = {"__scale__": raw.scale[:2]} if raw.scale else {}
            if self._once:
                own["__pad__"] = pad or row in raw.failures
            elif self._shards.tolerant:
                own["__substituted__"] = row in raw.failures
            samples[row] |= own
            if transform := self._handling[part].transform:
                own |= {name: samples[row][name] for name in ("__key__", "__url__", "__subset__")}
                samples[row] = {**own, **_transformed(transform, samples[row])}
        return samples

    def _choose_decoder(self, part: int, column: Column, scale: tuple[int, int] | None) -> Decoder | None:
        size = scale or self._blend.parts[part].resize
        return decoder_for(self._settings, self._handling[part].decode or (), column, size)

    def _decoded(self, raw: Raw) -> list[Sample]:
        """Adds the rows that cannot be decoded to the batch's failures."""
        samples, scale = [], raw.scale and raw.scale[:2]
        for row, part in enumerate(raw.subset.tolist()):
            sample = {"__key__": raw.keys[row], "__url__": raw.urls[row], "__subset__": raw.names[row]}
            sample |= dict.fromkeys(self._picked[part])
            samples.append(sample)
            for column, values in raw.columns.items():
                if values[row] is None or row in raw.failures:
                    continue
                decode = self._decoder(part, column, scale)
                try:
                    sample[column.name] = decode(values[row]) if decode else values[row]
                except Exception as error:  # decoders raise all kinds
                    kind = ConfigError if isinstance(error, ConfigError) else DataError
                    raw.failures[row] = kind(
                        f"{_place(sample)}: cannot decode {printable(column.field)!r}: {describe_error(error)}"
                    )
        return samples

    def _substitute(self, raw: Raw, row: int) -> Sample:
        """Another sample of the row's subset. The position alone decides which, so a resume picks the same."""
        part = int(raw.subset[row])
        pool = self._blend.spec.subsets[part]
        self._spare = self._spare or BatchReader(self._shards, 1, _SPARE_BYTES)
        for attempt in range(_TRIES):
            key = key_of(*self._stream, raw.number, row, attempt)
            sample = key % pool.size
            if self._shards.sequential[part]:  # only the start of a shard is cheap to reach
                ends = np.cumsum(pool.counts)
                shard = ends.searchsorted(sample, "right")
                sample = int(ends[shard] - pool.counts[shard] + (key >> 32) % min(256, int(pool.counts[shard])))
            one = np.array([0, 1]), [raw.scale], np.array([part]), np.array([sample]), np.zeros(1, bool)
            [other] = self._spare.fetch(Batches(np.array([raw.number]), *one))
            [found] = self._decoded(other)
            if not other.failures:
                return found
            if not isinstance(other.failures[0], DataError):
                raise other.failures[0]
        raise DataError(f"{raw.failures[row]}. No substitute was found: {_TRIES} other samples were damaged too")

    def close(self) -> None:
        if self._spare:
            self._spare.close()
        self._decoder.cache_clear()


def _place(sample: Sample) -> str:
    return f"subset {printable(sample['__subset__'])!r}, shard {redact_url(sample['__url__'])}, sample {printable(sample['__key__'])!r}"


def _transformed(transform: Callable[[Sample], Any], sample: Sample) -> Mapping[str, Any]:
    try:
        result = transform(dict(sample))
    except Exception as error:
        failure = ShardmixError(f"{_place(sample)}: the transform raised {describe_error(error)}")
        failure.add_note("".join(traceback.format_tb(error.__traceback__)[1:]))  # a cause does not survive pickling
        raise failure from error
    if not isinstance(result, Mapping):
        raise ConfigError(
            f"{_place(sample)}: the transform returned {type(result).__name__}, and must return the sample as a dict. "
            "To leave samples out, use where. For another kind of batch, use collate"
        )
    return result
