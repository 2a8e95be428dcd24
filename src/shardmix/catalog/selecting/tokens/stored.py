"""Reads what is stored for each token of a document: its ids, its labels and its masks."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.config.lengths import (
    ATTENTION_MASK,
    BESIDE_TOKENS,
    IGNORED_LABEL,
    LABELS,
    POSITION_IDS,
    SEQ_LENGTHS,
)
from shardmix.errors import ConfigError, DataError
from shardmix.util.arrays import Bools, Ints
from shardmix.util.nesting import parse_json
from shardmix.util.npy import is_npy

_LONGEST_CLASS_NAME = 1000  # bytes
_LABELS_AS_TEXT = re.compile(rf"(^|[\[,\s]){IGNORED_LABEL}(,|\]|\s+-?\d|$)")
_ASSISTANT_MASKS = "assistant_masks"
_HOW_TO_IGNORE = "set pack: {{ignore: [{name}]}}"
# Values of numpy's `dtype.kind`:
_INTEGERS = "iu"
_NUMBERS = "biuf"


@dataclass(frozen=True, slots=True)
class Document:
    """A text, a chat or ids, with the labels, masks or tools beside it, by their names.

    A document that has none of those is passed around as its content alone.
    """

    content: Any
    beside: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class LabelledIds:
    """A document's ids with a label for each. It has a length and can be sliced, like plain ids."""

    ids: NDArray[Any]
    labels: Ints

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, positions: slice | Bools) -> "LabelledIds":
        return LabelledIds(self.ids[positions], self.labels[positions])

    def followed_by(self, tokens: list[int]) -> "LabelledIds":
        """Add tokens at the end, which are trained on if the last one before them is."""
        is_trained = len(self) and self.labels[-1] != IGNORED_LABEL
        labels = tokens if is_trained else [IGNORED_LABEL] * len(tokens)
        return LabelledIds(np.append(self.ids, tokens), np.append(self.labels, labels))


def document_of(content: Any, beside: Mapping[str, Any], is_text: bool) -> Any:
    """Return a `Document` if any field beside the content affects its tokens, or else the content.

    Args:
        content: A text or its ids. None and a `DataError` are returned as they are.
        beside: The sample's labels and masks, by their names.
        is_text: Whether the content is still to be tokenized.
    """
    if content is None or isinstance(content, DataError):
        return content
    relevant = {}
    for name, value in beside.items():
        if value is None or (name == LABELS and _is_class_label(value)):
            continue
        if not is_text or name not in BESIDE_TOKENS or _masks_loss(name, value):
            relevant[name] = value
    return Document(content, relevant) if relevant else content


def _is_class_label(value: Any) -> bool:
    """Tell whether `labels` classifies the whole document, by a number, a name or several names."""
    if isinstance(value, bytes):
        if is_npy(value):
            array = _as_array(value)
            return array.ndim == 0 and array.dtype.kind in _NUMBERS
        is_short_text = 0 < len(value) < _LONGEST_CLASS_NAME and b"\0" not in value
        is_list_of_numbers = value.lstrip().startswith(b"[") and b'"' not in value
        return is_short_text and not is_list_of_numbers
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str | dict)
    if isinstance(value, str):
        # Token labels that were saved as a text must give an error, and not pass for a class.
        return not _LABELS_AS_TEXT.search(value)
    return isinstance(value, int | float | dict) or getattr(value, "ndim", None) == 0


def _masks_loss(name: str, value: Any) -> bool:
    """Tell whether a field beside a text excludes any token from the loss."""
    array = _as_array(value)
    if array.dtype.kind not in _NUMBERS:
        return isinstance(value, str)
    excluded = IGNORED_LABEL if name == LABELS else 0
    return bool((array == excluded).any())


def _as_array(value: Any) -> NDArray[Any]:
    """Convert a list, an npy file or a JSON file. Anything else gives an array without numbers."""
    try:
        if isinstance(value, bytes):
            value = np.load(io.BytesIO(value)) if is_npy(value) else parse_json(value)
        return np.asarray(value)
    except (ValueError, EOFError, OverflowError, DataError):
        return np.array("")


def _is_list_of(array: NDArray[Any], kinds: str) -> bool:
    return array.ndim == 1 and (array.dtype.kind in kinds or not array.size)


def stored_ids(value: Any) -> Any:
    """Return a stored field as a sequence of ids, or a `DataError`."""
    if type(value) is memoryview:  # a list of integers, straight from its column
        return value
    ids = _as_array(value)
    if _is_list_of(ids, _INTEGERS):
        return ids
    hint = "" if isinstance(value, list) else ". If it is text, set pack.tokenizer"
    return DataError(f"it is not a list of integer token ids{hint}")


