"""Reads what is stored for each token of a document: its ids, and the labels and masks beside them."""

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.config.lengths import ATTENTION_MASK, IGNORED_LABEL, LABELS, POSITION_IDS, SEQ_LENGTHS
from shardmix.errors import ConfigError, DataError
from shardmix.util.arrays import Bools, Ints
from shardmix.util.npy import is_npy

_LONGEST_CLASS = 1000  # bytes
_SAVED_LIST = re.compile(rf"(^|[\[,\s]){IGNORED_LABEL}(,|\]|\s+-?\d|$)")  # of labels, as a text
_IGNORE = "set pack: {{ignore: [{name}]}}"


@dataclass(frozen=True, slots=True)
class Document:
    """A text or its ids, with the stored labels and masks by their names. One that has none is just its content."""

    content: Any
    beside: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class LabelledIds:
    """The ids of a document that is not trained on throughout. It is measured and cut as plain ids are."""

    ids: NDArray[Any]
    labels: Ints

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: slice | Bools) -> "LabelledIds":
        return LabelledIds(self.ids[places], self.labels[places])

    def followed_by(self, tokens: list[int]) -> "LabelledIds":
        """Add tokens at the end, which are trained on if the last one before them is."""
        is_trained = len(self) and self.labels[-1] != IGNORED_LABEL
        labels = tokens if is_trained else [IGNORED_LABEL] * len(tokens)
        return LabelledIds(np.append(self.ids, tokens), np.append(self.labels, labels))


def document_of(content: Any, beside: Mapping[str, Any], is_text: bool) -> Any:
    """Return the content with those of the fields beside it that bear on its tokens, or else the content alone."""
    if content is None or isinstance(content, DataError):
        return content
    kept = {
        name: value
        for name, value in beside.items()
        if value is not None and not _is_class(name, value)
    }
    if is_text:
        kept = {name: value for name, value in kept.items() if _hides_tokens(name, value)}
    return Document(content, kept) if kept else content


def _is_class(name: str, value: Any) -> bool:
    """Whether a field named labels says something of the whole document, as a number, a name or a list of names."""
    if name != LABELS:
        return False
    if isinstance(value, bytes):
        if is_npy(value):
            array = _as_array(value)
            return array.ndim == 0 and array.dtype.kind in "biuf"
        is_name = 0 < len(value) < _LONGEST_CLASS and b"\0" not in value
        return is_name and (not value.lstrip().startswith(b"[") or b'"' in value)
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str | dict)
    if isinstance(value, str):
        return not _SAVED_LIST.search(value)  # that is an error, and no class
    return isinstance(value, int | float | dict) or getattr(value, "ndim", None) == 0


def _hides_tokens(name: str, value: Any) -> bool:
    """Whether a field beside a text keeps tokens from the loss."""
    array = _as_array(value)
    if array.dtype.kind not in "biuf":
        return isinstance(value, str)
    return bool((array == (IGNORED_LABEL if name == LABELS else 0)).any())


def _as_array(value: Any) -> NDArray[Any]:
    """Return a list, an array, or an npy or JSON file as an array. Anything else gives one that holds no numbers."""
    try:
        if isinstance(value, bytes):
            value = np.load(io.BytesIO(value)) if is_npy(value) else json.loads(value)
        return np.asarray(value)
    except (ValueError, EOFError, OverflowError):
        return np.array("")


def _is_list_of(array: NDArray[Any], kinds: str) -> bool:
    return array.ndim == 1 and (array.dtype.kind in kinds or not array.size)


def stored_ids(value: Any) -> Any:
    """Return a stored field as a sequence of ids, or a `DataError`."""
    if type(value) is memoryview:  # a list of integers, straight from its column
        return value
    ids = _as_array(value)
    if _is_list_of(ids, "iu"):
        return ids
    hint = "" if isinstance(value, list) else ". If it is text, set pack.tokenizer"
    return DataError(f"it is no list of token ids, which are all integers{hint}")


