"""The settings of one subset."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Never, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from shardmix.config.conditions import Condition
from shardmix.config.decoding import Chance, Crop, CropName, Decode, Resize
from shardmix.config.folder_address import FILE_FIELD, FolderAddress
from shardmix.config.holdout import Holdout
from shardmix.config.lengths import SubsetPack
from shardmix.config.model import Model, checked
from shardmix.config.storage_options import StorageOptions
from shardmix.config.values import (
    Count,
    Function,
    Location,
    Positive,
    Weight,
    Weights,
    Word,
    label,
    named,
    number,
    switch,
    word,
)
from shardmix.config.views import Views, refuse_unused_defaults
from shardmix.util import urls
from shardmix.util.text import printable


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _picks(value: Any) -> Any:
    """Turn any form of `fields` into each output name with its stored fields, as in "jpg;png".

    The best choice comes first. In a list of fields, each keeps its name.
    """
    if isinstance(value, str | list | tuple):
        value = {str(choice).split(";")[0].strip(" .?"): choice for choice in _listed(value)}
    if not isinstance(value, Mapping):
        return value
    picks = {}
    for name, source in named(value).items():
        text = ";".join(map(str, source)) if isinstance(source, list | tuple) else str(source or "")
        picks[name] = ";".join(choice.strip().lstrip(".") for choice in text.split(";"))
        if not picks[name].strip(";?"):
            raise ValueError(f"{name!r} needs a field to read")
        if name.startswith("__") and name.endswith("__"):
            raise ValueError(f"{name!r} needs a name that is not of the form __name__")
    return picks


def choices_in(pick: str) -> list[str]:
    """Return the stored fields that a value of `fields` names, best first."""
    return pick.rstrip("?").split(";")


def _switches(value: Any) -> Any:
    """Turn words such as ``no`` into booleans, in the storage options that are switches.

    Storage options have no types to go by, and ``anon: no`` would be true as text.
    """
    if not isinstance(value, Mapping):
        return value
    flags = ("anon", "use_ssl", "ssl", "requester_pays", "version_aware")
    switches = {key: switch(value[key]) for key in flags if key in value}
    return dict(value) | {key: on for key, on in switches.items() if on is not None}


def _for_the_shards(given: Mapping[str, Any], earlier: ValidationInfo) -> StorageOptions:
    shards, index = earlier.data.get("shards", ()), earlier.data.get("index")
    return StorageOptions.for_shards(given, shards, index, earlier.data.get("files", {}).values())


def _file_folder(folder: str) -> str:
    """Refuse an address below which a name could mean anything but a file in that folder."""
    if urls.is_local(urls.normal(folder)):
        return folder
    protocol, _, place = folder.partition("://")
    if urls.is_pipe(folder) or ("::" in folder and not urls.is_http(folder)):
        raise ValueError("files are read from a folder, and not from a command or an archive")
    if not place.partition("?")[0].strip("/"):
        raise ValueError(f"{protocol}:// needs a server or a bucket")
    if "#" in place or ("?" in place and not urls.is_http(folder)):
        raise ValueError("the address of a folder cannot have a fragment or a version")
    return folder


def _or_path_of_file(key: str | None, earlier: ValidationInfo) -> str | None:
    return key or (FILE_FIELD if earlier.data.get("format") == "folder" else None)


def _ratio(value: Any) -> Any:
    """Turn a ratio such as 1.5 or "4:3" into the form "width:height"."""
    parts = value.split(":") if isinstance(value, str) else [value]
    sides = [number(part) for part in parts]
    if len(sides) > 2 or min(sides) <= 0:
        raise ValueError(f"{value!r} is not a ratio such as 4:3 or 1.5")
    return ":".join(map(label, [*sides, 1][:2]))


def _format(value: Any) -> Any:
    name = word(value)
    return "jsonl" if name in ("json", "json_lines", "jsonlines", "ndjson") else name


def _dtype_name(value: Any) -> Any:
    """Turn a type of numpy or torch into its name."""
    name = value.__name__ if isinstance(value, type) else str(value)
    return word(name.rpartition(".")[2])


Format = Literal["tar", "parquet", "jsonl", "arrow", "megatron", "tokens", "folder"]
TokenType = Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]
Key = Annotated[str, Field(min_length=1), BeforeValidator(label)]
FormatName = Annotated[Format, BeforeValidator(_format)]
Fields = Annotated[
    dict[str, str], BeforeValidator(_picks), WithJsonSchema({"type": ["object", "array", "string"]})
]
Options = Annotated[
    StorageOptions,
    GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any])),
    BeforeValidator(_switches),
    AfterValidator(_for_the_shards),
    Field(default_factory=dict, validate_default=True, repr=False),
]
SizeSource = Annotated[
    tuple[str, ...],
    Field(min_length=1, max_length=2),
    BeforeValidator(_listed),
    WithJsonSchema({"type": ["array", "string"]}),
]
Ratio = Annotated[str, BeforeValidator(_ratio), WithJsonSchema({"type": ["string", "number"]})]


class Aspect(Model):
    """The buckets of ``split_by: aspect``."""

    ratios: tuple[Ratio, ...] = Field(
        ("1:2", "9:16", "2:3", "3:4", "1:1", "4:3", "3:2", "16:9", "2:1"), min_length=1
    )
    """Width to height. Each image goes to the nearest."""
    multiple: Count = 32
    """Each bucket's sides are multiples of this."""
    size_from: SizeSource | None = None
    """The values that hold height and width, such as [json.height, json.width], or a picture's
    field. By default the first picture."""
    missing: Annotated[Literal["error", "drop"], Word] = "error"
    """What becomes of a sample that has no picture, and so no bucket."""


