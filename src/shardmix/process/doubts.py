"""Refuses a field whose right value only the user knows, with the `decode:` line that decides it."""

import json
import re
from collections.abc import Mapping, Sequence

from shardmix.config.decoding import Kind
from shardmix.process.kinds import UnclearKind, describe_field, name_in
from shardmix.read.fields import Column

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


class Doubt(Exception):
    """Raised while decoding, where the data is whole but has more than one reading.

    `reason` continues a sentence that starts with the field's name. `kind` is the likeliest cure, and `advice` says
    when to write another. Whoever knows the field sets `column`.
    """

    def __init__(self, reason: str, kind: Kind, advice: str, column: Column | None = None) -> None:
        super().__init__(reason)
        self.reason, self.kind, self.advice, self.column = reason, kind, advice, column


class MisfitDoubt(Doubt):
    """A map does not fit its photo. In a later sample that may be damage, which `on_error: substitute` passes over."""


def refusal(doubts: Sequence[Doubt], decode: Mapping[str, Kind]) -> UnclearKind:
    """Return one error for some doubts. It ends in the subset's whole `decode` setting, with the cures put in."""
    sentences, cured = [], dict(decode)
    for doubt in doubts:
        assert doubt.column is not None
        sentences.append(f"{describe_field(doubt.column)} {doubt.reason}. {doubt.advice}")
        cured[name_in(decode, doubt.column) or doubt.column.name] = doubt.kind
    return UnclearKind(
        f"{'. Also, '.join(sentences)}. To set the kind, write this line: {decode_line(cured)}"
    )


def decode_line(decode: Mapping[str, Kind]) -> str:
    """Return the setting as one line of YAML."""
    entries = [
        f"{name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)}: {kind}"
        for name, kind in decode.items()
    ]
    return f"decode: {{{', '.join(entries)}}}"
