"""Reports a field that can be decoded in several ways, with the `decode:` line that chooses one."""

import json
import re
from collections.abc import Mapping, Sequence

from shardmix.config.decoding import Kind
from shardmix.process.kinds import UnclearKind, key_in_decode
from shardmix.read.fields import Column
from shardmix.util.text import printable

# Stands in a suggested kind where the user has to name a function.
FUNCTION_PLACEHOLDER = '"module:function"'

_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


class Ambiguity(Exception):
    """Raised during decoding where the data is intact, but only the user knows what it means.

    Users never see this exception. `unclear_kind_error` turns it into their error.

    Args:
        reason: The rest of a sentence that starts with the field's name.
        suggestion: The kind that is most likely right.
        advice: When to write another kind instead.
        column: The field. A decoder does not know it, so its caller adds it with `in_field`.
    """

    def __init__(
        self, reason: str, suggestion: Kind, advice: str, column: Column | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.suggestion = suggestion
        self.advice = advice
        self.column = column

    def in_field(self, column: Column) -> "Ambiguity":
        """Return a copy that names the field, unless this names one already."""
        return type(self)(self.reason, self.suggestion, self.advice, self.column or column)


class AspectMismatch(Ambiguity):
    """A map has another aspect ratio than its photo.

    After a subset's first samples this may be one corrupt sample, so ``on_error: substitute``
    replaces it.
    """


class OddLabels(Ambiguity):
    """Boxes, points or intrinsics cannot be in the form that their kind expects.

    Like an `AspectMismatch`, this may be one corrupt sample once the first samples have passed.
    """


def unclear_kind_error(ambiguities: Sequence[Ambiguity], decode: Mapping[str, Kind]) -> UnclearKind:
    """Return one error that ends with the subset's whole `decode` line and the suggested kinds."""
    sentences = []
    suggested = dict(decode)
    for ambiguity in ambiguities:
        column = ambiguity.column
        assert column is not None
        sentences.append(f"{_describe_field(column)} {ambiguity.reason}. {ambiguity.advice}")
        suggested[key_in_decode(decode, column) or column.name] = ambiguity.suggestion
    problems = ". Also, ".join(sentences)
    return UnclearKind(f"{problems}. To set the kind, write this line: {decode_line(suggested)}")


def decode_line(decode: Mapping[str, Kind]) -> str:
    """Return the setting `decode` as one line of YAML."""
    entries = []
    for name, kind in decode.items():
        key = name if _NEEDS_NO_QUOTES.fullmatch(name) else json.dumps(name)
        entries.append(f"{key}: {kind}")
    return "decode: {" + ", ".join(entries) + "}"


def _describe_field(column: Column) -> str:
    """Name a field for a message, and add its name in the shard if that differs."""
    name_in_shard = "" if column.name == column.field else f" ({printable(column.field)})"
    return f"the field {printable(column.name)!r}{name_in_shard}"