class SampleSettings(Model):
    """What is done to each sample. A subset's own setting beats the mix's."""

    fields: Fields | None = None
    """The fields to read, and their names in the batch, such as {"image": "jpg;png"}. The rest is
    not read. End one with ? if a subset may lack it."""
    decode: Decode | None = None
    """True decodes each field by its extension, and a list decodes only those fields. A mapping
    such as {"flac": "audio"} says what kind each field is."""
    resize: Resize | None = None
    """The size [height, width], or one number for both, that pictures are cropped and scaled to,
    after they are turned upright. {"short": 800, "max": 1333} keeps their shape."""
    crop: Crop | None = None
    """Which part of a picture is kept: center, random or random_resized. With none, the whole
    picture is stretched."""
    flip: Chance | None = None
    """The probability of a horizontal flip."""
    views: Views | None = None
    """Several crops of each picture, such as {"local": {"count": 8, "resize": 96}}. A picture jpg
    then arrives as jpg.local, with the crops on its first axis."""
    transform: Function | None = None
    """A function from a decoded sample to a sample, or its name as module:function."""
    length: Annotated[str, Field(min_length=1)] | None = None
    """Under by_length, what gives a sample's length: a stored value such as json.duration, or a
    field of audio, an array or a list."""

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        refuse_unused_defaults(self.views or {}, self.keys_set)
        return self


