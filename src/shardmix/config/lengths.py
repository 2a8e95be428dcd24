"""The settings of batches by length, and of packing."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    WithJsonSchema,
    model_validator,
)

from shardmix.config.model import Model
from shardmix.config.values import Count, Positive, Word, import_function
from shardmix.util.text import printable, suggest

IGNORED_LABEL = -100  # the ignore_index of torch's losses

INPUT_IDS = "input_ids"
# Fields that a dataset may store beside its token ids.
LABELS = "labels"
ATTENTION_MASK = "attention_mask"
# These have a 0 for each token that is not trained on. The first two names are TRL's.
LOSS_MASKS = (
    "assistant_masks",
    "completion_mask",
    "assistant_mask",
    "loss_mask",
    "label_mask",
    "labels_mask",
)
# These two show that a stored sample is itself a packed row.
POSITION_IDS = "position_ids"
SEQ_LENGTHS = "seq_lengths"
BESIDE_TOKENS = (LABELS, ATTENTION_MASK, *LOSS_MASKS, POSITION_IDS, SEQ_LENGTHS)
# Fields that a dataset may store beside its chats. The last has variables for the template.
TOOLS = "tools"
SYSTEM_PROMPT = "system"
TEMPLATE_VARIABLES = "chat_template_kwargs"
BESIDE_CHATS = (TOOLS, SYSTEM_PROMPT, TEMPLATE_VARIABLES)

CHAT_OPTIONS = ("loss_on", "template", "roles")  # the keys of `pack` that only chats use
SPLITTING = {"too_long": "split", "fit": "cut"}  # the settings that put a document in several rows

TooLong = Annotated[Literal["error", "split", "truncate", "drop"], Word]
Fit = Annotated[Literal["best", "cut"], Word]


def _sorted_and_unique(edges: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(sorted(set(edges)))


def _form_of_buckets(value: Any) -> str:
    return "edges" if isinstance(value, list | tuple) else "number"


# Buckets are given by their number or by their edges. With tags, only the form in use is validated.
_BucketCount = Annotated[Count, Field(le=256), Tag("number")]
_BucketEdges = Annotated[
    tuple[Positive, ...],
    Field(min_length=1, max_length=1000),
    AfterValidator(_sorted_and_unique),
    Tag("edges"),
]
LengthBuckets = Annotated[_BucketCount | _BucketEdges, Discriminator(_form_of_buckets)]


def _tokenizer(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        text = os.path.expanduser(os.fspath(value).strip())
        names_function = re.fullmatch(r"[\w.-]+:[\w.]+", text)
        return import_function(text) if names_function else text
    if not (callable(value) or hasattr(value, "encode_batch")):
        raise ValueError(
            "give a name on the Hub, a file or a folder, a tokenizer, or a function from text to "
            f"ids, not a {type(value).__name__}"
        )
    return value


def _ignored_fields(value: Any) -> Any:
    names = value if isinstance(value, list | tuple) else [value]
    known = (*BESIDE_TOKENS, *BESIDE_CHATS)
    for name in names:
        if name not in known:
            raise ValueError(f"{printable(name)!r} is no label or mask. {suggest(name, known)}")
    return names


def _chat_fields(value: Any) -> Any:
    names = value if isinstance(value, list | tuple) else [value]
    are_names = all(isinstance(name, str) and name for name in names)
    if not are_names or len(names) not in (1, 2) or len(set(names)) < len(names):
        raise ValueError("name a field, such as messages, or two, such as [prompt, completion]")
    return names


def is_jinja(template: str) -> bool:
    """Tell whether a value of `pack.template` is the template itself, and not where it lies."""
    return "{{" in template or "{%" in template


def _template(value: Any) -> Any:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and not is_jinja(value)):
        return os.path.expanduser(os.fspath(value).strip())
    return value


def _as_pairs(value: Any) -> Any:
    """Make a mapping hashable, as all of a pack is."""
    if not isinstance(value, Mapping | tuple):
        raise ValueError("give a mapping such as {human_1: user}")
    return tuple(sorted(dict(value).items(), key=str))


def _end_token(value: Any) -> Any:
    if type(value) is str:
        return int(value) if value.isdecimal() else value
    if type(value) is not int or value < 0:
        raise ValueError("give a token's id or its text")
    return value


_Tokenizer = Annotated[Any, BeforeValidator(_tokenizer), WithJsonSchema({"type": "string"})]
_IgnoredFields = Annotated[
    tuple[str, ...], BeforeValidator(_ignored_fields), WithJsonSchema({"type": ["array", "string"]})
]
_ChatFields = Annotated[
    tuple[str, ...], BeforeValidator(_chat_fields), WithJsonSchema({"type": ["string", "array"]})
]
_Roles = Annotated[
    tuple[tuple[str, str], ...], BeforeValidator(_as_pairs), WithJsonSchema({"type": "object"})
]


class _PackOptions(Model):
    """The keys of `pack` in which the subsets of a mix may differ."""

    field: str | None = None
    """The field with each document's text or token ids, by its name in a batch. By default it is
    text, or input_ids if there is no text or no tokenizer."""
    tokenizer: _Tokenizer = None
    """A name on the Hub, a tokenizer.json or its folder, or module:function. Stored token ids need
    none, and are never tokenized."""
    end_token: Annotated[int | str | None, BeforeValidator(_end_token)] = None
    """The id or the text of the token that follows each document. By default the tokenizer's."""
    ignore: _IgnoredFields = ()
    """Stored labels or masks that are not about the packed tokens, such as [labels]. Or fields
    beside a chat that its template is not to get, such as [tools]."""
    chat: _ChatFields = ()
    """The field with each chat's list of messages, such as messages. Or the two fields of a prompt
    and its completion, such as [prompt, completion]."""
    loss_on: Annotated[Literal["assistant", "last", "all"], Word] = "assistant"
    """Which tokens of a chat are trained on: all of the assistant's turns, its last one, or all."""
    template: Annotated[str | None, BeforeValidator(_template)] = None
    """Replaces the tokenizer's chat template. Give a Jinja text, a file with one, or another
    tokenizer's name or folder."""
    roles: _Roles = ()
    """What the chats' unusual roles stand for, such as {"human_1": "user"}."""
    by: str | None = None
    """Pack whole samples by this stored length, and leave it to collate to make the rows."""
    too_long: TooLong | None = None
    """What becomes of a document that is longer than a row. The default is split, or error if `by`
    or `chat` is set."""
    fit: Fit = "best"
    """How rows are filled: best keeps documents whole where they fit, and cut lays them end to end
    and cuts rows anywhere."""
    isolate: bool = True
    """False accepts a model in which the documents of a row attend to each other."""
    multiple: Count = 1
    """Pad each piece of a row to a multiple of this, for context parallelism. It must divide
    length."""


