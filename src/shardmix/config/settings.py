"""The settings of a whole mix, and the combinations that are refused."""

import functools
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from shardmix.config.clips import picks_of_times
from shardmix.config.decoding import LABEL_KINDS, Crop, Kind, Resize, ShortSide, check_clips
from shardmix.config.folder_address import FILE_FIELD
from shardmix.config.holdout import Holdout
from shardmix.config.lengths import (
    ATTENTION_MASK,
    CHAT_OPTIONS,
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    SPLITTING,
    LengthBuckets,
    Pack,
    PackOfStoredIds,
    PackOfTokenFiles,
    SubsetPack,
    TooLong,
)
from shardmix.config.model import Model, checked
from shardmix.config.rules import Scales, Stage, StageUnit, Stop
from shardmix.config.storage import MIB, StorageConfig
from shardmix.config.subset import SampleSettings, SubsetSettings, choices_in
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
from shardmix.config.views import View, check_stackable, name_in_view
from shardmix.errors import ConfigError

T = TypeVar("T")

_ARRAY_FILES = (".npy", ".npz")  # A pick that ends so is a file, and no key in another.
_CHAT_EXTENSIONS = ("", ".json", ".txt")  # of a column, and of the files in a tar


class OrderSettings(Model):
    """Everything but the data and its weights that decides which samples a batch holds."""

    seed: Whole = 0
    """Decides every draw and shuffle. It must be the same on all ranks."""
    batch_size: Annotated[Count, Field(le=2**20)] = 1
    """The samples in a batch, on each rank. By default 1, and under by_length as many as fit."""
    batching: Annotated[Literal["mixed", "per_subset", "by_length"], Word] = "mixed"
    """What may share a batch: all subsets (mixed), one subset (per_subset), or samples of one
    subset that have similar lengths (by_length)."""
    given_stop: Stop | None = Field(None, alias="stop")
    """When an epoch ends: down, up_down, all_exhausted, once, total, never, or {"steps": N}. By
    default up_down for mixed batches, and total for others. {"tokens": "300B"} or {"samples": N}
    is the length of the whole run."""
    draws: Annotated[Literal["random", "even", "by_rank"], Word] = "random"
    """How subsets are drawn. even keeps each subset's count in every batch within 1 of its
    expectation. Under stop: once, by_rank gives each rank as few subsets as it can."""
    drop_last: bool = False
    """Drop short batches."""
    shuffle: bool = True
    """False keeps each subset in stored order."""
    sync_ranks: bool = False
    """Give all ranks the same subset in a step, where each batch is from one subset. By default
    only under by_length."""
    repeats: Count = 1
    """Emit each batch this many times in a row, to neighbouring ranks."""
    truncate_repeats: bool = False
    """Keep the epoch's length despite repeats, so that it has fewer distinct batches."""
    scales: Scales | None = None
    """Draw a resolution, and with it a batch size, for each step. For example
    {"base": 224, "min": 128, "max": 320}."""

    @property
    def stop(self) -> Stop:
        """The stop rule that was given, or else the default one."""
        return self.given_stop or Stop.model_validate("total" if self.per_subset else "up_down")

    @property
    def per_subset(self) -> bool:
        """Whether each batch is from one subset."""
        return self.batching != "mixed"

    @property
    def ranks_share_draws(self) -> bool:
        """Whether all ranks get the same subset in a step.

        Batches by length do so by default, since only then can the ranks get the same bucket.
        """
        if "sync_ranks" in self.model_fields_set:
            return self.sync_ranks
        return self.batching == "by_length"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        rule = self.stop.rule
        if self.sync_ranks and not self.per_subset:
            raise ValueError(
                "sync_ranks needs batching: per_subset, because a mixed batch has no one subset to "
                "share"
            )
        if self.repeats > 1 and rule == "once":
            raise ValueError(
                "repeats cannot go with stop: once, which gives each sample exactly once"
            )
        if self.draws == "by_rank" and rule != "once":
            raise ValueError(
                "draws: by_rank needs stop: once, since its ranks do not draw by the weights"
            )
        if self.truncate_repeats and rule == "all_exhausted":
            raise ValueError(
                "truncate_repeats cannot go with stop: all_exhausted, which must finish every "
                "subset"
            )
        if self.scales and self.per_subset:
            raise ValueError(
                f"scales cannot go with batching: {self.batching}, where a pass is a fixed number "
                "of batches"
            )
        return self


