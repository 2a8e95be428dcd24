"""Random clips of video and of sound from local tars, beside a bare seek with PyAV and Energon's decoder.

The figures are processor time for each clip, in one process, in turns. shardmix runs as a whole Loader. The others are
spared any loader: they get each file by one pread, and make the same array of it. Nothing is resized or resampled.
"""

import argparse
import functools
import io
import os
import random
import statistics
import sys
import sysconfig
import tarfile
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from benchmarks import markdown
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.environments import python_for
from benchmarks.measuring import DATA, FOLDER

FPS, FRAMES, STRIDE = 30, 16, 4
RATE, SECONDS = 16000, 5
SAMPLES, BATCH_SIZE, ROUNDS = 4, 4, 5
MOST_TIME = 1.3  # of the bare seek's


class Case(NamedTuple):
    title: str
    extension: str
    codec: str
    seconds: int
    key_frame_interval: int = 0  # only a video has one
    rate: int = RATE


CASES = [
    Case("10 s of H.264, 340x256, key frames 250 apart", "mp4", "libx264", 10, 250),
    Case("1 min of H.264, 340x256, key frames 60 apart", "mp4", "libx264", 60, 60),
    Case("10 min of WAV", "wav", "pcm_s16le", 600),
    Case("10 min of FLAC", "flac", "flac", 600),
    Case("10 min of MP3", "mp3", "libmp3lame", 600),
    Case("10 min of Opus in Ogg", "ogg", "libopus", 600, rate=48000),
    Case("10 min of AAC in MP4", "m4a", "aac", 600),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(CASES)), help="from 0")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each contender, in each of five rounds")


def sound_packets(stream: Any, seconds: int) -> list[Any]:
    """A tone that wavers, over a little noise."""
    times = np.arange(seconds * stream.rate) / stream.rate
    noise = np.random.default_rng(0).normal(0, 0.01, len(times))
    waveform = 0.3 * np.sin(2 * np.pi * (300 * times + 40 * np.sin(times))) + noise
    frame = av.AudioFrame.from_ndarray(waveform.astype(np.float32)[None], "flt", "mono")
    frame.sample_rate, frame.time_base, frame.pts = stream.rate, Fraction(1, stream.rate), 0
    return stream.encode(frame) + stream.encode()


def video_packets(stream: Any, seconds: int) -> list[Any]:
    """A pan across a blurred texture."""
    from PIL import Image

    texture = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    texture = np.asarray(Image.fromarray(texture).resize((1024, 1024), Image.Resampling.BICUBIC))
    stream.height, stream.width = 256, 340
    packets = []
    for number in range(seconds * FPS):
        top, left = (round(300 + 300 * np.sin(number / period)) for period in (170, 110))
        packets += stream.encode(av.VideoFrame.from_ndarray(texture[top : top + 256, left : left + 340].copy()))
    return packets + stream.encode()


def write(case: Case) -> Path:
    """Return a tar with some copies of the case's file. A video has a sound track too."""
    shard = DATA / "clips" / f"{case.codec}-{case.seconds}.tar"
    if shard.exists():
        return shard
    shard.parent.mkdir(parents=True, exist_ok=True)
    file = shard.with_suffix(f".{case.extension}")
    quick = {"aac": {"aac_coder": "fast"}, "libopus": {"compression_level": "0"}}
    with av.open(file, "w") as output:
        if case.key_frame_interval:
            options = {"g": str(case.key_frame_interval), "preset": "veryfast"}
            video = output.add_stream(case.codec, FPS, options=options)
            sound = output.add_stream("aac", 44100, layout="mono", options=quick["aac"])
            packets = video_packets(video, case.seconds) + sound_packets(sound, case.seconds)
            output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
        else:
            sound = output.add_stream(case.codec, case.rate, layout="mono", options=quick.get(case.codec, {}))
            output.mux(sound_packets(sound, case.seconds))
    with tarfile.open(shard.with_suffix(".part"), "w") as tar:
        for number in range(SAMPLES):
            tar.add(file, f"{number}.{case.extension}")
    file.unlink()
    return shard.with_suffix(".part").rename(shard)


def bare_video(data: bytes, case: Case) -> Any:
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        first = random.randrange(stream.frames - FRAMES * STRIDE + 1)
        ticks = 1 / (stream.average_rate * stream.time_base)
        wanted = {int((first + number * STRIDE) * ticks) for number in range(FRAMES)}
        container.seek(min(wanted), stream=stream)
        reformatter = av.video.reformatter.VideoReformatter()
        frames = []
        for frame in container.decode(stream):
            if frame.pts in wanted:
                frames.append(reformatter.reformat(frame, format="rgb24").to_ndarray())
                if len(frames) == FRAMES:
                    break
    return np.ascontiguousarray(np.stack(frames).transpose(0, 3, 1, 2))


