"""Takes `shards` apart under ``format: folder``: into a folder, and globs for its files."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from braceexpand import braceexpand

from shardmix.util import urls
from shardmix.util.text import first_few

FILE_FIELD = "file"
LABEL_FIELD = "label"

_WILDCARD = re.compile(r"[*?\[{]")
_WILDCARD_OVER_HTTP = re.compile(r"[*{]")


class FolderAddress(NamedTuple):
    """A folder, and the globs below it of which a sample must match one. There may be none."""

    folder: str
    patterns: tuple[str, ...]

    @classmethod
    def of(cls, shards: Sequence[str]) -> "FolderAddress":
        """Read the entries of `shards`, or raise ValueError."""
        parts = [_split(urls.normal(entry.strip()).rstrip("/")) for entry in shards]
        folders = list(dict.fromkeys(folder for folder, _ in parts))
        if len(folders) > 1:
            raise ValueError(
                "format: folder takes one folder, whose first folders are the classes, and shards "
                f"has several: {first_few(map(urls.redact_url, folders), 2)}. Name the folder "
                "above them, as in photos/{a,b}, or make a subset of each"
            )
        patterns = tuple(
            pattern for _, rest in parts for pattern in braceexpand(rest, escape=False)
        )
        return cls(folders[0], patterns if all(patterns) else ())


def _split(address: str) -> tuple[str, str]:
    """Cut an address before its first name with a wildcard. A path that exists has none."""
    if urls.is_pipe(address) or (urls.is_http(address) and "?" in address):
        raise ValueError("format: folder needs the address of a folder, with no command or query")
    wildcard = _WILDCARD_OVER_HTTP if urls.is_http(address) else _WILDCARD
    names = address.split("/")
    first_below_server = 1 if urls.is_local(address) else 3
    for depth in range(first_below_server, len(names)):
        if wildcard.search(names[depth]) and not os.path.exists("/".join(names[: depth + 1])):
            return "/".join(names[:depth]), "/".join(names[depth:])
    return address, ""
