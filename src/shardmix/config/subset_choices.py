"""Chooses each subset's pack, fields and geometry, from its own settings and the mix's."""

import functools
from collections.abc import Mapping
from typing import Self, TypeVar

from pydantic import PrivateAttr

from shardmix.config.clips import picks_of_times
from shardmix.config.declared import DeclaredSettings
from shardmix.config.decoding import LABEL_KINDS, Kind, Resize, ShortSide
from shardmix.config.folder_address import FILE_FIELD
from shardmix.config.holdout import Holdout
from shardmix.config.lengths import (
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    Pack,
    PackOfStoredIds,
    PackOfTokenFiles,
    SubsetPack,
    TooLong,
)
from shardmix.config.model import checked
from shardmix.config.subset import SampleSettings, SubsetSettings, choices_in
from shardmix.config.views import View, name_in_view

T = TypeVar("T")

_ARRAY_FILES = (".npy", ".npz")  # A pick that ends so is a file, and no key in another.
_OF_ALL_SUBSETS = ("has_holdout", "keeps_shapes", "view_names")  # cached properties
_CHAT_EXTENSIONS = ("", ".json", ".txt")  # of a column, and of the files in a tar


class SubsetChoices(DeclaredSettings):
    """A mix's settings, which can tell what holds for each subset."""

    _stored_ids: dict[str, str] = PrivateAttr({})  # see `with_stored_ids`

    def with_stored_ids(self, name: str, field: str) -> Self:
        """Return these settings, given that a subset has turned out to store ids in a field."""
        copied = self._copy_for_other_tokens()
        copied._stored_ids = self._stored_ids | {name: field}  # noqa: SLF001
        return copied

    def _copy_for_other_tokens(self, **update: object) -> Self:
        """Return a copy in which only how one subset stores its tokens is to differ.

        Thousands of subsets may each make one, so it keeps the facts that go over all of them.
        """
        copied = self.model_copy(update=update)
        for cached in _OF_ALL_SUBSETS:
            if cached in vars(self):
                vars(copied)[cached] = vars(self)[cached]
        return copied

    @property
    def fills(self) -> dict[str, float]:
        """What `pad` fills some fields with. All others get zeros."""
        given = self.pad if isinstance(self.pad, dict) else {}
        in_views = {
            name_in_view(name, view): given[name] for name in given for view in self.view_names
        }
        return {LABELS: IGNORED_LABEL, **in_views, **given}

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
        for cached in ("_sample_settings", "_packs", *_OF_ALL_SUBSETS):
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
