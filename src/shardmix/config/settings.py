"""The settings of a whole mix, and the combinations that are refused."""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shardmix.config.lengths import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    LABELS,
    LengthBuckets,
    Pack,
    TooLong,
)
from shardmix.config.model import Model
from shardmix.config.rules import Scales, Stage, Stop
from shardmix.config.storage import MIB, StorageConfig
from shardmix.config.subset import SampleSettings, SubsetSettings, choices_in
from shardmix.config.values import Bytes, Count, Function, Positive, Real, Whole, Word, named


class OrderSettings(Model):
    """Everything but the data and its weights that decides which samples a batch holds."""

    seed: Whole = 0
    """Decides every draw and shuffle. The same on all ranks."""
    batch_size: Annotated[Count, Field(le=2**20)] = 1
    """Samples per batch, per rank."""
    batching: Annotated[Literal["mixed", "per_subset", "by_length"], Word] = "mixed"
    """Whether a batch mixes subsets, comes from one, or comes from one and from one bucket of lengths."""
    given_stop: Stop | None = Field(None, alias="stop")
    """When an epoch ends. By default up_down, or total under per_subset batching."""
    draws: Annotated[Literal["random", "even"], Word] = "random"
    """even keeps each subset's count in every batch within 1 of its expectation."""
    drop_last: bool = False
    """Drop short batches."""
    shuffle: bool = True
    """False keeps each subset in stored order."""
    sync_ranks: bool = False
    """Under per_subset batching, give all ranks the same subset in a step."""
    repeats: Count = 1
    """Emit each batch this many times in a row, to neighbouring ranks."""
    truncate_repeats: bool = False
    """Keep the epoch's length despite repeats."""
    scales: Scales | None = None
    """Draw a resolution, and with it a batch size, for each step."""

    @property
    def stop(self) -> Stop:
        return self.given_stop or Stop.model_validate("total" if self.per_subset else "up_down")

    @property
    def per_subset(self) -> bool:
        """Whether each batch is from one subset."""
        return self.batching != "mixed"

    @property
    def ranks_share_draws(self) -> bool:
        """Batches by length do unless told not to, since only then can the ranks get the same bucket."""
        return self.sync_ranks or (
            self.batching == "by_length" and "sync_ranks" not in self.model_fields_set
        )

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for reason in self._conflicts():
            raise ValueError(reason)
        return self

    def _conflicts(self) -> Iterator[str]:
        rule = self.stop.rule
        if self.sync_ranks and not self.per_subset:
            yield "sync_ranks needs batching: per_subset, because a mixed batch has no one subset to share"
        if self.repeats > 1 and rule == "once":
            yield "repeats cannot go with stop: once, which gives each sample exactly once"
        if self.truncate_repeats and rule == "all_exhausted":
            yield "truncate_repeats cannot go with stop: all_exhausted, which must finish every subset"
        if self.scales and self.per_subset:
            yield f"scales cannot go with batching: {self.batching}, where a pass is a fixed number of batches"


@functools.lru_cache(2**10)
def _pick_beside(document_pick: str, joins: tuple[str, ...], field: str) -> str:
    """Return the value of `fields` that reads some labels or a mask from beside a document, if they are there.

    They are in the document's shards, and have its prefix: beside chosen_input_ids, the labels are chosen_labels.
    """
    choices = []
    for stored in choices_in(document_pick):
        if "input_ids" in stored:
            prefix = stored.partition("input_ids")[0]
        else:
            prefix = next((f"{join}." for join in joins if stored.startswith(f"{join}.")), "")
        named = (f"{prefix}{field}{extension}" for extension in ("", ".npy", ".json"))
        choices += [choice for choice in named if choice != stored]
    return f"{';'.join(dict.fromkeys(choices))}?"


