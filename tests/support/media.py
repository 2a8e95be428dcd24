"""Sound and video files for tests, also odd ones. libsndfile writes some, so that FFmpeg does not only read its own."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile


def tone(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def strongest_hertz(waveform, rate):
    return np.fft.rfftfreq(len(waveform), 1 / rate)[np.abs(np.fft.rfft(waveform)).argmax()]


def sound_file(waveform, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, waveform, rate, subtype, format=kind)
    return file.getvalue()


def sound_packets(stream, waveform, start=0):
    """Encode a waveform of [T] or [T, C], from the time `start` on."""
    channels = stream.layout.nb_channels
    interleaved = np.broadcast_to(waveform.reshape(len(waveform), -1), (len(waveform), channels)).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved.copy(), "flt", stream.layout.name)
    frame.sample_rate, frame.time_base, frame.pts = stream.rate, Fraction(1, stream.rate), round(start * stream.rate)
    return stream.encode(frame) + stream.encode()


def encoded(waveform, rate, container, codec, layout="mono", start=0, lost=(0, 0), **options):
    """A file from FFmpeg. The packets between the two times in `lost` are left out."""
    file = io.BytesIO()
    with av.open(file, "w", container, options) as output:
        packets = sound_packets(output.add_stream(codec, rate, layout=layout), waveform, start)
        output.mux([packet for packet in packets if not lost[0] <= packet.pts * packet.time_base < lost[1]])
    return file.getvalue()


def flash_and_click(container, codec, video_start, sound_start):
    """Two seconds of video at 10 fps and of sound at 16 kHz, which start at their own times. Both mark the time 1.5."""
    file, click = io.BytesIO(), np.zeros(32000, np.float32)
    click[round((1.5 - sound_start) * 16000)] = 0.9
    with av.open(file, "w", container) as output:
        video, sound = output.add_stream("libx264", 10), output.add_stream(codec, 16000, layout="mono")
        video.height = video.width = 16
        packets = []
        for tenth in range(round(video_start * 10), round(video_start * 10) + 20):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 255 * (tenth == 15), np.uint8))
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            packets += video.encode(frame)
        packets += video.encode() + sound_packets(sound, click, sound_start)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def video_of(frames, container="mp4", codec="libx264", pixel_format="yuv420p", rotation=0, edit=list, **attributes):
    """A file at 10 fps from frames of av or RGB arrays. `attributes` are the encoder's, and `edit` gets its packets."""
    file = io.BytesIO()
    frames = [av.VideoFrame.from_ndarray(frame) if isinstance(frame, np.ndarray) else frame for frame in frames]
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 10, options={"qp": "5"} if codec == "libx264" else {})
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, pixel_format
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        output.mux(edit([packet for frame in [*frames, None] for packet in stream.encode(frame)]))
    return file.getvalue()


def flat_frame(pixel_format, values, **attributes):
    """A frame of 16 by 16 pixels with one value in each plane."""
    frame = av.VideoFrame(16, 16, pixel_format)
    dtype = np.dtype(np.uint8 if frame.format.components[0].bits == 8 else np.uint16)
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // dtype.itemsize, value, dtype))
    for name, value in attributes.items():
        setattr(frame, name, value)
    return frame


def numbered_video(count, container="mp4", codec="libx264", sound=None, times=None, sound_start=0, fps=10, **options):
    """A video whose frames show their number, as `frame_numbers` reads it. With `sound`, a codec, it has a click at the
    time of each seventh frame, which has a flash. `times` are the frames', in hundredths of a second."""
    times = np.arange(count) * (100 // fps) if times is None else np.array(times)
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream(codec, fps, options={key: str(value) for key, value in options.items()})
        video.height, video.width, video.codec_context.time_base = 16, 48, Fraction(1, 100)
        track = output.add_stream(sound, 48000, layout="mono") if sound else None
        packets = []
        for number, time in enumerate(times.tolist()):
            stripes = np.array([number // 10 * 20, number % 10 * 20, 255 * (number % 7 == 0)], np.uint8)
            frame = av.VideoFrame.from_ndarray(np.tile(stripes.repeat(16)[None, :, None], (16, 1, 3)))
            frame.pts, frame.time_base = time, Fraction(1, 100)
            packets += video.encode(frame)
        packets += video.encode()
        if track:
            clicks = np.zeros(round((times[-1] / 100 + 1 / fps - sound_start) * 48000), np.float32)
            places = np.round((times[::7] / 100 - sound_start + 0.02) * 48000).astype(int)
            clicks[(places[places >= 0, None] + np.arange(-8, 9))] = 0.9 * np.hanning(17)
            packets += sound_packets(track, clicks, sound_start)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def frame_numbers(clip):
    tens, ones = (np.round(np.asarray(clip)[:, 0, 8, column] / 20).astype(int) for column in (8, 24))
    return (10 * tens + ones).tolist()
