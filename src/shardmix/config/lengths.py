"""The settings of batches by length, and of packing."""

import os
import re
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

IGNORED_LABEL = -100  # losses leave it out
LABELS, ATTENTION_MASK = "labels", "attention_mask"
# These have a 0 for each token that is not trained on. The first two are TRL's, and the others are as common.
LOSS_MASKS = (
    "assistant_masks",
    "completion_mask",
    "assistant_mask",
    "loss_mask",
    "label_mask",
    "labels_mask",
)
POSITION_IDS, SEQ_LENGTHS = (
    "position_ids",
    "seq_lengths",
)  # show that a sample is itself a packed row
BESIDE_TOKENS = (LABELS, ATTENTION_MASK, *LOSS_MASKS, POSITION_IDS, SEQ_LENGTHS)
TooLong = Annotated[Literal["error", "split", "truncate", "drop"], Word]


def _rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(sorted(set(edges)))


def _kind_of_buckets(value: Any) -> str:
    return "edges" if isinstance(value, list | tuple) else "number"


_Edges = Annotated[
    tuple[Positive, ...],
    Field(min_length=1, max_length=1000),
    AfterValidator(_rising),
    Tag("edges"),
]
LengthBuckets = Annotated[
    Annotated[Count, Field(le=256), Tag("number")] | _Edges, Discriminator(_kind_of_buckets)
]


def _tokenizer(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        text = os.path.expanduser(os.fspath(value).strip())
        return import_function(text) if re.fullmatch(r"[\w.-]+:[\w.]+", text) else text
    if not (callable(value) or hasattr(value, "encode_batch")):
        raise ValueError(
            "give a name on the Hub, a file or a folder, a tokenizer, or a function from text to ids"
        )
    return value


def _names_beside_tokens(value: Any) -> Any:
    names = value if isinstance(value, list | tuple) else [value]
    if not all(name in BESIDE_TOKENS for name in names):
        raise ValueError(f"give some of {', '.join(BESIDE_TOKENS)}")
    return names


def _end_token(value: Any) -> Any:
    if type(value) is str:
        return int(value) if value.isdecimal() else value
    if type(value) is not int or value < 0:
        raise ValueError("give a token's id or its text")
    return value


class Pack(Model):
    """Rows of one length, each filled with several documents or samples of one subset."""

    length: Annotated[Count, Field(le=2**24)]
    """The length of a row."""
    field: str | None = None
    """The field with each document's text or token ids, by its name in a batch. By default text, or input_ids."""
    tokenizer: Annotated[Any, BeforeValidator(_tokenizer), WithJsonSchema({"type": "string"})] = (
        None
    )
    """A name on the Hub, a tokenizer.json or its folder, or module:function. None for stored ids."""
    end_token: Annotated[int | str | None, BeforeValidator(_end_token)] = None
    """The id or the text of the token that follows each document. By default the tokenizer's own."""
    ignore: Annotated[
        tuple[str, ...],
        BeforeValidator(_names_beside_tokens),
        WithJsonSchema({"type": ["array", "string"]}),
    ] = ()
    """Stored labels or masks that are not about the packed tokens, such as [labels]."""
    by: str | None = None
    """Pack whole samples by this stored length, and leave the rows to collate."""
    too_long: TooLong | None = None
    """What becomes of a document that is longer than a row. By default split, and with by an error."""
    isolate: bool = True
    """False accepts a model in which the documents of a row see each other."""

    @classmethod
    def longhand(cls, value: Any) -> Any:
        return {"length": value} if isinstance(value, int | str) else value

    @property
    def document_field(self) -> str:
        return self.field or ("input_ids" if self.tokenizer is None else "text")

    @property
    def beside_tokens(self) -> list[str]:
        """The names of the labels and masks that are honoured where a document has them."""
        unused = {*self.ignore, self.document_field}
        if self.tokenizer is not None:  # these are about the padding and the rows of stored ids
            unused |= {ATTENTION_MASK, POSITION_IDS, SEQ_LENGTHS}
        return [name for name in BESIDE_TOKENS if name not in unused]

    @property
    def token_fields(self) -> list[str]:
        """The names of the fields that may have an entry for each token."""
        return [self.document_field, *self.beside_tokens]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.by and (
            self.field or self.tokenizer is not None or self.end_token is not None or self.ignore
        ):
            raise ValueError(
                "by packs whole samples, so it cannot go with field, tokenizer, end_token or ignore"
            )
        if isinstance(self.end_token, str) and self.tokenizer is None:
            raise ValueError("without a tokenizer, end_token must be an id")
        return self