def with_stored_labels(
    ids: Any, beside: Mapping[str, Any], keeps_padding: bool, cure: str = _HOW_TO_IGNORE
) -> LabelledIds | DataError:
    """Apply the labels and masks that are stored beside some ids.

    Args:
        ids: The document's token ids.
        beside: Its labels and masks, by their names.
        keeps_padding: Keep the tokens that attention_mask masks, without training on them.
            Otherwise they are removed.
        cure: How an error tells the user to do without a field, with ``{name}`` for the field.
    """
    ids = np.asarray(ids)
    arrays = {name: _as_array(value) for name, value in beside.items()}
    for name in (POSITION_IDS, SEQ_LENGTHS):
        if name in arrays and _shows_several_documents(name, arrays.pop(name)):
            return DataError(
                f"the {name} beside it show that it is packed already, so its documents would "
                "attend to each other. Leave out pack, or store each document alone. To treat it "
                f"as one document, {cure.format(name=name)}"
            )
    for name, array in arrays.items():
        if problem := _problem_of(name, array, len(ids)):
            return DataError(
                f"the {name} beside it {problem}. If it is not about these tokens, "
                f"{cure.format(name=name)}"
            )
    if LABELS in arrays and _are_shifted(arrays[LABELS], ids):
        return DataError(
            "each of the labels beside it is the next id, so a model that shifts them would learn "
            "the token after that. Store each label at the position of its own id. To train on "
            f"all the ids, {cure.format(name=LABELS)}"
        )
    labels = arrays.pop(LABELS, ids).astype(np.int64)
    for mask in arrays.values():
        labels[mask == 0] = IGNORED_LABEL
    document = LabelledIds(ids, labels)
    if ATTENTION_MASK in arrays and not keeps_padding:
        return document[arrays[ATTENTION_MASK] != 0]
    return document


def empty_mask_error(beside: Mapping[str, Any]) -> DataError | None:
    """Return an error if a chat's `assistant_masks` leaves nothing to train on, as TRL does."""
    if _ASSISTANT_MASKS not in beside:
        return None
    mask = _as_array(beside[_ASSISTANT_MASKS])
    if not mask.size or not _is_list_of(mask, _NUMBERS) or mask.any():
        return None
    return DataError(
        f"the {_ASSISTANT_MASKS} beside it has no 1, so nothing of it would be trained on. "
        "transformers gives such masks where a template has no generation tags, and pack.chat does "
        "not need those"
    )


def _are_shifted(labels: NDArray[Any], ids: NDArray[Any]) -> bool:
    """Tell whether each label is the id of the following token, and not of its own."""
    if len(ids) < 3:
        return False
    if int(labels[-2]) not in (IGNORED_LABEL, int(ids[-1])):  # this settles most documents
        return False
    is_trained = labels[:-1] != IGNORED_LABEL
    targets = labels[:-1][is_trained]
    unlike_their_ids = int(np.count_nonzero(targets != ids[:-1][is_trained]))
    return unlike_their_ids > 1 and np.array_equal(targets, ids[1:][is_trained])


def _shows_several_documents(name: str, array: NDArray[Any]) -> bool:
    if not _is_list_of(array, _INTEGERS):
        return False
    if name == SEQ_LENGTHS:
        return len(array) > 1
    starts = (array[:-1] == 0) & (array[1:] == 1)  # a 0 alone may be padding
    return bool(np.count_nonzero(starts) > 1)


def _problem_of(name: str, array: NDArray[Any], tokens: int) -> str | None:
    """Say why an array cannot be the labels or a mask of so many tokens."""
    if not _is_list_of(array, _INTEGERS if name == LABELS else _NUMBERS):
        return "is not a list of integers"
    if len(array) != tokens:
        return f"has {len(array)} entries for {tokens} ids"
    if name != LABELS and np.count_nonzero(array) != np.count_nonzero(array == 1):
        return "has values other than 0 and 1"
    return None


def with_labels_of_text(ids: list[int], beside: Mapping[str, Any]) -> LabelledIds:
    """Apply the labels that are stored beside a text, if those that are not ignored equal its ids.

    A mask does not show which tokenizer it was made for, so it is refused.
    """
    tokens = np.array(ids, np.int64)
    for name, value in beside.items():
        if name != LABELS or not _are_labels_of(_as_array(value), tokens):
            raise ConfigError(
                f"the {name} beside the text excludes tokens from the loss, but nothing shows that "
                "it was made for the ids of pack.tokenizer. To pack the stored input_ids with it, "
                "set pack.field: input_ids. To train on all of the text, "
                + _HOW_TO_IGNORE.format(name=name)
            )
    labels = _as_array(beside[LABELS]).astype(np.int64)
    document = LabelledIds(tokens[: len(labels)], labels)
    return document.followed_by(ids[-1:]) if len(labels) < len(ids) else document


def _are_labels_of(labels: NDArray[Any], tokens: Ints) -> bool:
    if not _is_list_of(labels, _INTEGERS):
        return False
    if len(tokens) - len(labels) not in (0, 1):  # they may lack the end token
        return False
    return bool(((labels == tokens[: len(labels)]) | (labels == IGNORED_LABEL)).all())