@functools.lru_cache(2**10)
def _pick_beside(document_pick: str, joins: tuple[str, ...], field: str, of_chat: bool) -> str:
    """Return the value of `fields` that reads a document's labels or mask, if it has them.

    They are in the document's shards, and have its prefix: the labels of chosen_input_ids are
    chosen_labels.

    Args:
        document_pick: The value of `fields` that reads the document.
        joins: The names of the subset's joins.
        field: The name of the labels or the mask, without a prefix.
        of_chat: Whether the field is one that goes with a chat, such as its tools.
    """
    extensions = _CHAT_EXTENSIONS if of_chat else ("", ".npy", ".json")
    choices = []
    for stored in choices_in(document_pick):
        if INPUT_IDS in stored:
            prefix = stored.partition(INPUT_IDS)[0]
        else:
            prefix = next((f"{join}." for join in joins if stored.startswith(f"{join}.")), "")
        names = (f"{prefix}{field.removeprefix(prefix)}{extension}" for extension in extensions)
        choices += [name for name in names if name != stored]
    return f"{';'.join(dict.fromkeys(choices))}?"


class Settings(StorageConfig, SampleSettings, OrderSettings):
    """A shardmix config."""

    is_held_out: ClassVar[bool] = False  # whether these are the settings of `Mixer.holdout`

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

    _stored_ids: dict[str, str] = PrivateAttr({})  # see `with_stored_ids`

    @property
    def fills(self) -> dict[str, float]:
        """What `pad` fills some fields with. All others get zeros."""
        given = self.pad if isinstance(self.pad, dict) else {}
        in_views = {
            name_in_view(name, view): given[name] for name in given for view in self.view_names
        }
        return {LABELS: IGNORED_LABEL, **in_views, **given}

    @property
    def stage_unit(self) -> StageUnit:
        """What the stages of the schedule count. All agree."""
        return self.schedule[0].unit if self.schedule else "step"

    @property
    def packs_tokens(self) -> bool:
        """Whether rows are packed from tokens and not from whole samples. All subsets agree."""
        return self.token_pack_of(next(iter(self.subsets))) is not None

    def pack_of(self, name: str) -> Pack | None:
        """Return the mix's `pack`, with a subset's own keys and its `too_long` filled in."""
        if self.pack is None:
            return None
        if name not in self._packs:
            self._packs[name] = self._choose_pack(name, self.pack)
        return self._packs[name]

    def token_pack_of(self, name: str) -> Pack | None:
        """Return a subset's pack, if that is of tokens."""
        pack = self.pack_of(name)
        return None if pack is None or pack.by else pack

    def with_stored_ids(self, name: str, field: str) -> Self:
        """Return these settings, given that a subset has turned out to store ids in a field."""
        copied = self.model_copy()
        copied._stored_ids = self._stored_ids | {name: field}  # noqa: SLF001
        return copied

    def with_format(self, name: str, shard_format: str) -> Self:
        """Return these settings with the `format` that a subset's files have turned out to have."""
        subset = self.subsets[name].model_copy(update={"format": shard_format})
        copied = self.model_copy(update={"subsets": self.subsets | {name: subset}})
        try:
            copied._check_lengths_of(name)  # noqa: SLF001
        except ValueError as error:
            raise ConfigError(str(error)) from None
        return copied

    @functools.cached_property
    def _packs(self) -> dict[str, Pack]:
        """What `pack_of` has returned."""
        return {}

    def _choose_pack(self, name: str, of_mix: Pack) -> Pack:
        of_subset = self.subsets[name].pack
        packs_samples = of_mix.by or (of_subset and of_subset.by)
        packs_token_files = self.subsets[name].has_token_files and not packs_samples
        if packs_token_files:
            of_subset = self._pack_of_token_files(name)
        given = of_mix.keys_with(of_subset)
        pack: Pack = checked(Pack, given, f"subsets.{name}.pack") if of_subset else of_mix
        given["too_long"] = self._too_long_under(pack)
        if packs_token_files:
            return PackOfTokenFiles.model_construct(**given)
        if field := self._stored_ids.get(name) or self._field_named_as_ids(name, pack):
            given["field"] = field
            return PackOfStoredIds.model_construct(**given)
        return Pack.model_construct(**given)

    def _pack_of_token_files(self, name: str) -> SubsetPack:
        """Return a subset's own keys, with its ids as the field whatever the mix packs."""
        of_subset = self.subsets[name].pack or SubsetPack()
        if of_subset.chat:
            raise ValueError(f"subset {name!r} has token files and no messages. Remove pack.chat")
        listed = self.listed_fields_of(name)
        of_ids = [field for field in listed if INPUT_IDS in choices_in(listed[field])]
        return of_subset.model_copy(update={"field": of_ids[0] if of_ids else INPUT_IDS})

    def _field_named_as_ids(self, name: str, pack: Pack) -> str | None:
        """Return the field of a subset's documents, if its name alone shows that it has ids."""
        if not pack.takes_text or pack.chat:
            return None
        if pack.field:
            return pack.field if INPUT_IDS in pack.field else None
        listed = self.listed_fields_of(name)
        return INPUT_IDS if INPUT_IDS in listed and pack.document_field not in listed else None

    @property
    def too_long(self) -> TooLong:
        """What becomes of a sample that is too long, unless its subset's pack says otherwise."""
        return self._too_long_under(self.pack)

    def _too_long_under(self, pack: Pack | None) -> TooLong:
        too_long = (pack and pack.too_long) or self.given_too_long
        too_long = too_long or ("split" if pack and not pack.by else "error")
        return "error" if pack and pack.chat and too_long == "split" else too_long

    def too_long_of(self, name: str) -> TooLong:
        """Return what becomes of a subset's samples that are too long."""
        return self._too_long_under(self.pack_of(name))

    def for_samples_of(self, name: str) -> SampleSettings:
        """Return what is done to a subset's samples, by its settings or else by the mix's.

        A subset's `decode` adds to the mix's, and does not replace it.
        """
        known = self._sample_settings
        if name not in known:
            known[name] = self._choose_sample_settings(name)
        return known[name]

    @functools.cached_property
    def _sample_settings(self) -> dict[str, SampleSettings]:
        """What `for_samples_of` has returned, since opening a subset asks for it many times."""
        return {}

    def __copy__(self) -> Self:
        """Leave the cache behind, since `model_copy` goes on to change the copy's settings."""
        copied = super().__copy__()
        for cached in ("_sample_settings", "_packs", "has_holdout", "keeps_shapes", "view_names"):
            vars(copied).pop(cached, None)
        return copied

    def _choose_sample_settings(self, name: str) -> SampleSettings:
        subset = self.subsets[name]
        chosen = {}
        for key in SampleSettings.model_fields:
            value = getattr(subset, key)
            chosen[key] = getattr(self, key) if value is None else value
        if subset.decode and self.decode:
            # The subset's kinds come first, since their order ranks a sample's pictures.
            chosen["decode"] = _with_defaults(subset.decode, self.decode)
        if chosen["fields"] and chosen["decode"]:
            chosen["fields"] = _with_holders_of_labels(chosen["fields"], chosen["decode"], subset)
        if chosen["views"]:
            chosen["views"] = {
                view_name: view.with_defaults(chosen["crop"], chosen["flip"])
                for view_name, view in chosen["views"].items()
            }
        pack = self.token_pack_of(name)
        if pack and (chosen["fields"] or not chosen["transform"]):  # a transform may use any field
            listed = chosen["fields"] or {pack.document_field: self.document_pick_of(name)}
            chosen["fields"] = _with_defaults(listed, self.beside_tokens_of(name))
        paths = [path for kind in (chosen["decode"] or {}).values() for path in kind.time_paths]
        if paths and chosen["fields"]:
            chosen["fields"] = {**chosen["fields"], **picks_of_times(paths, subset.expand)}
        return SampleSettings.model_construct(**chosen)

    def holdout_of(self, name: str) -> Holdout | None:
        """Return a subset's `holdout`, or else the mix's. It is None if nothing is held out."""
        holdout = self.subsets[name].holdout or self.holdout
        if not (holdout and holdout.fraction):
            return None
        if self.subsets[name].folder and not holdout.by:
            # Runs of neighbours would be of few classes, and a new file would move them.
            return holdout.model_copy(update={"by": FILE_FIELD})
        return holdout

    @functools.cached_property
    def has_holdout(self) -> bool:
        """Whether any subset holds samples out."""
        return any(map(self.holdout_of, self.subsets))

    def length_of(self, name: str) -> str | None:
        """Return the field or value that gives the length of a subset's samples, if one is used."""
        if pack := self.pack_of(name):
            return pack.by or pack.document_field
        return self.for_samples_of(name).length

    def has_geometry(self, name: str) -> bool:
        """Tell whether `resize`, `scales`, `views`, `crop` or `flip` applies to a subset."""
        samples = self.for_samples_of(name)
        is_resized = bool(self.scales or samples.resize or samples.views)
        return is_resized or samples.crop is not None or samples.flip is not None

    def has_clips(self, name: str) -> bool:
        """Tell whether a subset's sounds and videos are cut to a stretch of time."""
        return any(kind.has_clip for kind in (self.for_samples_of(name).decode or {}).values())

    def views_of(self, name: str) -> dict[str, View]:
        """Return a subset's views, each with the subset's `crop` and `flip` as its defaults."""
        return self.for_samples_of(name).views or {}

    @functools.cached_property
    def view_names(self) -> frozenset[str]:
        """The names of all subsets' views."""
        return frozenset(view for name in self.subsets for view in self.views_of(name))

    def picture_size(self, name: str) -> Resize | None:
        """Return what a subset's pictures are resized to, if they are.

        Under `scales` and in aspect buckets this is the base size, and each batch has its own.
        """
        return self.scales.base if self.scales else self.for_samples_of(name).resize

    @functools.cached_property
    def keeps_shapes(self) -> bool:
        """Whether the `resize` of any subset or view keeps the shapes of its pictures."""
        sizes = list(map(self.picture_size, self.subsets))
        sizes += [view.resize for name in self.subsets for view in self.views_of(name).values()]
        return any(isinstance(size, ShortSide) for size in sizes)

    @property
    def pads_pictures(self) -> bool:
        """Whether `pad` also brings pictures to one size, since `resize` keeps their shapes."""
        return bool(self.pad) and self.keeps_shapes

    def decodes_fields(self, name: str) -> bool:
        """Tell whether any field of a subset may be decoded. A geometry decodes every image."""
        return bool(self.for_samples_of(name).decode) or self.has_geometry(name)

    def listed_fields_of(self, name: str) -> dict[str, str]:
        """Return the `fields` that the user has set for a subset."""
        fields = self.subsets[name].fields
        return (self.fields if fields is None else fields) or {}

    def document_pick_of(self, name: str) -> str:
        """Return where a subset's documents are stored, in the form of a value of `fields`.

        A chat may also be a file of its own, or a key of a JSON file or of a struct.
        """
        pack = self.token_pack_of(name)
        assert pack is not None
        field = pack.document_field
        if listed := self.listed_fields_of(name).get(field):
            return listed
        if not pack.chat:
            return field
        choices = [field + extension for extension in _CHAT_EXTENSIONS]
        outer = field.rpartition(".")[0] or "json"
        return ";".join(choices if outer in self.subsets[name].join else [*choices, outer])

    def beside_tokens_of(self, name: str) -> dict[str, str]:
        """Return the labels and masks that `pack` looks for in a subset, in the form of `fields`.

        `fields` that only say where the document is stored do not exclude them. `fields` that list
        the document under its stored name do. For chats these are the other parts, such as tools,
        which only `pack.ignore` excludes.
        """
        pack = self.token_pack_of(name)
        if pack is None:
            return {}
        listed = self.listed_fields_of(name)
        document = pack.document_field
        if listed.get(document) == document and not pack.chat:
            return {field: listed[field] for field in pack.beside_tokens if field in listed}
        document_pick = self.document_pick_of(name)
        joins = tuple(self.subsets[name].join)
        return {
            field: listed.get(field) or _pick_beside(document_pick, joins, field, bool(pack.chat))
            for field in pack.beside_tokens
        }

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self._check_lengths()
        self._check_chats()
        self._check_too_long()
        self._check_pack()
        for name in self.subsets:
            self._check_lengths_of(name)
        for name in self.subsets:
            self._check_batches_of(name)
            check_clips(self.for_samples_of(name).decode or {}, self.subsets[name].values)
        self._check_shared_views()
        self._check_schedule()
        self._check_amounts()
        self._check_holdouts()
        return self

    def _check_lengths(self) -> None:
        """Refuse settings about lengths where nothing goes by length."""
        if self.batching == "by_length":
            if self.pack:
                raise ValueError(
                    "pack cannot go with batching: by_length, since its rows all have one length"
                )
            if not self.batch_budget:
                raise ValueError(
                    "batching: by_length needs batch_budget, the most that a batch's size times "
                    "its longest length may be"
                )
            return
        for key in ("batch_budget", "buckets"):
            if key in self.model_fields_set:
                raise ValueError(f"{key} needs batching: by_length")
        in_use = {
            "too_long": self.given_too_long is not None,
            "no_length": self.no_length == "drop",
            "raw_lengths": self.raw_lengths,
        }
        for key, is_used in in_use.items():
            if is_used and not self.pack:
                raise ValueError(f"{key} needs batching: by_length or pack")

    def _check_chats(self) -> None:
        """Refuse settings that only chats can use where there are none, and the reverse."""
        if self.pack is None:
            return
        packs = {name: self.pack_of(name) for name in self.subsets}
        with_chats = {name for name, pack in packs.items() if pack and pack.chat}
        of_mix = {"too_long": self.given_too_long} | self.pack.keys_set
        _check_keys_for_chats("pack", of_mix, bool(with_chats), len(with_chats) == len(packs))
        for name, subset in self.subsets.items():
            if subset.pack:
                has_chats = name in with_chats
                keys = subset.pack.keys_set
                _check_keys_for_chats(f"subsets.{name}.pack", keys, has_chats, has_chats)
        if with_chats and self.raw_lengths:
            raise ValueError("raw_lengths cannot go with pack.chat, whose template adds all tokens")

    def _check_too_long(self) -> None:
        if self.pack and len({self.given_too_long, self.pack.too_long} - {None}) > 1:
            raise ValueError("too_long and pack.too_long differ. Set only one of them")
        for name in self.subsets:
            too_long = self.too_long_of(name)
            if too_long in ("split", "truncate") and not self.token_pack_of(name):
                raise ValueError(
                    f"too_long: {too_long} is for packed tokens. A whole sample can only be dropped"
                )

    def _check_pack(self) -> None:
        if self.pack and self.scales:
            raise ValueError("pack cannot go with scales")
        if self.packs_tokens and self.pad:
            raise ValueError("pack cannot go with pad, since it pads its rows itself")
        for name, subset in self.subsets.items():
            if subset.pack and not self.pack:
                raise ValueError(f"subsets.{name}.pack needs a pack on the mix, with the length")
            if bool(self.token_pack_of(name)) != self.packs_tokens:
                raise ValueError(
                    "rows of tokens and rows of whole samples cannot share a mix. Set pack.by for "
                    f"both or neither of the subsets {next(iter(self.subsets))!r} and {name!r}"
                )

    def _check_lengths_of(self, name: str) -> None:
        """Refuse a subset whose samples could not be measured or packed."""
        samples = self.for_samples_of(name)
        if self.batching == "by_length" and not samples.length:
            raise ValueError(f"subset {name!r} needs length, such as json.duration")
        if self.batching != "by_length" and samples.length:
            raise ValueError(
                "length needs batching: by_length. To pack samples by a stored length, set "
                "pack: {by: ...}"
            )
        pack = self.token_pack_of(name)
        if pack is None:
            return
        if samples.fields and pack.document_field not in samples.fields:
            raise ValueError(
                f"pack takes the field {pack.document_field!r}, which the fields of subset "
                f"{name!r} leave out"
            )

        def joins_of(pick: str) -> set[str | None]:
            return {self.subsets[name].source_of(choice)[0] for choice in choices_in(pick)}

        for field, pick in self.beside_tokens_of(name).items():
            decides_length = field == ATTENTION_MASK or pack.chat
            if decides_length and not joins_of(pick) <= joins_of(self.document_pick_of(name)):
                raise ValueError(
                    f"subset {name!r}: {field} decides a document's length, so it must come from "
                    f"the same shards as {pack.document_field}"
                )

    def _check_batches_of(self, name: str) -> None:
        """Refuse a subset whose batch size or picture size does not fit the mix's batching."""
        subset = self.subsets[name]
        if subset.batch_size and not self.per_subset:
            raise ValueError(f"subsets.{name}.batch_size needs batching: per_subset")
        if subset.split_by == "aspect" and not self.per_subset:
            raise ValueError(
                f"subsets.{name}.split_by: aspect needs batching: per_subset, to keep its shapes "
                "apart"
            )
        samples = self.for_samples_of(name)
        if self.scales and samples.resize:
            raise ValueError(
                f"subset {name!r} has resize, but scales decide the size of every image"
            )
        if samples.views:
            self._check_views_of(name)
        else:
            _check_crop(f"subset {name!r}", samples.crop, self.picture_size(name))

    def _check_views_of(self, name: str) -> None:
        views = self.views_of(name)
        for view_name, view in views.items():
            owner = f"view {view_name!r} of subset {name!r}"
            size = view.resize or self.picture_size(name)
            _check_crop(owner, view.crop, size)
            check_stackable(view, size, owner)
        has_buckets = self.subsets[name].split_by == "aspect"
        if (self.scales or has_buckets) and all(view.resize for view in views.values()):
            raise ValueError(
                f"{'scales' if self.scales else 'aspect buckets'} would size none of the views of "
                f"subset {name!r}, since each has its own resize. Remove it from those that are to "
                "follow them"
            )

    def _check_shared_views(self) -> None:
        """Refuse subsets whose pictures would have different names or counts in one batch."""
        if self.per_subset or not self.view_names:
            return
        counts = {
            name: {view_name: view.count for view_name, view in self.views_of(name).items()}
            for name in filter(self.has_geometry, self.subsets)
        }
        for one, other in pairwise(counts):
            if counts[one] != counts[other]:
                raise ValueError(
                    f"the subsets {one!r} and {other!r} share batches, so they need views of the "
                    "same names and counts. Set views on the mix, or set batching: per_subset"
                )

    def _check_holdouts(self) -> None:
        """Refuse subsets that would put equal values of one `holdout.by` on different sides."""
        first_with: dict[str, str] = {}
        for name in self.subsets:
            holdout = self.holdout_of(name)
            if holdout is None or holdout.by is None:
                continue
            first = first_with.setdefault(holdout.by, name)
            if holdout != self.holdout_of(first):
                raise ValueError(
                    f"the subsets {first!r} and {name!r} hold out different fractions by "
                    f"{holdout.by}, so one would train on values that the other holds out. Give "
                    "both the same fraction"
                )

    def _check_schedule(self) -> None:
        if self.schedule and self.stop.rule == "once":
            raise ValueError("schedule cannot go with stop: once, where weights play no part")
        for earlier, later in pairwise(self.schedule):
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

    def _check_amounts(self) -> None:
        """Refuse a stop or a schedule in tokens or samples that cannot be planned exactly."""
        if self.stop.amount:
            self._check_countable("stop", self.stop.rule)
            if self.scales and self.scales.updates:
                raise ValueError(
                    f"scales.updates go by epochs, and a run that stops by {self.stop.rule} has "
                    "only one. Use stop: {steps: N}"
                )
        if self.stage_unit == "step":
            return
        self._check_countable("schedule", self.stage_unit)
        batch = self._only_batch_size() * (self.pack.length if self.pack else 1)
        for stage in self.schedule:
            if 0 < stage.ramp < batch:
                raise ValueError(
                    f"schedule: the ramp of the stage at {stage.describe()} counts {stage.unit} "
                    f"too, and {stage.ramp} are less than one batch"
                )

    def _check_countable(self, setting: str, unit: str) -> None:
        if self.batching == "by_length":
            raise ValueError(
                f"{setting} cannot go by {unit} under batching: by_length, whose plan counts only "
                "batches. Write it in steps, or use pack"
            )
        if unit == "tokens" and not self.pack:
            raise ValueError(
                f"{setting} can go by tokens only with pack, since it counts rows times their "
                "length. Set pack, or write it in samples"
            )
        if unit == "samples" and self.pack:
            raise ValueError(
                f"{setting} cannot go by samples with pack, whose plan counts only rows. Write it "
                f"in tokens, of which a row has {self.pack.length}"
            )

    def _only_batch_size(self) -> int:
        """Return the size that all batches have, as a schedule in tokens or samples needs it."""
        sizes = {subset.batch_size or self.batch_size for subset in self.subsets.values()}
        if self.scales:
            cure = "Use resize in place of scales"
        elif len(sizes) > 1:
            cure = "Give all subsets the same batch_size"
        elif self.per_subset and not self.drop_last and sizes != {1}:
            cure = "Set drop_last, so that no pass ends with a short one"
        else:
            return sizes.pop()
        raise ValueError(
            f"a schedule in {self.stage_unit} needs batches of one size. {cure}, or write the "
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


def _with_holders_of_labels(
    fields: Mapping[str, str], decode: Mapping[str, Kind], subset: SubsetSettings
) -> dict[str, str]:
    """Let a pick of labels or an array, such as json.boxes, be a key in a file or a struct.

    The fields that may hold that key become its further choices, as in ``json.boxes;json``.
    """
    picks = dict(fields)
    for name, pick in fields.items():
        if name not in decode or decode[name].name not in (*LABEL_KINDS, "array"):
            continue
        choices = []
        for choice in choices_in(pick):
            choices.append(choice)
            if choice.lower().endswith(_ARRAY_FILES):
                continue
            while (choice := choice.rpartition(".")[0]) and choice not in subset.join:
                choices.append(choice)
        picks[name] = ";".join(dict.fromkeys(choices)) + ("?" if pick.endswith("?") else "")
    return picks


def _with_defaults(given: Mapping[str, T], defaults: Mapping[str, T]) -> dict[str, T]:
    """Return the `given` entries, followed by those of `defaults` that it lacks."""
    return {**given, **{key: value for key, value in defaults.items() if key not in given}}
