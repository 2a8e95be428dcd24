"""Moved to `shardmix.util.sound.files`."""

from shardmix.util.sound.files import packet_seconds, sound_seconds

__all__ = ["packet_seconds", "sound_seconds"]