class ShardSettings(Model):
    """Where the shards of a subset or a join are, and how they are counted and read."""

    shards: Annotated[
        tuple[Location, ...],
        Field(min_length=1, repr=False),
        BeforeValidator(_listed),
        WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
    ]
    """Where the data is: a pattern with braces, a glob, a folder, a manifest, or a list of
    these."""
    format: FormatName | None = None
    """The format of the shards. By default their names tell. folder takes each file of a folder as
    a sample, with the fields file and label."""
    dtype: Annotated[TokenType, BeforeValidator(_dtype_name)] | None = None
    """Under format: tokens, the type of the ids in files that have no header, such as uint16."""
    key: Annotated[Key | None, AfterValidator(_or_path_of_file)] = Field(
        None, validate_default=True
    )
    """What gives __key__: a column, or in a tar a stored value such as json.id. By default a tar's
    files give it, and a row has its file's name and its number."""
    access: Annotated[Literal["seek", "sequential"], Word] | None = None
    """How shards are read: by their index (seek), or from their start (sequential). By default
    seek, where that is possible."""
    index: Location | None = Field(None, repr=False)
    """Where `shardmix index --out` wrote the index."""
    files: Annotated[
        dict[str, Annotated[Location, AfterValidator(_file_folder)]], BeforeValidator(named)
    ] = Field({}, repr=False)
    """The columns that name files, each with the folder or address that those lie below, such as
    {"image": "images/"}. Such a column gives the files in place of their names."""
    storage_options: Options
    """Options for the fsspec filesystem. They go only to the servers that `shards` names."""
    samples_per_shard: Count | None = None
    """The number of samples in each shard that no index or sidecar file covers."""
    split: Annotated[str, BeforeValidator(label)] | None = None
    """The split to read, such as train or test, or all. An Energon or timm manifest tells each
    shard's split, or else its name does."""
    multipart_fields: bool = False
    """True says that a tar's files such as a.1.jpg and a.2.jpg are one sample, although they look
    like several."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"shards": value} if isinstance(value, str | os.PathLike | list | tuple) else value

    @functools.cached_property
    def folder(self) -> str | None:
        """Under ``format: folder``, the whole address of the folder."""
        return FolderAddress.of(self.shards).folder if self.format == "folder" else None

    @property
    def file_folders(self) -> dict[str, str]:
        """The columns that name loose files, each with the whole address of the files' folder."""
        if self.folder:
            return {FILE_FIELD: self.folder}
        return {column: urls.normal(folder) for column, folder in self.files.items()}

    @property
    def has_token_files(self) -> bool:
        """Whether the shards are known to be files of token ids."""
        if self.format:
            return self.format in ("megatron", "tokens")
        return self.dtype is not None or self.shards[0].endswith(".idx")

    @model_validator(mode="after")
    def _check_dtype(self) -> Self:
        if self.dtype and self.format not in (None, "tokens"):
            raise ValueError(f"dtype is for format: tokens, and {self.format} states its own types")
        return self

    @model_validator(mode="after")
    def _check_folder(self) -> Self:
        if self.folder is None:
            return self
        _file_folder(self.folder)
        given = {
            "files": self.files,
            "key": self.key != FILE_FIELD,
            "samples_per_shard": self.samples_per_shard,
            "access": self.access == "sequential",
        }
        if unusable := [name for name, value in given.items() if value]:
            raise ValueError(
                "format: folder lists the files itself, reads each alone, and has their paths as "
                f"keys. Remove {unusable[0]}"
            )
        return self

    def with_index(self, index: str) -> Self:
        """Return these settings with another `index`, as `shardmix index --out` gives it."""
        changes: dict[str, Any] = {"index": index}
        # A join that has no options goes on borrowing its subset's.
        if "storage_options" in self.model_fields_set:
            changes["storage_options"] = self.storage_options.with_index(index)
        return self.model_copy(update=changes)


class JoinSettings(ShardSettings):
    """Other shards that hold more fields of a subset's samples, under the same keys."""

    missing: Annotated[Literal["error", "drop", "keep"], Word] = "error"
    """What becomes of a sample whose key these shards lack."""


