"""Tells the format of a sound file, and measures it. Lengths come from the same readers as the decoded sound."""

from shardmix.util.containers import open_container, packets_of, read_packets
from shardmix.util.sound.flac import flac_recording
from shardmix.util.sound.mp3 import is_mp3, mp3_recordings
from shardmix.util.sound.ogg import OggLink, ogg_recordings
from shardmix.util.sound.track import SoundTrack
from shardmix.util.sound.wav import is_wav, wav_files
from shardmix.util.sound.waveforms import Recording, after_id3_tags


def recordings_in(data: bytes) -> list[Recording]:
    """Return the one recording that a file usually holds, or each of those that were joined end to end."""
    start = after_id3_tags(data)
    if is_wav(data, start):
        files = wav_files(data, start)
        return [
            file if file.is_plain else SoundTrack(file.with_finished_header(), "wav")
            for file in files
        ]
    if data.startswith(b"fLaC", start):
        return [flac_recording(data[start:])]
    if data.startswith(b"OggS", start):
        return ogg_recordings(data, start)
    if is_mp3(data, start) or _is_mp3_behind_other_bytes(data):
        return list(mp3_recordings(data))
    return [SoundTrack(data)]


def _is_mp3_behind_other_bytes(data: bytes) -> bool:
    if data.startswith(b"ftyp", 4) or data.startswith(
        b"\x1aE\xdf\xa3"
    ):  # MP4 and Matroska are spared the opening
        return False
    with open_container(data) as container:
        return container.format.name == "mp3"


def sound_seconds(data: bytes) -> float:
    """Return the length that the kind `audio` decodes a file to. Only the ends of most formats are decoded for it."""
    return sum(recording.seconds() for recording in recordings_in(data))


def packet_seconds(data: bytes) -> float:
    """Return the length for the setting `raw_lengths`: that of the first track's packets, or what a header declares.

    It includes an encoder's delay and padding, and knows nothing of gaps, so it may differ from what is decoded.
    """
    start = after_id3_tags(data)
    if data.startswith(b"OggS") and isinstance(first := ogg_recordings(data, 0)[0], OggLink):
        return first.seconds()
    if is_wav(data, start) or data.startswith(b"fLaC", start):
        return recordings_in(data)[0].seconds()
    with open_container(data) as container:
        stream = container.streams.audio[0]
        packets = packets_of(stream, read_packets(container))
        return float(sum(packet.duration or 0 for packet in packets) * stream.time_base)
