"""The steps that each sample takes before it joins a batch: decode, flag, transform, substitute."""

from typing import Any

from shardmix.errors import BadSample
from shardmix.plan.randomness import key_of
from shardmix.process.collate import Allocator, PictureRows, Sample
from shardmix.process.decoding import BatchDecoder
from shardmix.process.substitution import Substitution
from shardmix.process.transforms import transformed
from shardmix.read.batches import BatchReader
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import ShardTable


class SampleSteps:
    """Turns the stored values of a raw batch into finished samples, for an `Assembler`.

    Args:
        shards: The stream's shards.
        reader: The stream's reader, which also fetches substitutes.
        stream_key: Tells this epoch's randomness from that of all others.
        allocate: Gives the memory for a batch's pictures.

    Attributes:
        pads: Whether the stream has padding, which ``__pad__`` marks.
    """

    def __init__(
        self,
        shards: ShardTable,
        reader: BatchReader,
        stream_key: tuple[int, ...],
        allocate: Allocator,
    ) -> None:
        self.decoder = BatchDecoder(shards, evaluation=shards.mixture.spec.stop.each_once)
        self.substitution = Substitution(shards, reader, self.decoder, stream_key)
        self.pads = shards.mixture.spec.stop.each_once
        self._stream_key = stream_key
        self._allocate = allocate
        self._substitutes = shards.settings.tolerant
        self._transforms = [subset.sample_settings.transform for subset in shards.subsets]

    def picture_rows(self, raw: RawBatch) -> PictureRows:
        """Return the place for the pictures of a batch that is collated as a whole."""
        return PictureRows(len(raw.keys), self._allocate)

    def finished(self, raw: RawBatch, pictures: PictureRows | None = None) -> list[Sample]:
        """Return each sample, or its substitute, after all steps.

        Args:
            raw: The batch. Samples that fail on the way are added to its failures.
            pictures: Where to decode pictures to. With None, each gets separate memory.
        """
        samples = self.decoded(raw, pictures)
        flags = self.flags(raw)
        return [
            self._finish(raw, row, sample, flags, pictures) for row, sample in enumerate(samples)
        ]

    def decoded(self, raw: RawBatch, pictures: PictureRows | None = None) -> list[Sample]:
        """Return the decoded samples. The batch's number seeds their crops and flips."""
        key = key_of(*self._stream_key, raw.number, "geometry")
        return self.decoder.samples(raw, key, pictures)

    def transformed(self, subset: int, sample: Sample) -> Sample:
        """Put a sample through its subset's transform, which may raise `BadSample`."""
        transform = self._transforms[subset]
        return transformed(transform, sample) if transform else sample

    def flags(self, raw: RawBatch) -> dict[str, list[Any]]:
        """Return the fields that no shard holds, and that say what the stream did to a sample."""
        flags: dict[str, list[Any]] = {}
        if raw.scale:
            flags["__scale__"] = [raw.scale.size] * len(raw.keys)
        if self.pads:  # an evaluation must not count a substitute, so that is padding too
            padding = enumerate(raw.pad.tolist())
            flags["__pad__"] = [is_padding or row in raw.failures for row, is_padding in padding]
        elif self._substitutes:
            flags["__substituted__"] = [row in raw.failures for row in range(len(raw.keys))]
        return flags

    def _finish(
        self,
        raw: RawBatch,
        row: int,
        sample: Sample,
        flags: dict[str, list[Any]],
        pictures: PictureRows | None,
    ) -> Sample:
        def flag_and_transform(candidate: Sample) -> Sample:
            row_flags = {name: values[row] for name, values in flags.items()}
            return self.transformed(raw.subset[row], candidate | row_flags)

        if row not in raw.failures:
            try:
                return flag_and_transform(sample)
            except BadSample as error:
                raw.failures[row] = error
                flags = self.flags(raw)  # they now mark this row too
        return self.substitution.substitute(raw, row, flag_and_transform, pictures)
