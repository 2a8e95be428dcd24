"""Refuses a tar whose links give no data, going by the notes of its `Summary`."""

from collections.abc import Container

from shardmix.config.storage import Limits
from shardmix.errors import ConfigError

SYMBOLIC_LINKS = "symbolic links, skipped"
LONE_HARD_LINKS = "hard links without a sample of their own, skipped"
_DESCRIPTIONS = {
    SYMBOLIC_LINKS: "symbolic links",
    LONE_HARD_LINKS: "hard links that are a sample's only file",
}


def has_skipped_links(notes: Container[str]) -> bool:
    return any(note in notes for note in _DESCRIPTIONS)


def refuse_skipped_links(notes: Container[str], limits: Limits) -> None:
    """Raise if links would be lost, unless the user accepts that. The caller names the shard."""
    for note, links in _DESCRIPTIONS.items():
        if note in notes and not limits.skip_links:
            raise ConfigError(
                f"it has {links}, which would be left out. Repack it with "
                "`tar -h --hard-dereference`, or accept that with limits: {skip_links: true}"
            )