class SubsetPack(_PackOptions):
    """What a subset adds to the mix's pack, or replaces in it."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, int) or (isinstance(value, Mapping) and "length" in value):
            raise ValueError("all rows have one length, so set it in the mix's pack alone")
        return value


class Pack(_PackOptions):
    """Rows of one length, each filled with several documents or samples of one subset."""

    length: Annotated[Count, Field(le=2**24)]
    """The length of a row."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"length": value} if isinstance(value, int | str) else value

    @property
    def document_field(self) -> str:
        """The name of the field that has each document's text or token ids."""
        if self.chat:
            return self.chat[0]
        if self.field:
            return self.field
        return "text" if self.takes_text else INPUT_IDS

    @property
    def takes_text(self) -> bool:
        """Whether the documents are still to be tokenized."""
        return self.tokenizer is not None

    @property
    def beside_tokens(self) -> list[str]:
        """The names of the other fields that affect a document's tokens, if it has them."""
        unused = {*self.ignore, self.document_field}
        if self.chat:
            others = [name for name in BESIDE_CHATS if name not in {*unused, *self.chat}]
            return [*self.chat[1:], *others]
        if self.takes_text:  # these describe stored ids, and not the tokenizer's
            unused |= {ATTENTION_MASK, POSITION_IDS, SEQ_LENGTHS}
        return [name for name in BESIDE_TOKENS if name not in unused]

    @property
    def token_fields(self) -> list[str]:
        """The names of the fields that may have an entry for each token."""
        return [] if self.chat else [self.document_field, *self.beside_tokens]

    def keys_with(self, of_subset: SubsetPack | None) -> dict[str, Any]:
        """Return a subset's keys, and those of this pack that suit the subset's documents."""
        given = of_subset.keys_set if of_subset else {}
        has_chats = "chat" in given or (bool(self.chat) and "field" not in given)
        inherited = self.keys_set
        unsuited = ["chat", *CHAT_OPTIONS]
        if has_chats:
            splitting = [key for key, value in SPLITTING.items() if inherited.get(key) == value]
            unsuited = ["field", *splitting]
        return {key: inherited[key] for key in inherited if key not in unsuited} | given

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        token_settings = {
            "field": bool(self.field),
            "tokenizer": self.tokenizer is not None,
            "end_token": self.end_token is not None,
            "ignore": bool(self.ignore),
            "chat": bool(self.chat),
            "multiple": self.multiple > 1,
            "fit: cut": self.fit == "cut",
        }
        for name, is_set in token_settings.items():
            if self.by and is_set:
                raise ValueError(
                    f"by packs whole samples, so it cannot go with {name}. Remove one of the two"
                )
        if self.chat and self.field:
            raise ValueError("field names a text or ids, and chat names messages. Set only one")
        if isinstance(self.end_token, str) and self.tokenizer is None:
            raise ValueError("without a tokenizer, end_token must be an id")
        if self.length % self.multiple:
            raise ValueError(
                f"length is {self.length}, which is no multiple of {self.multiple}, so a row's "
                "padding would be none either. Change length or multiple"
            )
        if self.multiple > 1 and self.fit == "cut":
            raise ValueError(
                "fit: cut fills rows to their end, so it leaves no room for the padding of "
                "multiple. Set fit: best, or remove multiple"
            )
        if self.multiple > 1 and not self.isolate:
            raise ValueError(
                "under isolate: false, tokens would attend to the padding that multiple puts "
                "between the documents. Remove one of the two"
            )
        return self


class PackOfStoredIds(Pack):
    """The pack of a subset that stores ids. Any tokenizer only says what those ids are."""

    @property
    def takes_text(self) -> bool:
        return False


class PackOfTokenFiles(PackOfStoredIds):
    """The pack of a subset of token files. Their index gives the lengths, so no token is added."""