class Settings(StorageConfig, SampleSettings, OrderSettings):
    """A shardmix config."""

    subsets: Annotated[dict[str, SubsetSettings], Field(min_length=1), BeforeValidator(named)]
    """The datasets to mix, by name."""
    temperature: Positive | None = None
    """A subset without a weight gets size^(1/temperature)."""
    schedule: tuple[Stage, ...] = ()
    """Changes of weights at known steps."""
    shuffle_window: Count | None = None
    """Samples shuffled together per lane, over all subsets. By default about 256 MiB worth."""
    lanes: Annotated[Count, Field(le=2**20)] | None = None
    """Virtual readers. Pins the order across machines. By default ranks x workers."""
    group_size: Count | None = None
    """Ranks per step that schedule, sync_ranks and scales are planned for. By default the first world size."""
    buffer_bytes: Bytes = 512 * MIB
    """The cap on bytes held per worker process. Never changes the order."""
    max_substitutions: Whole = 1000
    """Substitutions per rank and epoch past which the loader raises."""
    exact_resize: bool = False
    """Resize with Pillow from the full image, instead of the fast way."""
    pad: bool | dict[str, Real] = False
    """Pad arrays of unequal first length, and add NAME_lengths. {field: fill} sets what a field is padded with."""
    collate: Function | None = None
    """A function from a list of samples to a batch. In a config file, module:function."""
    batch_budget: Positive | None = None
    """Under by_length, a batch's size times its longest length never exceeds this."""
    buckets: LengthBuckets = 16
    """Under by_length, the number of buckets of each subset, or their upper edges."""
    pack: Pack | None = None
    """Fill rows of one length with documents. batch_size then counts rows."""
    given_too_long: TooLong | None = Field(None, alias="too_long")
    """What becomes of a sample above batch_budget: error or drop. With pack, the same as its too_long."""
    no_length: Annotated[Literal["error", "drop"], Word] = "error"
    """Under by_length or pack, what becomes of samples that lack their length or their document."""
    raw_lengths: bool = False
    """Count all that is stored: padding, repeated start and end tokens, a sound's delay, and any list's entries."""

    @property
    def fills(self) -> dict[str, float]:
        """What `pad` fills some fields with. All others get zeros."""
        given = self.pad if isinstance(self.pad, dict) else {}
        return {LABELS: IGNORED_LABEL, **given}

    @property
    def token_pack(self) -> Pack | None:
        """`pack`, if it is of tokens and not of whole samples."""
        return None if self.pack is None or self.pack.by else self.pack

    @property
    def too_long(self) -> str:
        return (
            (self.pack and self.pack.too_long)
            or self.given_too_long
            or ("split" if self.token_pack else "error")
        )

    def for_samples_of(self, name: str) -> SampleSettings:
        """What is done to a subset's samples: by its own settings, or else by the mix's. Its kinds add to the mix's."""
        own = self.subsets[name]
        chosen = {
            key: getattr(own if getattr(own, key) is not None else self, key)
            for key in SampleSettings.model_fields
        }
        if (
            own.decode and self.decode
        ):  # the subset's kinds come first, since the order ranks a sample's pictures
            chosen["decode"] = own.decode | {
                name: kind for name, kind in self.decode.items() if name not in own.decode
            }
        pack = self.token_pack
        if pack and (chosen["fields"] or not chosen["transform"]):  # a transform may use any field
            listed = chosen["fields"] or {pack.document_field: pack.document_field}
            beside = self.beside_tokens_of(name)
            chosen["fields"] = listed | {
                field: pick for field, pick in beside.items() if field not in listed
            }
        return SampleSettings.model_construct(**chosen)

    def has_geometry(self, name: str) -> bool:
        """Tell whether `resize`, `scales`, `crop` or `flip` applies to a subset's pictures."""
        samples = self.for_samples_of(name)
        is_resized = bool(self.scales or samples.resize)
        return is_resized or samples.crop is not None or samples.flip is not None

    def picture_size(self, name: str) -> tuple[int, int] | None:
        """Return the height and width that a subset's pictures are resized to, if they are.

        Under `scales` and in aspect buckets this is the base size, and each batch has its own.
        """
        return self.scales.base if self.scales else self.for_samples_of(name).resize

    def decodes_fields(self, name: str) -> bool:
        """Tell whether any field of a subset may be decoded. A geometry decodes every image."""
        return bool(self.for_samples_of(name).decode) or self.has_geometry(name)

    def listed_fields_of(self, name: str) -> dict[str, str]:
        """Return the `fields` that the user has set for a subset."""
        fields = self.subsets[name].fields
        return (self.fields if fields is None else fields) or {}

    def beside_tokens_of(self, name: str) -> dict[str, str]:
        """Return the labels and masks that `pack` looks for in a subset, in the form of `fields`.

        `fields` that only say where the document is stored do not exclude them. Those that list it as it is do.
        """
        if (pack := self.token_pack) is None:
            return {}
        listed, document = self.listed_fields_of(name), pack.document_field
        if listed.get(document) == document:
            return {field: listed[field] for field in pack.beside_tokens if field in listed}
        pick, joins = listed.get(document, document), tuple(self.subsets[name].join)
        return {
            field: listed.get(field) or _pick_beside(pick, joins, field)
            for field in pack.beside_tokens
        }

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        yield from self._conflicts_of_lengths()
        for name, subset in self.subsets.items():
            if subset.batch_size and not self.per_subset:
                yield f"subsets.{name}.batch_size needs batching: per_subset"
            if subset.split_by == "aspect" and not self.per_subset:
                yield f"subsets.{name}.split_by: aspect needs batching: per_subset, to keep its shapes apart"
            own = self.for_samples_of(name)
            if self.scales and own.resize:
                yield f"subset {name!r} has resize, but scales decide the size of every image"
            if own.crop and own.crop.name != "center" and not (own.resize or self.scales):
                yield (
                    f"subset {name!r} has crop: {own.crop.name}, which needs a size from resize or scales. If only "
                    "some subsets have pictures, set crop on those"
                )
        if self.schedule and self.stop.rule == "once":
            yield "schedule cannot go with stop: once, where weights play no part"
        for earlier, later in pairwise(self.schedule):
            if later.step < earlier.step + max(earlier.ramp, 1):
                yield f"schedule: the stage at step {later.step} must start after the one at step {earlier.step} ends"

    def _conflicts_of_lengths(self) -> Iterator[str]:
        by_length, pack, of_tokens = self.batching == "by_length", self.pack, self.token_pack
        if by_length and pack:
            yield "pack cannot go with batching: by_length, since its rows all have one length"
        if by_length and not self.batch_budget:
            yield "batching: by_length needs batch_budget, the most that a batch's size times its longest length may be"
        for key in ("batch_budget", "buckets") if not by_length else ():
            if key in self.model_fields_set:
                yield f"{key} needs batching: by_length"
        given = {
            "too_long": self.given_too_long,
            "no_length": self.no_length == "drop",
            "raw_lengths": self.raw_lengths,
        }
        for key, value in given.items():
            if value and not (by_length or pack):
                yield f"{key} needs batching: by_length or pack"
        if self.given_too_long not in (None, self.too_long):
            yield "too_long and pack.too_long differ. Set only one of them"
        if self.too_long in ("split", "truncate") and (by_length or pack) and not of_tokens:
            yield f"too_long: {self.too_long} is for packed tokens. A whole sample can only be dropped"
        if pack and (self.scales or (self.pad and of_tokens)):
            yield f"pack cannot go with {'scales' if self.scales else 'pad, since it pads its rows itself'}"
        for name in self.subsets:
            own = self.for_samples_of(name)
            if by_length != bool(own.length):
                yield (
                    f"subset {name!r} needs length, such as json.duration"
                    if by_length
                    else (
                        "length needs batching: by_length. To pack samples by a stored length, set pack: {by: ...}"
                    )
                )
            if of_tokens and own.fields and (field := of_tokens.document_field) not in own.fields:
                yield f"pack takes the field {field!r}, which the fields of subset {name!r} leave out"
            elif of_tokens and self._masks_from_other_shards(name, of_tokens):
                yield (
                    f"subset {name!r}: attention_mask decides a document's length, so it must come from the same "
                    f"shards as {of_tokens.document_field}"
                )

    def _masks_from_other_shards(self, name: str, pack: Pack) -> bool:
        listed = self.listed_fields_of(name)
        if ATTENTION_MASK not in listed or ATTENTION_MASK not in pack.beside_tokens:
            return False
        masks, documents = (
            {self.subsets[name].source_of(choice)[0] for choice in choices_in(listed[field])}
            for field in (ATTENTION_MASK, pack.document_field)
        )
        return not masks <= documents
