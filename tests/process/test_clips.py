"""Clips of sound and video. The reference for each is the same part of a whole decoding."""

import functools
import io
import itertools
import json
import os

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import typer
from PIL import Image

import shardmix
from shardmix.cli import check
from shardmix.cli.preview import ContactSheet
from shardmix.mixture import sizing
from shardmix.process.media import audio
from shardmix.process.media.video_frames import VideoFrames
from shardmix.util.containers import evenly_spaced_stamps
from shardmix.util.sound.files import parts_of
from tests.support.data import write_config
from tests.support.media import encoded, frame_numbers, numbered_video, sound_file, sound_packets
from tests.support.pictures import batch_of, decoded, mix_of, npy, saved, shard_of, video_file


def sweep(seconds, rate):
    """A tone that rises, so that no part is like another."""
    times = np.arange(round(seconds * rate)) / rate
    waveform = 0.3 * np.sin(2 * np.pi * (200 + 60 * times) * times)
    waveform[:: rate // 3] = 0.9  # which makes encoders change the size of their frames
    return waveform.astype(np.float32)


def aac(container, rate=22050, lost=(0, 0)):
    """Without noise substitution, whose noise a decoder draws anew after a seek."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("aac", rate, layout="mono", options={"aac_pns": "0", "aac_coder": "fast"})
        packets = sound_packets(stream, sweep(2.513, rate))
        output.mux([packet for packet in packets if not lost[0] <= packet.pts * packet.time_base < lost[1]])
    return file.getvalue()


SOUND = sweep(2.513, 22050)
SEEKABLE = {
    "wav": lambda: sound_file(np.stack([SOUND, SOUND[::-1]], 1), 22050, subtype="PCM_24"),
    "flac": lambda: sound_file(SOUND, 22050, "FLAC"),
    "sphere": lambda: sound_file(SOUND, 22050, "NIST"),
    "mp3": lambda: sound_file(SOUND, 22050, "MP3"),
    "mp3 of small frames": lambda: encoded(sweep(2.513, 8000), 8000, "mp3", "libmp3lame"),
    "vorbis": lambda: sound_file(SOUND + np.random.default_rng(0).uniform(-0.1, 0.1, len(SOUND)), 22050, "OGG"),
    "opus from a longer stream": lambda: encoded(sweep(2.513, 16000), 16000, "ogg", "libopus", start=60),
    "opus in webm": lambda: encoded(sweep(2.513, 16000), 16000, "webm", "libopus"),
    "aac in mp4": lambda: aac("mp4"),
    "aac in matroska": lambda: aac("matroska"),
    "sound that starts late": lambda: numbered_video(25, sound="alac", sound_start=0.7),
    "video that starts late": lambda: numbered_video(25, "matroska", sound="flac", times=range(70, 320, 10)),
    "an edit list": lambda: numbered_video(28, sound="alac", times=range(-30, 250, 10), sound_start=-0.45),
}
OTHERS = {
    "a gap": lambda: aac("mp4", lost=(1, 1.3)),
    "mpeg-ts": lambda: aac("mpegts"),
    "joined files": lambda: sound_file(SOUND[:30000], 22050, "MP3") + sound_file(SOUND[:20000], 16000, "MP3"),
}


def sound(data, key=0, pad=False, **options):
    got = decoded({"x": data}, key, decode={"x": {"audio": options}}, pad=pad)
    return got["x"].numpy(), got.get("__clip__")


def frames(data, key=0, pad=False, **options):
    got = decoded({"v": data}, key, decode={"v": {"video": options}}, pad=pad)
    return got["v"], got.get("__clip__")


@pytest.mark.parametrize("name", SEEKABLE | OTHERS)
def test_a_clip_of_sound_is_that_part_of_the_whole_and_no_more_is_decoded(name, monkeypatch):
    data = (SEEKABLE | OTHERS)[name]()
    wholes = {rate: sound(data, rate=rate)[0] for rate in (16000, 22050)}
    if name in SEEKABLE:
        monkeypatch.delattr(audio, "_decode_whole")
    for rate, whole in wholes.items():
        for start in (0, 0.01, 0.5, 1.2345, len(whole) / rate - 0.4):
            got, clip = sound(data, rate=rate, start=start, seconds=0.4)
            np.testing.assert_allclose(got, whole[round(start * rate) :][: round(0.4 * rate)], atol=2e-4)
            assert clip.tolist() == pytest.approx([start, 0.4])
        got, (start, _) = sound(data, key=rate, rate=rate, start="random", seconds=0.4)
        np.testing.assert_allclose(got, whole[round(start * rate) :][: round(0.4 * rate)], atol=2e-4)


@pytest.mark.parametrize("length", [100, 4096, 4096 * 140, 4096 * 140 + 7])
def test_any_part_of_a_flac_file_is_found(length):
    waveform = np.random.default_rng(0).integers(-99, 99, (length, 2), np.int16)
    waveform[length // 3 : length // 2] = 0  # so that frames differ much in their bytes
    parts = parts_of(sound_file(waveform, 11025, "FLAC"))
    for first in {0, 1, length // 3, length // 2, max(0, length - 8193), max(0, length - 4096), length - 3}:
        stop = min(length, first + 8192)
        np.testing.assert_array_equal(parts.read(first, stop).T * 2**15, waveform[first:stop])


@pytest.mark.parametrize("name", ["flac", "vorbis", "opus in webm", "sphere", "mp3"])
def test_a_clip_that_a_cut_off_file_lacks_is_an_error(name):
    data = SEEKABLE[name]()
    with pytest.raises(shardmix.DataError):
        sound(data[: len(data) * 2 // 3], rate=16000, start=2, seconds=0.4, pad=True)


@pytest.mark.parametrize("name", ["flac", "opus from a longer stream"])
def test_a_wrong_checksum_within_a_clip_is_an_error(name):
    data = bytearray(SEEKABLE[name]())
    data[len(data) * 3 // 5] ^= 1
    with pytest.raises(shardmix.DataError):
        sound(bytes(data), rate=16000, start=0.8, seconds=1.4)


GROUPS = {"g": 8, "qp": 5, "bf": 3, "b_strategy": 0, "sc_threshold": 0}
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([4, 10, 25], 39)])
VIDEOS = {
    "b-frames": lambda: numbered_video(40, sound="aac", **GROUPS),
    "open groups": lambda: numbered_video(40, sound="aac", **GROUPS, **{"x264-params": "open-gop=1"}),
    "matroska": lambda: numbered_video(40, "matroska", sound="libopus", **GROUPS),
    "webm": lambda: numbered_video(40, "webm", "libvpx-vp9", sound="libopus", g=8, lossless=1),
    "mpeg-ts": lambda: numbered_video(40, "mpegts", sound="aac", **GROUPS),
    "late sound": lambda: numbered_video(40, sound="aac", sound_start=0.35, **GROUPS),
    "late video": lambda: numbered_video(40, "matroska", sound="flac", times=range(70, 470, 10), **GROUPS),
    "an edit list": lambda: numbered_video(43, sound="aac", times=range(-30, 400, 10), sound_start=-0.45, **GROUPS),
    "a variable rate": lambda: numbered_video(40, sound="aac", times=UNEVEN, **GROUPS),
}


@functools.cache
def video(name):
    return VIDEOS[name]()


@pytest.mark.parametrize("name", VIDEOS)
def test_a_clip_of_video_is_those_frames_of_the_whole(name):
    whole, _ = frames(video(name))
    times = UNEVEN / 100 if name == "a variable rate" else np.arange(40) / 10
    firsts = set()
    for key in range(6):
        got, (start, seconds) = frames(video(name), key, frames=4, stride=3, start="random")
        first = int(np.abs(times - start).argmin())
        np.testing.assert_array_equal(got, whole[first : first + 12 : 3])
        assert (start, seconds) == pytest.approx((times[first], [*times, 4][first + 12] - times[first]))
        firsts.add(first)
    assert len(firsts) > 3


CLIPS = [
    ({"frames": 8, "stride": 1, "start": "random"}, {}),
    ({"frames": 8, "fps": 10, "start": "random"}, {"seconds": 1.5, "start": "random"}),
    ({}, {"seconds": 0.8, "start": "random"}),
    ({"start": "json.start", "seconds": "json.seconds"}, {}),
]


@pytest.mark.parametrize("name", VIDEOS)
def test_a_flash_and_its_click_agree_under_every_clip(name):
    data = video(name)
    times = UNEVEN / 100 if name == "a variable rate" else np.arange(43) / 10
    times = times - 0.3 * (name == "an edit list")  # by the frames' numbers
    compared = 0
    for key, (of_video, of_sound) in enumerate(CLIPS * 2):
        files = {"v": data, "sound": data, "json": json.dumps({"start": 0.42 * key, "seconds": 0.9}).encode()}
        got = decoded(files, key, decode={"v": {"video": of_video}, "sound": {"audio": {"rate": 16000, **of_sound}}})
        start, seconds = got["__clip__"]
        assert len(got["sound"]) == round(seconds * 16000)
        numbers = frame_numbers(got["v"])
        assert times[numbers[0]] - 1e-6 <= start < times[numbers[0] + 1]
        for number, frame in zip(numbers, got["v"]):
            click = round((times[number] + 0.02 - start) * 16000)  # it comes 20 ms after the flash
            if 100 <= click < len(got["sound"]) - 100 and times[number] > 0.35:
                around = got["sound"][click - 100 : click + 100]
                is_flash = frame[0, 8, 40] > 128
                assert (around.max() > 0.2) == is_flash
                assert not is_flash or abs(around.argmax() - 100) <= 32
                compared += is_flash
    assert compared >= 4


@pytest.mark.parametrize("name", ["b-frames", "open groups"])
def test_every_clip_at_a_constant_rate_is_found_without_listing_all_packets(name, monkeypatch):
    monkeypatch.delattr(VideoFrames, "_count_packets")
    for first in range(0, 38):
        assert frame_numbers(frames(video(name), frames=2, stride=2, start=first / 10)[0]) == [first, first + 2]


def test_a_header_that_only_seems_to_show_a_constant_rate_is_not_trusted():
    data = numbered_video(10, times=[0, 10, 20, 30, 35, 40, 60, 70, 80, 90], bf=0, qp=5)
    with av.open(io.BytesIO(data)) as container:
        assert evenly_spaced_stamps(container, container.streams.video[0])
    assert frame_numbers(frames(data, start=0.3, seconds=0.4)[0]) == [3, 4, 5, 6]
    assert frame_numbers(frames(data, start=0.5, frames=2, fps=10)[0]) == [5, 6]


def test_only_the_groups_of_a_clip_reach_the_decoder(monkeypatch):
    fed, frames_of = [], VideoFrames._frames_of
    monkeypatch.setattr(VideoFrames, "_frames_of", lambda self, packet: fed.append(packet) or frames_of(self, packet))
    assert frame_numbers(frames(video("b-frames"), frames=2, stride=2, start=2.5)[0]) == [25, 27]
    assert len(fed) <= 12


@pytest.mark.parametrize(
    ("options", "numbers", "clip"),
    [
        ({"stride": 15}, [0, 15, 30], [0, 4]),
        ({"frames": 3, "stride": 4}, [0, 4, 8], [0, 1.2]),
        ({"frames": 3, "start": 1}, [10, 11, 12], [1, 0.3]),
        ({"frames": 3, "start": 1, "seconds": 0.9}, [10, 14, 18], [1, 0.9]),
        ({"fps": 2, "start": 1.05, "end": 2.55}, [10, 15, 20], [1.05, 1.5]),
        ({"start": 1.05, "seconds": 0.3}, [10, 11, 12], [1.05, 0.3]),
        ({"start": 3.8}, [38, 39], [3.8, 0.2]),
    ],
)
def test_the_options_choose_the_frames(options, numbers, clip):
    got, got_clip = frames(video("b-frames"), **options)
    assert (frame_numbers(got), got_clip.tolist()) == (numbers, pytest.approx(clip))


RANDOM_SOUND = {"wav": {"audio": {"seconds": 0.25, "start": "random"}}}


def ramp(seconds):
    """A sound at 1 kHz whose samples are their times over 100."""
    return sound_file(np.arange(round(seconds * 1000)) / 1e5, 1000, subtype="FLOAT")


def test_clips_repeat_after_a_resume_and_differ_between_samples_and_epochs(tmp_path):
    samples = [{"wav": ramp(20), "mp4": video("b-frames")}] * 4
    decode = {"wav": {"audio": {"seconds": 0.25, "start": 1}}, "mp4": {"video": {"frames": 2, "start": "random"}}}
    for kinds in (RANDOM_SOUND, decode):
        loader = shardmix.Loader(mix_of(tmp_path, samples, decode=kinds, batch_size=2))
        batches = iter(loader)
        first = next(batches)
        state = loader.state_dict()
        later = [*batches, *loader]
        resumed = shardmix.Loader(mix_of(tmp_path, samples, decode=kinds, batch_size=2))
        resumed.load_state_dict(state)
        for got, expected in zip([*resumed, *resumed], later, strict=True):
            assert all(torch.equal(got[field], expected[field]) for field in [*kinds, "__clip__"])
        drawn = [batch["mp4" if "mp4" in kinds else "wav"].numpy().tobytes() for batch in [first, *later]]
        assert len(set(drawn)) == 4
    assert first["wav"][:, 0].tolist() == pytest.approx([0.01, 0.01])  # its own start holds


def test_every_start_is_drawn_and_tells_nothing_of_the_flip(tmp_path):
    samples = [{"wav": ramp(0.252), "png": saved(np.zeros((2, 2, 3), np.uint8))}] * 60
    batch = batch_of(tmp_path, samples, decode=RANDOM_SOUND, flip=0.5)
    starts = (batch["__clip__"][:, 0] * 1000).round().tolist()
    assert set(zip(starts, batch["__flipped__"].tolist())) == set(itertools.product([0, 1, 2], [False, True]))
    np.testing.assert_allclose(batch["wav"][:, 0] * 100, batch["__clip__"][:, 0], atol=1e-6)


def test_an_evaluation_takes_the_middle(tmp_path):
    assert batch_of(tmp_path, [{"wav": ramp(1.25)}], decode=RANDOM_SOUND, stop="once")["__clip__"].tolist() == [
        [0.5, 0.25]
    ]
    decode = {"mp4": {"video": {"frames": 4, "stride": 2, "start": "random"}}}
    mix = mix_of(tmp_path, [{"mp4": video("b-frames")}], decode=decode, stop="once")
    assert frame_numbers(next(iter(mix))["mp4"][0]) == frame_numbers(mix.get("d", "000")["mp4"]) == [16, 18, 20, 22]


def test_a_file_that_is_shorter_than_its_clip_is_padded_or_an_error(tmp_path):
    samples = [{"wav": ramp(1)}, {"wav": ramp(0.1)}, {"txt": b"no sound"}]
    with pytest.raises(shardmix.DataError, match=r"lasts 0.1 s, which is too short for seconds: 0.25.*pad: true"):
        batch_of(tmp_path, samples, decode=RANDOM_SOUND)
    batch = batch_of(tmp_path, samples, decode=RANDOM_SOUND, pad=True)
    assert (batch["wav_lengths"].tolist(), batch["__clip__"][1:].tolist()) == ([250, 100, 0], [[0, 0.1], [0, 0]])
    with pytest.raises(shardmix.DataError, match="too short for frames: 8, with 7 at a stride of 6"):
        frames(video("b-frames"), frames=8, stride=6, start="random")
    got, clip = frames(video("b-frames"), frames=8, stride=6, start="random", pad=True)
    assert (frame_numbers(got), clip.tolist()) == (list(range(0, 40, 6)), pytest.approx([0, 4]))
    with pytest.raises(shardmix.DataError, match="lasts 1 s, and its clip starts at 1500 s"):
        sound(ramp(1), start=1500, seconds=1, pad=True)


@pytest.mark.parametrize("options", [{}, {"frames": 2, "start": "random"}])
@pytest.mark.parametrize("mute_only", [False, True])
def test_a_mute_video_is_allowed_by_a_question_mark(tmp_path, options, mute_only):
    samples = [{"mp4": numbered_video(40)}] + [{"mp4": video("b-frames")}] * (not mute_only)
    settings = {"decode": {"v": {"video": options}, "sound": "audio"}, "pad": True}
    with pytest.raises(shardmix.DataError, match=r"no sound.*with \?"):
        batch_of(tmp_path, samples, fields={"v": "mp4", "sound": "mp4"}, **settings)
    batch = batch_of(tmp_path, samples, fields={"v": "mp4", "sound": "mp4?"}, **settings)
    assert [sound is None for sound in batch["sound"]] == [True, False][: len(samples)]
    with pytest.raises(shardmix.DataError):
        batch_of(tmp_path, [{"mp4": b"junk"}], fields={"sound": "mp4?"}, decode={"sound": {"audio": {"rate": 8}}})


def talk(number):
    """The segments of one recording. Each has a start that no other has."""
    lengths = [0.1 * (1 + (number + entry) % 5) for entry in range(number % 4)]
    starts = [entry + number / 100 for entry in range(len(lengths))]
    return [{"start": start, "seconds": length, "end": start + length} for start, length in zip(starts, lengths)]


def write_talks(folder, layout):
    """Return a subset of 12 talks, and the path of their segments."""
    talks = list(map(talk, range(12)))
    if layout == "tar":
        samples = [{"wav": ramp(4), "json": json.dumps({"segments": each}).encode()} for each in talks]
        return {"shards": shard_of(folder, samples)}, "json.segments"
    columns = {"id": [f"{number:03}" for number in range(12)], "segments": talks}
    if layout == "parquet":
        pq.write_table(pa.table(columns | {"wav": [ramp(4)] * 12}), folder / "d.parquet")
        return {"shards": str(folder / "d.parquet"), "key": "id"}, "segments"
    pq.write_table(pa.table(columns), folder / "d.parquet")
    join = {"notes": {"shards": str(folder / "d.parquet"), "key": "id"}}
    return {"shards": shard_of(folder, [{"wav": ramp(4)}] * 12), "join": join}, "notes.segments"


@pytest.mark.parametrize("layout", ["tar", "parquet", "join"])
@pytest.mark.parametrize(
    ("times", "length", "fields"),
    [
        ({"start": "{}.start", "seconds": "{}.seconds"}, "{}.seconds", None),
        ({"start": "start", "end": "end"}, "wav", ["wav"]),
    ],
)
def test_segments_are_samples_in_batches_by_their_own_length(tmp_path, layout, times, length, fields):
    subset, segments = write_talks(tmp_path, layout)
    decode = {"wav": {"audio": {option: path.format(segments) for option, path in times.items()}}}
    subset |= {"expand": segments, "decode": decode, "fields": fields, "length": length.format(segments)}
    mix = shardmix.Mixer({"d": subset}, batching="by_length", batch_budget=1, buckets=3, pad=True, stop="total")
    found = []
    for batch in mix:
        assert batch["wav"].numel() <= 1000
        assert not fields or set(batch) == {
            "wav",
            "wav_lengths",
            "__clip__",
            "__entry__",
            "__key__",
            "__subset__",
            "__url__",
        }
        for row, (key, entry) in enumerate(zip(batch["__key__"], batch["__entry__"].tolist())):
            segment = talk(int(key))[entry]
            assert batch["__clip__"][row].tolist() == pytest.approx([segment["start"], segment["seconds"]])
            assert batch["wav"][row, 0] * 100 == pytest.approx(segment["start"], abs=1e-5)
            assert batch["wav_lengths"][row] == round(segment["seconds"] * 1000)
            found.append((int(key), entry))
    assert sorted(found) == [(number, entry) for number in range(12) for entry in range(number % 4)]


def test_a_recording_is_fetched_about_once_although_its_segments_lie_in_many_buckets(tmp_path, server, monkeypatch):
    monkeypatch.setattr(sizing, "WINDOW_BYTES", 2**22)
    lengths = np.random.default_rng(0).uniform(1, 10, (40, 12)).round(2).tolist()
    samples = [
        {"bin": bytes(240000), "json": json.dumps({"each": [{"s": s} for s in row]}).encode()} for row in lengths
    ]
    first = shard_of(tmp_path, samples, "d0.tar")
    for number in range(1, 6):
        os.link(first, tmp_path / f"d{number}.tar")
    subset = {"shards": f"{server.url}/d{{0..5}}.tar", "expand": "json.each", "length": "json.each.s", "access": "seek"}
    mix = shardmix.Mixer({"d": subset}, batching="by_length", batch_budget=30, buffer_bytes=2**24, stop="total")
    server.log.clear()
    assert sum(len(batch["bin"]) for batch in mix) == 240 * 12
    assert sum(length for *_, length in server.log) < 1.5 * 240 * 240000


def test_segments_are_packed_by_their_own_length(tmp_path):
    segments = [{"start": entry, "seconds": 1 + entry % 2} for entry in range(4)]
    samples = [{"wav": ramp(6), "json": json.dumps({"segments": segments}).encode()}] * 2
    subset = {"shards": shard_of(tmp_path, samples), "expand": "json.segments"}
    decode = {"wav": {"audio": {"start": "start", "seconds": "seconds"}}}
    mix = shardmix.Mixer({"d": subset}, 1, decode=decode, pack={"length": 3, "by": "wav"}, stop="total")
    assert [sorted(map(len, batch["wav"][0])) for batch in mix] == [[1000, 2000]] * 4


def test_times_may_be_lists_of_their_own_and_functions_get_the_whole_file(tmp_path):
    pairs = json.dumps({"pairs": [[0.5, 0.75], [1, 1.5]]}).encode()
    subset = {"shards": shard_of(tmp_path, [{"wav": ramp(2), "starts.npy": npy([0.5, 1]), "json": pairs}])}
    subset |= {"expand": "starts.npy", "values": {"size": lambda sample: len(sample["wav"])}, "where": {"size": 2000}}
    decode = {"wav": {"audio": {"rate": 1000, "start": "starts.npy", "end": "json.pairs.1"}}}
    [batch] = shardmix.Mixer({"d": subset}, 2, decode=decode, pad=True, stop="once", shuffle=False)
    assert batch["__clip__"].tolist() == [[0.5, 0.25], [1, 0.5]]


def test_a_missing_time_is_an_error_that_names_it(tmp_path):
    samples = [{"wav": ramp(1), "json": json.dumps(notes).encode()} for notes in ({"at": 0.5}, {"at": "soon"})]
    decode = {"wav": {"audio": {"start": "json.at"}}}
    with pytest.raises(shardmix.DataError, match=r"'001'.*start names the value 'json.at'"):
        batch_of(tmp_path, samples, decode=decode)
    with pytest.warns(shardmix.ShardmixWarning, match="json.at"):
        assert batch_of(tmp_path, samples, decode=decode, on_error="substitute")["__key__"] == ["000", "000"]
    with pytest.raises(shardmix.ConfigError, match="names the value 'randm', but the samples have"):
        mix_of(tmp_path, samples, decode={"wav": {"audio": {"start": "randm"}}})
    texts = shard_of(tmp_path, [{"txt": b"no sound"}], "texts.tar")
    assert len(shardmix.Mixer({"a": shard_of(tmp_path, samples), "b": texts}, decode=decode, stop="total")) == 3


def test_the_length_of_a_fixed_clip_is_at_most_its_seconds(tmp_path):
    samples = [{"wav": ramp(seconds)} for seconds in (0.1, 0.1, 5, 9)]
    settings = {"batching": "by_length", "length": "wav", "batch_budget": 0.5, "buckets": 2, "batch_size": None}
    batches = list(mix_of(tmp_path, samples, decode=RANDOM_SOUND, pad=True, **settings))
    assert sorted(batch["wav_lengths"].tolist() for batch in batches) == [[100, 100], [250, 250]]


@pytest.mark.parametrize("field", ["mp4", "mkv"])
def test_lengths_take_videos(tmp_path, field):
    samples = [{field: numbered_video(count, "mp4" if field == "mp4" else "matroska")} for count in (2, 8, 2, 2)]
    settings = {"batching": "by_length", "length": field, "batch_budget": 0.85, "buckets": 2, "batch_size": None}
    batches = list(mix_of(tmp_path, samples, decode={field: "video"}, pad=True, **settings))
    assert sorted(batch[f"{field}_lengths"].tolist() for batch in batches) == [[2, 2, 2], [8]]


@pytest.mark.parametrize("layout", ["tar", "parquet"])
def test_aspect_buckets_take_videos(tmp_path, layout):
    wide = np.zeros((2, 32, 64, 3), np.uint8)
    videos = [video_file(wide), video_file(wide, rotation=90), video_file(wide[:, :, :32])]
    pq.write_table(pa.table({"mp4": videos}), tmp_path / "d.parquet")
    tar = shard_of(tmp_path, [{"mp4": data} for data in videos])
    subset = {"shards": tar if layout == "tar" else str(tmp_path / "d.parquet"), "split_by": "aspect"}
    subset["aspect"] = {"ratios": ["1:2", "1:1", "2:1"], "multiple": 1}
    mix = shardmix.Mixer({"d": subset}, 1, batching="per_subset", decode={"mp4": "video"}, resize=10, stop="once")
    shapes = {batch["__key__"][0][-1]: tuple(batch["mp4"].shape[-2:]) for batch in mix}
    assert shapes == {"0": (7, 14), "1": (14, 7), "2": (10, 10)}


@pytest.mark.parametrize("layout", ["parquet", "jsonl"])
def test_the_hubs_array_with_its_rate_is_audio(tmp_path, layout):
    rows = [{"audio": {"array": sweep(seconds, 8000).tolist(), "sampling_rate": 8000}} for seconds in (0.5, 0.25, 0.1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    subset = {"shards": str(tmp_path / f"d.{layout}"), "where": {"audio.seconds": {"min": 0.2}}}

    def batches(options, **settings):
        decode = {"audio": {"audio": options}}
        return list(shardmix.Mixer({"d": subset}, decode=decode, pad=True, stop="once", shuffle=False, **settings))

    [batch] = batches({}, batch_size=2)
    assert batch["audio_lengths"].tolist() == [4000, 2000]
    np.testing.assert_array_equal(batch["audio"][0], sweep(0.5, 8000))
    [batch] = batches({"rate": 4000, "seconds": 0.1, "start": "random"}, batch_size=2)
    whole, _ = sound(sound_file(sweep(0.5, 8000), 8000, subtype="FLOAT"), rate=4000)
    np.testing.assert_allclose(batch["audio"][0], whole[800:1200], atol=1e-5)
    assert len(batches({}, batching="by_length", length="audio", batch_budget=0.6)) == 2


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"audio": {"start": "random"}}, "needs the clip's length"),
        ({"audio": {"seconds": 0}}, "above 0"),
        ({"audio": {"start": -1}}, "from 0 on"),
        ({"audio": {"seconds": 1, "end": 2}}, "Set only one"),
        ({"audio": {"start": 2, "end": 1}}, "after start"),
        ({"audio": {"start": "loudest"}}, "values.loudest is a function"),
        ({"video": {"frames": 2, "start": "random", "end": 2}}, "cannot go with start: random"),
        ({"video": {"stride": 2, "fps": 2}}, "Set only one"),
        ({"video": {"stride": 2, "read": "numpy:load"}}, "cannot go with read"),
    ],
)
def test_clips_that_cannot_work_are_refused(kind, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer({"d": {"shards": "d.tar", "values": {"loudest": len}}}, decode={"x": kind})


def test_the_preview_draws_a_strip_of_frames_and_a_waveform(tmp_path):
    decode = {"v": {"video": {"frames": 8, "start": 1.2}}, "sound": "audio"}
    mix = mix_of(tmp_path, [{"mp4": video("b-frames")}], fields={"v": "mp4", "sound": "mp4"}, decode=decode)
    sheet = ContactSheet(str(tmp_path / "sheet.png"))
    sheet.add(next(iter(mix)))
    sheet.save(mix.core.mixture.settings)
    tiles = np.asarray(Image.open(tmp_path / "sheet.png"))[42:170, 8:-8].reshape(128, 6, 128, 3)
    assert np.round(tiles[64, :5, 64, 0] / 20).tolist() == [2, 4, 6, 8, 9]  # the last digits of 12 to 19
    is_wave = (tiles[:, 5] == (0x1F, 0x6F, 0xB2)).all(axis=2)
    assert np.flatnonzero(is_wave[32]).tolist() == [35]  # the click of frame 14, at 0.22 of 0.8 s


def test_segments_go_through_a_history_and_a_later_run(tmp_path):
    subset, _ = write_talks(tmp_path, "tar")
    subset |= {
        "expand": "json.segments",
        "length": "wav",
        "decode": {"wav": {"audio": {"start": "start", "end": "end"}}},
    }
    settings = {"batching": "by_length", "batch_budget": 1, "buckets": 3, "pad": True, "stop": "total"}

    def entries_in(batches):
        return [pair for batch in batches for pair in zip(batch["__key__"], batch["__entry__"].tolist())]

    loader = shardmix.Loader(shardmix.Mixer({"d": subset}, **settings), history=tmp_path / "history.jsonl")
    first = entries_in(itertools.islice(loader, 3))
    loader.save_used(tmp_path / "used")
    later = shardmix.Mixer({"d": subset}, **settings | {"buckets": 2}, after=tmp_path / "used")
    rest = entries_in(later)[: 18 - len(first)]
    assert sorted(first + rest) == [(f"{number:03}", entry) for number in range(12) for entry in range(number % 4)]

    batches = list(shardmix.Mixer({"d": subset}, **settings))
    assert len(entries_in(loader)) == 18 - len(first)
    for key in ("003", "007"):
        assert list(loader.steps_of("d", key)) == [
            step for step, batch in enumerate(batches) if key in batch["__key__"]
        ]


def test_check_decodes_every_segment(tmp_path, capsys):
    segments = [[], [{"start": 0.5}], [{"start": 0.5}, {"start": 500}]]
    samples = [{"wav": ramp(1), "json": json.dumps({"segments": each}).encode()} for each in segments]
    subset = {"shards": shard_of(tmp_path, samples), "expand": "json.segments", "fields": ["wav"]}
    config = write_config(tmp_path / "mix.json", subsets={"d": subset}, decode={"wav": {"audio": {"start": "start"}}})
    with pytest.raises(typer.Exit):
        check.command([config], decode=True, as_json=True)
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    [problem] = finding["problems"]
    assert "002" in problem and "its clip starts at 500 s" in problem