class SubsetSettings(SampleSettings, ShardSettings):
    """One dataset of the mix."""

    weight: Weight | None = None
    """How often this subset is drawn: a number, or a fixed share such as "25%"."""
    max_passes: Positive | None = None
    """The most passes that this subset gives in the whole run, such as 4 or 0.5. Its share then
    goes to the others."""
    batch_size: Count | None = None
    """This subset's batch size, where each batch is from one subset. By default the mix's."""
    join: Annotated[dict[str, JoinSettings], BeforeValidator(named)] = {}
    """Other shards to join by key, each under a name. Their fields are called NAME.FIELD."""
    values: Annotated[dict[str, Function], BeforeValidator(named)] = {}
    """Functions from a decoded sample to a number, a text or a boolean, each under a name by which
    other settings use it, such as {"quality": "filters:quality"}. They are run once."""
    where: Annotated[dict[str, Condition], WithJsonSchema({"type": "object"})] = {}
    """Keep only the samples whose values match, such as
    {"json.lang": ["en", "de"], "json.score": {"min": 0.5}}."""
    split_by: str | None = None
    """Make one subset for each value of this field, such as cls or json.lang. aspect makes one for
    each bucket of aspect ratios."""
    split_weights: Weights = {}
    """The weights of the values of split_by, within this subset's share."""
    aspect: Aspect = Aspect()
    """The buckets of split_by: aspect, such as {"ratios": ["1:1", "4:3"], "multiple": 64}."""
    share_reads: bool = True
    """False keeps the values of split_by apart even where they could be read together."""
    expand: Annotated[str, Field(min_length=1)] | None = None
    """A count or a list, such as json.segments. Each sample stands once for each entry, and
    __entry__ has the entry's number."""
    holdout: Holdout | None = None
    """The share of the samples to keep out of training, in place of the mix's holdout. 0 keeps none
    out."""
    pack: SubsetPack | None = None
    """Keys that add to the mix's pack or replace its own, such as {"field": "content"}. The length
    is the same for all."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return value.settings if isinstance(value, Subset) else super().expand_shorthand(value)

    def source_of(self, path: str) -> tuple[str | None, str]:
        """Return the join that a field or a value comes from, and its name there.

        The join is None for the subset's own shards.
        """
        join, _, rest = path.partition(".")
        return (join, rest) if rest and join in self.join else (None, path)

    def picks_from(
        self, join: str | None, fields: Mapping[str, str] | None
    ) -> dict[str, list[str]] | None:
        """Return the stored fields that each name in `fields` may take from some shards.

        Args:
            join: The join whose shards are meant, or None for the subset's own.
            fields: The setting `fields`. If it is empty, all is read and the result is None.
        """
        if not fields:
            return None
        picks: dict[str, list[str]] = {}
        for name, text in fields.items():
            for source, field in map(self.source_of, choices_in(text)):
                if source == join:
                    picks.setdefault(name, []).append(field)
        return picks

    def joined(self, name: str) -> JoinSettings:
        """Return a join's settings, with their defaults filled in."""
        join = self.join[name]
        has_options = "storage_options" in join.model_fields_set
        options = join.storage_options if has_options else self.storage_options.borrowed()
        return join.model_copy(update={"storage_options": options, "split": join.split or "all"})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.split_weights and not self.split_by:
            raise ValueError("split_weights needs split_by")
        if "aspect" in self.model_fields_set and self.split_by != "aspect":
            raise ValueError("aspect needs split_by: aspect")
        for name in self.join:
            if not name or "." in name or name.startswith("__"):
                raise ValueError(
                    f"join: {printable(name)!r} must be a name with no dot, and not start with __"
                )
        if len({self.source_of(path)[0] for path in self.aspect.size_from or ()}) > 1:
            raise ValueError(
                "aspect.size_from: the height and the width must come from the same shards"
            )
        for column in self.files:
            join, name = self.source_of(column)
            if join:
                raise ValueError(
                    f"files.{printable(column)} is a column of a join. Set it there, as "
                    f"join.{printable(join)}.files.{printable(name)}"
                )
        self._check_names_of_values()
        return self

    def _check_names_of_values(self) -> None:
        for name in self.values:
            if not name or "." in name or ";" in name or name.startswith("__"):
                raise ValueError(
                    f"values: {printable(name)!r} must be a name with no dot or semicolon, and not "
                    "start with __"
                )
        if self.split_by == "aspect" and "aspect" in self.values:
            raise ValueError(
                "split_by: aspect makes buckets of aspect ratios. Give values.aspect another name"
            )
        if self.key in self.values:
            raise ValueError(
                f"key is read with each sample, so it must be stored, and values.{self.key} is a "
                "function. Name a column, or a value such as json.id"
            )


