"""The reader of any sound that FFmpeg reads, for the formats that have no reader of their own."""

from shardmix.errors import DataError
from shardmix.util.containers import open_container, sound_stream
from shardmix.util.sound.seeking import parts_of_track
from shardmix.util.sound.track import TrackReader
from shardmix.util.sound.waveforms import CheckBytes, Parts, Segment


class SoundTrack:
    """The default sound track of any file that FFmpeg reads, as a `Recording`.

    Args:
        data: The whole file.
        format_name: FFmpeg's name for the file's format, or None to have FFmpeg detect it.
    """

    def __init__(self, data: bytes, format_name: str | None = None) -> None:
        self._data = data
        self._format_name = format_name

    def rate(self) -> int:
        with open_container(self._data, self._format_name) as container:
            # Ask the first frame, since a header may give another rate than the frames have.
            for frame in container.decode(sound_stream(container)):
                return frame.sample_rate
        raise DataError("it has no sound")

    def seconds(self) -> float:
        with open_container(self._data, self._format_name) as container:
            runs = TrackReader(container).measure_from_ends()
        if runs is None:
            with open_container(self._data, self._format_name) as container:
                runs = TrackReader(container).decode_runs(keep_frames=False)
        rates = sorted({run.rate for run in runs})
        return sum(sum(run.length for run in runs if run.rate == rate) / rate for rate in rates)

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        with open_container(self._data, self._format_name) as container:
            return [run.to_segment() for run in TrackReader(container).decode_runs(check_bytes)]

    def parts(self) -> Parts | None:
        if self._format_name:  # a reader of ours has found the file to be an odd one
            return None
        return parts_of_track(lambda: open_container(self._data))
