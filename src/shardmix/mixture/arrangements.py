"""Compares how a subset's samples are arranged with the digest that a state has of that, and names what differs."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmix.catalog.selecting.by_length import packs_alike
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.selection import SampleSet
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.subsets import MixedSubset, rows_variant
from shardmix.storage import storage
from shardmix.util.arrays import Ints, find_runs, starts_of

_SET_RAW_LENGTHS = "set raw_lengths: true to go on with the same batches"


def digest(value: Any) -> str:
    """Return the short hash that states have of a value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(data, digest_size=3).hexdigest()


@dataclass(frozen=True)
class Arrangement:
    """Which samples a subset has, how they are put into batches or rows, and how they are read and drawn."""

    mixture: Mixture
    subset: MixedSubset
    sequential: bool
    samples_per_draw: int
    shards: Ints | None = None  # if only these of its catalog's shards count
    selected: SampleSet | None = None  # then its samples in those

    def within(self, shards: Ints) -> "Arrangement":
        """Return the arrangement that the subset had while its catalog had only these shards."""
        if len(shards) == len(self.subset.catalog.rows):
            return self
        return replace(self, shards=shards, selected=_selected_in(self.subset, shards))

    @property
    def digest(self) -> str:
        rows = self.subset.selected.rows
        if rows is None or self.shards is None:
            return self._digest_with(self.subset.variant)
        return self._digest_with(rows_variant(rows, self.shards))

    def matches(self, saved: str) -> bool:
        """Whether this is the arrangement that has a saved digest."""
        return saved == self.digest or (
            self._matches_by_tokenizer(saved) and self._packs_raw_lengths()
        )

    def _digest_with(self, variant: str) -> str:
        selected = self.selected or self.subset.selected
        return digest([selected.digest + variant, self.sequential, int(self.samples_per_draw)])

    def _matches_by_tokenizer(self, saved: str) -> bool:
        """The first states of packed rows have a digest of the tokenizer in place of the lengths, which were raw."""
        if not self.subset.selected.rows:
            return False
        tokenizer = self.mixture.opener.tokenizer
        raw = tokenizer.as_raw() if tokenizer else None
        return saved == self._digest_with(storage.digest(raw.fingerprint if raw else ""))

    def _lengths(self) -> tuple[Lengths, Lengths] | None:
        """Return the lengths that the subset is planned with and the raw ones, or None unless it has both."""
        catalog, rows = self.subset.catalog, self.subset.selected.rows
        store = storage.Storage(catalog.storage_options, self.mixture.settings)
        lengths = self.mixture.opener.lengths_of(catalog, store)
        if lengths is None or (raw := lengths.source.as_raw()) is None:
            return None
        planned = lengths.with_source(lengths.source.in_edition(rows.edition)) if rows else lengths
        return planned, lengths.with_source(raw)

    def _packs_raw_lengths(self) -> bool:
        catalog, pack, both = self.subset.catalog, self.mixture.settings.pack, self._lengths()
        shards = np.arange(len(catalog.rows)) if self.shards is None else self.shards
        return bool(
            pack and both and packs_alike(catalog, self.subset.selected, pack, *both, shards)
        )

    def change_of_reading(self, saved: str, saved_batch_size: int) -> str | None:
        """Say how the access or the batch size differs from those of a saved digest, if nothing else does."""
        if replace(self, sequential=not self.sequential).matches(saved):
            then, now = ("seek", "sequential") if self.sequential else ("sequential", "seek")
            return f"had the access {then} and now has {now}"
        if saved_batch_size != self.samples_per_draw and replace(
            self, samples_per_draw=saved_batch_size
        ).matches(saved):
            return f"had the batch_size {saved_batch_size} and now has {self.samples_per_draw}"
        return None

    def change_of_samples(self, saved: str) -> str:
        """Say what differs from a saved digest, where the shards and the way of reading them are the same."""
        subset, settings = self.subset, self.mixture.settings
        if self._matches_by_tokenizer(saved):
            return (
                "was saved with raw lengths, which count stored padding, repeated start and end tokens and a sound's "
                f"delay, and go by tokenizer.json alone. Its lengths are now others, so {_SET_RAW_LENGTHS}"
            )
        if settings.pack:
            cause = "tokenizer or end_token" if settings.token_pack else "pack.by"
            selection = "" if subset.selected.samples is None else ", or another selection"
            return f"has samples of other lengths, as from another {cause}{selection}{self.raw_lengths_cure()}"
        if settings.batching == "by_length":
            return f"has other buckets, as from another length, batch_budget or buckets{self.raw_lengths_cure()}"
        if subset.batches:
            return "has other values of split_by, or another batch_size for them"
        return (
            "has other shard counts"
            if subset.selected.samples is None
            else "has another selection of samples"
        )

    def raw_lengths_cure(self) -> str:
        """Return a sentence to add to a refusal, if raw lengths could differ from the planned ones."""
        both = self._lengths()
        if both is None or both[0].paths == both[1].paths:
            return ""
        return f". If no setting has changed, the state has the raw lengths of an earlier release, so {_SET_RAW_LENGTHS}"


def _selected_in(subset: MixedSubset, shards: Ints) -> SampleSet:
    """The subset's samples, as a catalog of only these shards would number them."""
    samples, catalog = subset.selected.samples, subset.catalog
    if samples is not None:
        shard, index = find_runs(catalog.starts, samples)
        starts = np.full(len(catalog.rows), -1)
        starts[shards] = starts_of(catalog.rows["count"][shards])[:-1]
        samples = (starts[shard] + index)[starts[shard] >= 0]
    return SampleSet(subset.selected.counts_in(catalog)[shards], samples)