class Subset:
    """One dataset of a mix: its shards, its weight, and how its samples are read.

    The keywords are the keys of a subset in a config file. Those from `fields` on apply in place of
    the Mixer's, except that `decode` adds to it. None stands for a keyword's default.

    >>> Subset("/data/art/*.tar", weight="25%", fields={"image": "jpg;png"}, resize=(512, 512))

    Args:
        shards: Where the data is: a pattern with braces, a glob, a folder, a manifest, or a list of
            these.
        weight: How often this subset is drawn: a number, or a fixed share such as "25%".
        max_passes: The most passes that this subset gives in the whole run, such as 4 or 0.5. Its
            share then goes to the others.
        batch_size: This subset's batch size, where each batch is from one subset. By default the
            mix's.
        format: The format of the shards. By default their names tell. folder takes each file of a
            folder as a sample, with the fields file and label.
        dtype: Under format: tokens, the type of the ids in files that have no header, such as
            uint16.
        key: What gives __key__: a column, or in a tar a stored value such as json.id. By default a
            tar's files give it, and a row has its file's name and its number.
        access: How shards are read: by their index (seek), or from their start (sequential). By
            default seek, where that is possible.
        index: Where `shardmix index --out` wrote the index.
        files: The columns that name files, each with the folder or address that those lie below,
            such as {"image": "images/"}. Such a column gives the files in place of their names.
        samples_per_shard: The number of samples in each shard that no index or sidecar file covers.
        storage_options: Options for the fsspec filesystem. They go only to the servers that
            `shards` names.
        split: The split to read, such as train or test, or all. An Energon or timm manifest tells
            each shard's split, or else its name does.
        multipart_fields: True says that a tar's files such as a.1.jpg and a.2.jpg are one sample,
            although they look like several.
        join: Other shards to join by key, each under a name. Their fields are called NAME.FIELD.
        values: Functions from a decoded sample to a number, a text or a boolean, each under a name
            by which other settings use it, such as {"quality": "filters:quality"}. They are run
            once.
        where: Keep only the samples whose values match, such as {"json.lang": ["en", "de"],
            "json.score": {"min": 0.5}}.
        split_by: Make one subset for each value of this field, such as cls or json.lang. aspect
            makes one for each bucket of aspect ratios.
        split_weights: The weights of the values of split_by, within this subset's share.
        aspect: The buckets of split_by: aspect, such as {"ratios": ["1:1", "4:3"], "multiple": 64}.
        share_reads: False keeps the values of split_by apart even where they could be read
            together.
        expand: A count or a list, such as json.segments. Each sample stands once for each entry,
            and __entry__ has the entry's number.
        holdout: The share of the samples to keep out of training, in place of the mix's holdout. 0
            keeps none out.
        pack: Keys that add to the mix's pack or replace its own, such as {"field": "content"}. The
            length is the same for all.
        fields: The fields to read, and their names in the batch, such as {"image": "jpg;png"}. The
            rest is not read. End one with ? if a subset may lack it.
        decode: True decodes each field by its extension, and a list decodes only those fields. A
            mapping such as {"flac": "audio"} says what kind each field is.
        resize: The size [height, width], or one number for both, that pictures are cropped and
            scaled to, after they are turned upright. {"short": 800, "max": 1333} keeps their shape.
        crop: Which part of a picture is kept: center, random or random_resized. With none, the
            whole picture is stretched.
        flip: The probability of a horizontal flip.
        views: Several crops of each picture, such as {"local": {"count": 8, "resize": 96}}. A
            picture jpg then arrives as jpg.local, with the crops on its first axis.
        transform: A function from a decoded sample to a sample, or its name as module:function.
        length: Under by_length, what gives a sample's length: a stored value such as json.duration,
            or a field of audio, an array or a list.
    """

    # The models above are the home of each keyword's meaning. tests/config/test_keywords.py checks
    # that this signature and the docstring agree with them, and prints the text for `Args`.
    def __init__(
        self,
        shards: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        weight: float | str | None = None,
        *,
        max_passes: float | None = None,
        batch_size: int | None = None,
        format: Format | None = None,
        dtype: TokenType | None = None,
        key: str | None = None,
        access: Literal["seek", "sequential"] | None = None,
        index: str | os.PathLike[str] | None = None,
        files: Mapping[str, str | os.PathLike[str]] | None = None,
        samples_per_shard: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        split: str | None = None,
        multipart_fields: bool = False,
        join: Mapping[str, Any] | None = None,
        values: Mapping[str, Callable[[dict[str, Any]], Any] | str] | None = None,
        where: Mapping[str, Any] | None = None,
        split_by: str | None = None,
        split_weights: Mapping[Any, float | str] | None = None,
        aspect: Mapping[str, Any] | None = None,
        share_reads: bool = True,
        expand: str | None = None,
        holdout: float | str | Mapping[str, Any] | None = None,
        pack: Mapping[str, Any] | None = None,
        fields: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None,
        decode: bool | Sequence[str] | Mapping[str, Any] | None = None,
        resize: int | Sequence[int] | Mapping[str, int] | None = None,
        crop: CropName | Mapping[str, Any] | None = None,
        flip: float | None = None,
        views: Mapping[str, Mapping[str, Any]] | None = None,
        transform: Callable[[dict[str, Any]], dict[str, Any]] | str | None = None,
        length: str | None = None,
        **unknown: Never,
    ) -> None:
        self.settings: SubsetSettings = checked(SubsetSettings, keywords_in(locals()))

    def __repr__(self) -> str:
        return f"Subset({self.settings})"


def keywords_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of a constructor, from its `locals()` before it has assigned any.

    Those in `**unknown` are among them, so that validation can suggest the right spelling.
    """
    known = {name: value for name, value in arguments.items() if name not in ("self", "unknown")}
    return known | dict(arguments["unknown"])