def with_stored_labels(
    ids: Any, beside: Mapping[str, Any], keeps_padding: bool, cure: str = _IGNORE
) -> LabelledIds | DataError:
    """Apply the labels and masks that are stored beside some ids.

    The tokens that attention_mask masks are left out. With `keeps_padding` they stay, and are not trained on.
    `cure` tells in an error how to do without the field `name`.
    """
    ids, arrays = np.asarray(ids), {name: _as_array(value) for name, value in beside.items()}
    for name in (POSITION_IDS, SEQ_LENGTHS):
        if name in arrays and _shows_several_documents(name, arrays.pop(name)):
            return DataError(
                f"the {name} beside it show that it is packed already, and in one piece its documents would see each "
                f"other. Leave out pack, or store each document alone. To take it for one document, "
                + cure.format(name=name)
            )
    for name, array in arrays.items():
        if problem := _problem_of(name, array, len(ids)):
            return DataError(
                f"the {name} beside it {problem}. If it is not about these tokens, {cure.format(name=name)}"
            )
    if LABELS in arrays and _are_shifted(arrays[LABELS], ids):
        return DataError(
            "each of the labels beside it is the next id, so a model that shifts them would learn the token after "
            f"that. Store each label in the place of its own id. To train on all the ids, {cure.format(name=LABELS)}"
        )
    labels = arrays.pop(LABELS, ids).astype(np.int64)
    for mask in arrays.values():
        labels[mask == 0] = IGNORED_LABEL
    document = LabelledIds(ids, labels)
    if ATTENTION_MASK in arrays and not keeps_padding:
        return document[arrays[ATTENTION_MASK] != 0]
    return document


def _are_shifted(labels: NDArray[Any], ids: NDArray[Any]) -> bool:
    if len(ids) < 3 or int(labels[-2]) not in (
        IGNORED_LABEL,
        int(ids[-1]),
    ):  # this settles most documents at once
        return False
    is_trained = labels[:-1] != IGNORED_LABEL
    targets = labels[:-1][is_trained]
    unlike_their_ids = int(np.count_nonzero(targets != ids[:-1][is_trained]))
    return unlike_their_ids > 1 and np.array_equal(targets, ids[1:][is_trained])


def _shows_several_documents(name: str, array: NDArray[Any]) -> bool:
    if not _is_list_of(array, "iu"):
        return False
    if name == SEQ_LENGTHS:
        return len(array) > 1
    starts = (array[:-1] == 0) & (array[1:] == 1)  # a 0 alone may be padding
    return bool(np.count_nonzero(starts) > 1)


def _problem_of(name: str, array: NDArray[Any], tokens: int) -> str | None:
    if not _is_list_of(array, "iu" if name == LABELS else "biuf"):
        return "is no list of integers"
    if len(array) != tokens:
        return f"has {len(array)} entries for {tokens} ids"
    if name != LABELS and np.count_nonzero(array) != np.count_nonzero(array == 1):
        return "has other values than 0 and 1"
    return None


def with_labels_of_text(ids: list[int], beside: Mapping[str, Any]) -> LabelledIds:
    """Apply the labels that are stored beside a text, if they are these very ids wherever they are not ignored.

    A mask does not show which tokenizer it was made for, so it cannot be applied.
    """
    tokens = np.array(ids, np.int64)
    for name, value in beside.items():
        labels = _as_array(value)
        covered = tokens[: labels.size]  # they may lack the end token
        fits = name == LABELS and _is_list_of(labels, "iu") and len(tokens) - len(labels) in (0, 1)
        if not (fits and ((labels == covered) | (labels == IGNORED_LABEL)).all()):
            raise ConfigError(
                f"the {name} beside the text keeps tokens from the loss, but nothing shows that it was made for the "
                "ids of pack.tokenizer. To pack the stored input_ids with it, leave out pack.tokenizer. To train on "
                f"all of the text, {_IGNORE.format(name=name)}"
            )
    document = LabelledIds(covered, labels.astype(np.int64))
    return document.followed_by(ids[-1:]) if len(covered) < len(ids) else document
