"""Compares a subset's items and their reading with a state's digest, and names what differs."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from shardmix.catalog.selecting.lengths import Lengths
from shardmix.config.lengths import Pack
from shardmix.config.settings import Settings
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.subsets import MixedSubset
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints

_SET_RAW_LENGTHS = "set raw_lengths: true to go on with the same batches"


def digest(value: Any) -> str:
    """Return the short hash that states have of a value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(data, digest_size=3).hexdigest()


def packing_text(pack: Pack | None, settings: Settings) -> str | None:
    """Return the keys of a pack that decide its rows, in the form that a state has them."""
    if pack is None:
        return None
    words = [str(pack.length), pack.too_long or settings.too_long]
    if pack.multiple > 1:
        words.append(f"multiple={pack.multiple}")
    if pack.fit == "cut":
        words.append("fit=cut")
    return " ".join(words)


@dataclass(frozen=True)
class Arrangement:
    """Which items a subset has, and how they are read and drawn."""

    mixture: Mixture
    subset: MixedSubset
    sequential: bool
    items_per_draw: int
    shards: Ints | None = None  # if only these of its catalog's shards count
    fingerprint: str | None = None  # then that of its items in those, which takes long to hash

    def within(self, shards: Ints) -> "Arrangement":
        """Return the arrangement that the subset had while its catalog had only these shards."""
        if len(shards) == len(self.subset.catalog.rows):
            return self
        return replace(self, shards=shards, fingerprint=self.subset.items.fingerprint(shards))

    @property
    def digest(self) -> str:
        """The hash that a state has of the arrangement."""
        return self._digest_of(self.fingerprint or self.subset.items.fingerprint())

    def matches(self, saved: str) -> bool:
        """Return whether this is the arrangement that has a saved digest."""
        if saved == self.digest:
            return True
        if not self._matches_with_raw_lengths(saved):
            return False
        lengths = self._planned_and_raw_lengths()
        return lengths is not None and self.subset.items.is_alike_with(*lengths, self.shards)

    def _digest_of(self, fingerprint: str) -> str:
        described = [fingerprint, self.sequential, int(self.items_per_draw)]
        unused = self.subset.items.unused
        if unused:
            described.append(unused.kept_digest)
        settings = self.mixture.settings
        packing = packing_text(settings.pack_of(self.subset.catalog.name), settings)
        if packing != packing_text(settings.pack, settings):  # a state has the mix's by itself
            described.append(packing)
        return digest(described)

    def _matches_with_raw_lengths(self, saved: str) -> bool:
        """Return whether the digest is that of the same settings in a release with raw lengths."""
        tokenizer = self.mixture.tokenizer_of(self.subset)
        raw = self.subset.items.raw_fingerprint(tokenizer, self.shards)
        return raw is not None and saved == self._digest_of(raw)

    def _planned_and_raw_lengths(self) -> tuple[Lengths, Lengths] | None:
        """Return the lengths that the subset is planned with and the raw ones, if it has both."""
        catalog = self.subset.catalog
        storage = Storage(catalog.storage_options, self.mixture.settings)
        lengths = self.mixture.opener.lengths_of(catalog, storage)
        if lengths is None or (raw_source := lengths.source.as_raw()) is None:
            return None
        planned = lengths
        if (edition := self.subset.items.lengths_edition) is not None:
            planned = lengths.with_source(lengths.source.in_edition(edition))
        return planned, lengths.with_source(raw_source)

    def change_of_reading(self, saved: str, saved_batch_size: int) -> str | None:
        """Say how the access or the batch size differs from a saved digest, if only that does."""
        if replace(self, sequential=not self.sequential).matches(saved):
            if self.sequential:
                return "had the access seek and now has sequential"
            return "had the access sequential and now has seek"
        if saved_batch_size == self.items_per_draw:
            return None
        if replace(self, items_per_draw=saved_batch_size).matches(saved):
            return f"had the batch_size {saved_batch_size} and now has {self.items_per_draw}"
        return None

    def change_of_samples(self, saved: str) -> str:
        """Say what differs from a saved digest, if the shards and their reading are the same."""
        if self._matches_with_raw_lengths(saved):
            return (
                "was saved with raw lengths, which count stored padding, repeated start and end "
                "tokens and a sound's delay, and go by tokenizer.json alone. Its lengths are now "
                f"others, so {_SET_RAW_LENGTHS}"
            )
        change = self.subset.items.describe_change(lambda other: saved == self._digest_of(other))
        return change + self.raw_lengths_cure()

    def raw_lengths_cure(self) -> str:
        """Return a sentence to add to a refusal, if raw lengths could differ from those planned."""
        lengths = self._planned_and_raw_lengths()
        if lengths is None:
            return ""
        planned, raw = lengths
        if planned.values == raw.values:
            return ""
        return (
            ". If no setting has changed, the state has the raw lengths of an earlier release, so "
            f"{_SET_RAW_LENGTHS}"
        )
