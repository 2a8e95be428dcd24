"""The keys of a mix, each with its type, its default and its description."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shardmix.config.holdout import Holdout
from shardmix.config.lengths import (
    LengthBuckets,
    Pack,
    TooLong,
)
from shardmix.config.order import OrderSettings
from shardmix.config.rules import Stage, StageUnit
from shardmix.config.storage import MIB, StorageConfig
from shardmix.config.subset import SampleSettings, SubsetSettings
from shardmix.config.values import (
    Bytes,
    Count,
    Function,
    Location,
    Positive,
    Real,
    Whole,
    Word,
    named,
)


class DeclaredSettings(StorageConfig, SampleSettings, OrderSettings):
    """What a config says, with each key checked alone."""

    subsets: Annotated[dict[str, SubsetSettings], Field(min_length=1), BeforeValidator(named)]
    """The datasets to mix, by name. Each is a subset with its settings, or just its shards."""
    holdout: Holdout | None = None
    """The share of each subset's samples to keep out of training, such as 0.001. With
    {"fraction": 0.001, "by": "json.scene"}, samples with equal values stay on one side."""
    temperature: Positive | None = None
    """Give each subset that has no weight the weight size^(1/temperature)."""
    schedule: tuple[Stage, ...] = ()
    """Changes of weights at known steps, such as [{"step": 1000, "weights": {"web": 1}}]. In place
    of step, all stages may have tokens or samples."""
    after: Location | None = None
    """A file from Loader.save_used. Each subset's first pass then has only the samples that the
    earlier run had not used."""
    shuffle_window: Count | None = None
    """The samples that each lane shuffles together, over all subsets. By default about 256 MiB
    worth."""
    lanes: Annotated[Count, Field(le=2**20)] | None = None
    """The number of virtual readers. Setting it makes the order the same on any ranks and workers.
    By default ranks x workers at the first start."""
    group_size: Count | None = None
    """The ranks per step that schedule, sync_ranks and scales are planned for. By default the world
    size at the first start."""
    buffer_bytes: Bytes = 512 * MIB
    """The most bytes of samples that each worker holds, such as "2GiB". It never changes the
    order."""
    max_substitutions: Whole = 1000
    """The most samples that on_error: substitute may replace per rank and epoch. One more is an
    error."""
    exact_resize: bool = False
    """Resize with Pillow from the full image, instead of the fast way."""
    pad: bool | dict[str, Real] = False
    """Pad arrays of unequal first length, and add NAME_lengths to the batch. A mapping such as
    {"labels": -100} also sets what those fields are padded with."""
    collate: Function | None = None
    """A function from a list of samples to a batch, or its name as module:function."""
    batch_budget: Positive | None = None
    """Under by_length, the most that a batch's size times its longest length may be."""
    buckets: LengthBuckets = 16
    """Under by_length, the number of buckets of each subset, or their upper edges. By default
    16."""
    pack: Pack | None = None
    """Fill rows of one length with documents. Give that length, or a mapping such as
    {"length": 2048, "tokenizer": "gpt2"}. batch_size then counts rows."""
    given_too_long: TooLong | None = Field(None, alias="too_long")
    """What becomes of a sample that is longer than batch_budget or a packed row: error or drop, and
    for packed tokens also split or truncate. By default error, and split for packed tokens."""
    no_length: Annotated[Literal["error", "drop"], Word] = "error"
    """Under by_length or pack, what becomes of a sample that lacks its length or its document."""
    raw_lengths: bool = False
    """Under by_length or pack, count all that is stored: padding, repeated start and end tokens, a
    sound's delay, and any list's entries."""

    @property
    def stage_unit(self) -> StageUnit:
        """What the stages of the schedule count. All agree."""
        return self.schedule[0].unit if self.schedule else "step"
