"""Cuts a file that is one JSON array into its rows, without parsing them.

Each row keeps its bytes and its place in the file, so it is indexed and fetched as a line of JSON
Lines is. Only the comma or bracket after it is replaced, by a line end.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from shardmix.config.storage import Limits
from shardmix.errors import ConfigError, DataError
from shardmix.formats.lines import Lines
from shardmix.util.arrays import Ints, Objects, objects

ROW = "row "  # stands before a row's number in messages and in indexes

_QUOTE = ord('"')
_COMMA = ord(",")
_IS_PUNCTUATION = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_CHANGE = np.zeros(256, np.int64)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


class ArrayRows:
    """Stands in for the `Lines` of a file that begins as an array of objects does.

    Args:
        size: The file's size, or -1 if that is not known.
    """

    def __init__(self, text: Lines, size: int, limits: Limits) -> None:
        self._text = text
        self._limits = limits
        self.packing = text.packing
        self.start = text.start
        self._refuse_if_too_large(size)

    @staticmethod
    def places(numbers: Ints) -> Objects:
        """Name some lines by their rows, which are numbered from 0, as in keys."""
        first_row_line = 2  # the first line ends at the opening bracket
        return objects([f"{ROW}{row}" for row in (numbers - first_row_line).tolist()])

    def blocks(self) -> Iterator[list[bytes]]:
        """Yield some rows at a time, each with a line end. A blank line comes before the first."""
        scanner = _Scanner()
        unfinished: list[bytes] = []  # the parts of a row whose end has not come yet
        total = 0
        pieces = self._text.pieces()
        for data in pieces:
            total += len(data)
            self._refuse_if_too_large(total)
            ends = scanner.row_ends(data)
            bounds = itertools.pairwise([-1, *ends])
            rows = [data[previous + 1 : end] + b"\n" for previous, end in bounds]
            if rows:
                rows[0] = b"".join([*unfinished, rows[0]])
                unfinished = []
                self._refuse_long_row(max(map(len, rows)))
                yield rows
            unfinished.append(data[ends[-1] + 1 :] if ends else data)
            if scanner.has_ended:
                _refuse_more_text(itertools.chain(unfinished, pieces))
                return
            self._refuse_long_row(sum(map(len, unfinished)))
        raise DataError("its JSON array has no end. It is cut off, or lacks a quote or a bracket")

    def _refuse_if_too_large(self, size: int) -> None:
        # This is no `DataError`, since `on_error` would then go on without the rest of the rows.
        limit = self._limits.json_array_bytes
        if size > limit:
            raise ConfigError(
                f"it is one JSON array of more than {limit} bytes (limits.json_array_bytes). "
                "Convert it to JSON Lines, with "
                "`jq -cn --stream 'fromstream(1|truncate_stream(inputs))' FILE > FILE.jsonl`"
            )

    def _refuse_long_row(self, size: int) -> None:
        limit = self._limits.line_bytes
        if size > limit:
            raise DataError(f"a row has more than {limit} bytes (limits.line_bytes)")


def _refuse_more_text(pieces: Iterator[bytes]) -> None:
    if any(map(bytes.strip, pieces)):
        raise DataError(
            "more text follows the end of its JSON array. If it has several arrays, convert it "
            "with `jq -c '.[]' FILE > FILE.jsonl`"
        )


class _Scanner:
    """Follows the strings and the nesting of a JSON text, from one piece of it to the next."""

    def __init__(self) -> None:
        self.has_ended = False
        self._depth = 0
        self._quotes = 0
        self._ends_in_escape = False

    def row_ends(self, data: bytes) -> list[int]:
        """Return where the outermost array has its brackets and commas in the next piece."""
        text = self._without_escapes(data)
        places = np.flatnonzero(np.frombuffer(text.translate(_IS_PUNCTUATION), bool))
        marks = np.frombuffer(text, np.uint8)[places]

        is_quote = marks == _QUOTE
        is_outside_strings = (self._quotes + is_quote.cumsum()) % 2 == 0
        self._quotes += int(is_quote.sum())
        places, marks = places[is_outside_strings], marks[is_outside_strings]

        changes = _DEPTH_CHANGE[marks]
        depths = self._depth + changes.cumsum()  # after each mark
        self._depth += int(changes.sum())
        is_end = (depths == 1) & ((marks == _COMMA) | (changes > 0))
        closing = np.flatnonzero((depths == 0) & (changes < 0))
        if len(closing):
            self.has_ended = True
            is_end[closing[0]] = True
            is_end[closing[0] + 1 :] = False
        return places[is_end].tolist()

    def _without_escapes(self, data: bytes) -> bytes:
        """Overwrite the escaped quotes and backslashes, so that each quote bounds a string."""
        if self._ends_in_escape:
            data = b" " + data[1:]
        text = data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._ends_in_escape = text.endswith(b"\\")
        return text
