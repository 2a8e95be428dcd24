"""Detects the format of a sound file, and measures its duration.

Durations come from the same readers that decode the sound, so the two always agree.
"""

from typing import Any, TypeAlias

from shardmix.util.containers import (
    is_usual_video,
    open_container,
    packets_of,
    read_packets,
    sound_stream,
)
from shardmix.util.sound.any_format import SoundTrack
from shardmix.util.sound.arrays import SoundArray
from shardmix.util.sound.flac import flac_recording
from shardmix.util.sound.mp3 import is_mp3, mp3_recordings
from shardmix.util.sound.ogg import OggLink, ogg_recordings
from shardmix.util.sound.wav import is_wav, wav_files
from shardmix.util.sound.waveforms import Parts, Recording, skip_id3_tags

Sound: TypeAlias = bytes | dict[str, Any]  # a file, or a value that `is_sound_array`

_OGG_HEADER_BYTES = 1024  # have the first page of each track


def recordings_in(data: Sound, verify: bool = True) -> list[Recording]:
    """Return a file's recordings. There is one, unless several files were concatenated.

    Without `verify`, the checksums of Ogg pages are left to FFmpeg, which skips a corrupt page.
    """
    if isinstance(data, dict):
        return [SoundArray.of(data)]
    start = skip_id3_tags(data)
    if is_wav(data, start):
        return [
            file if file.is_uncompressed else SoundTrack(file.with_repaired_header(), "wav")
            for file in wav_files(data, start)
        ]
    if data.startswith(b"fLaC", start):
        return [flac_recording(data[start:])]
    if data.startswith(b"OggS", start):
        return ogg_recordings(data, start, verify)
    if is_mp3(data, start) or _is_mp3_after_junk(data):
        return list(mp3_recordings(data))
    return [SoundTrack(data)]


def parts_of(data: Sound) -> Parts | None:
    """Return a way to decode a part of a sound, or None if it has to be decoded whole."""
    recordings = recordings_in(data, verify=False)  # reading a part notices a page that is skipped
    return recordings[0].parts() if len(recordings) == 1 else None


def is_only_sound(data: bytes) -> bool:
    """Tell whether a file's first bytes show that it has no video, so that FFmpeg is not asked."""
    start = skip_id3_tags(data)
    if data.startswith(b"OggS", start):
        return b"\x80theora" not in data[start : start + _OGG_HEADER_BYTES]
    return is_wav(data, start) or data.startswith(b"fLaC", start) or is_mp3(data, start)


def _is_mp3_after_junk(data: bytes) -> bool:
    """Ask FFmpeg whether a file is an MP3 that starts with other bytes."""
    if is_usual_video(data):
        return False  # this saves opening the most common containers twice
    with open_container(data) as container:
        return container.format.name == "mp3"


def sound_seconds(data: Sound) -> float:
    """Return the duration of what the kind `audio` decodes a file to.

    For most formats, this decodes at most the start and the end of the file.
    """
    return sum(recording.seconds() for recording in recordings_in(data))


def packet_seconds(data: bytes) -> float:
    """Return a file's duration as the setting `raw_lengths` measures it.

    That is the total of the first track's packets, or what a header declares. It includes the
    encoder's delay and padding and ignores gaps, so it may differ from the decoded duration.
    """
    if data.startswith(b"OggS"):
        first = ogg_recordings(data, 0)[0]
        if isinstance(first, OggLink):
            return first.seconds()
    start = skip_id3_tags(data)
    if is_wav(data, start) or data.startswith(b"fLaC", start):
        return recordings_in(data)[0].seconds()
    with open_container(data) as container:
        sound_stream(container)  # which raises if there is none
        stream = container.streams.audio[0]
        packets = packets_of(stream, read_packets(container))
        return float(sum(packet.duration or 0 for packet in packets) * stream.time_base)