def bare_sound(data: bytes, case: Case) -> Any:
    """It decodes nothing before the clip, so a lossy clip does not start as it does in a whole decoding."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.audio[0]
        start = random.uniform(0, container.duration / 1e6 - SECONDS - 0.1)
        container.seek(int(start / stream.time_base), stream=stream)
        stop = round(start * case.rate) + SECONDS * case.rate
        queue = av.AudioFifo()
        position = None
        for frame in container.decode(stream):
            position = round(frame.time * case.rate) if position is None else position
            position += frame.samples
            frame.pts = None
            queue.write(frame)
            if position >= stop:
                break
        samples = queue.read().to_ndarray()[0, : stop - position or None][-SECONDS * case.rate :]
    return samples * np.float32(1 / 32768) if samples.dtype == np.int16 else samples


def energon_video(data: bytes, case: Case) -> Any:
    """Its decoder has no stride, so this takes the quicker of its two ways: one range, of which frames are dropped."""
    from megatron.energon.av import AVDecoder

    first = random.randrange(case.seconds * FPS - FRAMES * STRIDE + 1)
    decoder = AVDecoder(io.BytesIO(data), suppress_warnings=True)
    [clip], _ = decoder.get_video_clips([(first, first + (FRAMES - 1) * STRIDE)], "frames")
    return clip[::STRIDE].contiguous()


def energon_sound(data: bytes, case: Case) -> Any:
    from megatron.energon.av import AVDecoder

    start = random.uniform(0, case.seconds - SECONDS - 0.1)
    [clip], _ = AVDecoder(io.BytesIO(data), suppress_warnings=True).get_audio_clips([(start, start + SECONDS)])
    return clip[0] if clip.is_floating_point() else clip[0] / 32768


def batches_by(decode: Callable[[bytes, Case], Any], shard: Path, case: Case) -> Iterator[Any]:
    with tarfile.open(shard) as tar, open(shard, "rb") as file:
        members = tar.getmembers()
        while True:
            files = (os.pread(file.fileno(), member.size, member.offset_data) for member in members)
            clips = [decode(data, case) for data in files]
            shortest = min(map(len, clips))  # a seek that lands late leaves a clip a little short
            yield np.stack([clip[:shortest] for clip in clips])


def batches_of_shardmix(shard: Path, case: Case) -> Iterator[Any]:
    import shardmix

    kind: dict[str, Any] = {"audio": {"rate": case.rate, "seconds": SECONDS, "start": "random"}}
    if case.key_frame_interval:
        kind = {"video": {"frames": FRAMES, "stride": STRIDE, "start": "random"}}
    mix = shardmix.Mixer({"clips": str(shard)}, BATCH_SIZE, decode={case.extension: kind}, stop={"steps": 10**6})
    for batch in shardmix.Loader(mix):
        yield batch[case.extension]


def milliseconds_per_clip(batches: Iterator[Any], seconds: float) -> float:
    started = time.process_time()
    clips = 0
    while time.process_time() - started < seconds:
        clips += len(next(batches))
    return 1000 * (time.process_time() - started) / clips


def measure(case: Case, seconds: float) -> list[str]:
    shard = write(case)
    peers = (bare_video, energon_video) if case.key_frame_interval else (bare_sound, energon_sound)
    contenders = [batches_of_shardmix(shard, case), *(batches_by(peer, shard, case) for peer in peers)]
    sizes = [np.prod(next(batches).shape) for batches in contenders]
    assert min(sizes) > 0.9 * max(sizes), sizes
    run = functools.partial(milliseconds_per_clip, seconds=seconds)
    ours, bare, energon = map(statistics.mean, zip(*(list(map(run, contenders)) for _ in range(ROUNDS))))
    figures = [f"{figure:.1f}" for figure in (ours, bare, energon)]
    verdicts = [markdown.verdict(ours <= MOST_TIME * bare), markdown.verdict(ours < energon)]
    return [case.title, *figures, f"{ours / bare:.2f}", *verdicts]


def main(arguments: argparse.Namespace) -> None:
    import torch

    torch.set_num_threads(1)
    home = python_for(CONTENDERS["energon"], FOLDER / "envs").program.parents[1]
    sys.path.append(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    random.seed(0)
    lines = [measure(CASES[row], arguments.seconds) for row in arguments.rows]
    head = ["ms for a clip of", "shardmix", "Bare PyAV", "Energon", "Times bare", "At most 1.3", "Ahead of Energon"]
    print(markdown.table(head, lines))
