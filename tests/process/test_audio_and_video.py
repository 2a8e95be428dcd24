"""The kinds `audio` and `video`, on files that their libraries write."""

import io
import sys

import av
import numpy as np
import pytest
import soundfile
import torch

import shardmix
from shardmix.process import video
from tests.support.data import warnings_of, write_subset
from tests.support.pictures import batch_of, decoded, mix_of, saved, video_file


def tone(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def sound_file(waveform, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, waveform, rate, subtype, format=kind)
    return file.getvalue()


def m4a(waveform, rate):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(waveform.T), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


STEREO = np.stack([tone(1, 48000), tone(1, 48000) / 2], 1)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "mp3", "m4a"])
def test_audio_is_mixed_down_and_resampled(kind):
    data = m4a(STEREO, 48000) if kind == "m4a" else sound_file(STEREO, 48000, kind.upper())
    got = decoded({kind: data}, decode={kind: {"audio": {"rate": 16000}}})[kind]
    assert (got.dtype, got.ndim) == (torch.float32, 1)
    assert 16000 <= len(got) < 16400
    assert np.abs(got[:16000].numpy() - 0.75 * tone(1, 16000))[500:-500].mean() < 0.01


@pytest.mark.quick
def test_channels_can_stay_apart_and_values_are_the_stored_ones():
    got = decoded({"wav": sound_file(STEREO, 48000, subtype="FLOAT")}, decode={"wav": {"audio": {"mono": False}}})
    np.testing.assert_array_equal(got["wav"], STEREO)


def test_tones_above_the_new_rate_do_not_alias():
    got = decoded({"wav": sound_file(tone(1, 48000, 15000), 48000)}, decode={"wav": {"audio": {"rate": 16000}}})
    assert got["wav"][500:-500].abs().max() < 0.001


def test_ragged_audio_is_told_of_pad_and_unequal_rates_of_rate(tmp_path):
    samples = [{"wav": sound_file(tone(0.5, rate), rate)} for rate in (8000, 16000)]
    with pytest.raises(shardmix.DataError, match="Set pad: true") as error:
        batch_of(tmp_path, samples, decode={"wav": "audio"})
    assert "resize" not in str(error.value)
    with pytest.warns(shardmix.ShardmixWarning, match="different sample rates"):
        batch = batch_of(tmp_path, samples, decode={"wav": "audio"}, pad=True)
    assert (batch["wav"].shape, batch["wav_lengths"].tolist()) == ((2, 8000), [4000, 8000])


def test_rates_are_compared_between_subsets(tmp_path):
    def sounds(field, rate, kind):
        shards = write_subset(
            tmp_path, field, [4], lambda *_: {field: sound_file(tone(0.1, rate), rate, field.upper())}
        )
        return {"shards": shards, "fields": {"sound": field}, "decode": {"sound": kind}}

    def warnings_with(kind):
        subsets = {"a": sounds("wav", 8000, "audio"), "b": sounds("flac", 16000, kind)}
        return warnings_of(lambda: list(shardmix.Mixer(subsets, 2, pad=True, stop="once", shuffle=False)))

    assert "different sample rates" in warnings_with("audio")[0]
    assert "different sample rates" in warnings_with({"audio": {"rate": 16000}})[0]
    assert not warnings_with({"audio": {"rate": 8000}})


@pytest.mark.parametrize(("kind", "module"), [("audio", "soundfile"), ("video", "av")])
def test_a_missing_extra_is_named_when_the_mix_is_built(tmp_path, monkeypatch, kind, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(shardmix.ConfigError, match=rf"decode.x: .*shardmix\[{kind}\]"):
        mix_of(tmp_path, [{"x": b""}], decode={"x": kind})


def counting(count):
    """Frames whose brightness is five times their number, with a mark at the top left."""
    frames = np.zeros((count, 48, 64, 3), np.uint8) + 5 * np.arange(count, dtype=np.uint8)[:, None, None, None]
    frames[:, :8, :8] = 255
    return frames


def numbers_of(clip):
    return np.round(clip[:, 0, 24, 32] / 5).astype(int).tolist()


QUALITY = {"g": 8, "qp": 5, "bf": 3, "b_strategy": 0, "sc_threshold": 0}
VIDEOS = {
    "mp4": lambda: video_file(counting(40), **QUALITY),
    "open groups": lambda: video_file(counting(40), **QUALITY, **{"x264-params": "open-gop=1"}),
    "mkv": lambda: video_file(counting(40), "matroska", **QUALITY),
    "ts": lambda: video_file(counting(40), "mpegts", **QUALITY),
    "avi": lambda: video_file(counting(40), "avi", **QUALITY),
    "webm": lambda: video_file(counting(40), "webm", "libvpx-vp9", g=8, lossless=1),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", VIDEOS)
def test_video_gives_the_frames_asked_for(name):
    data = VIDEOS[name]()

    def clip(**options):
        return decoded({"v": data}, decode={"v": {"video": options}})["v"]

    everything = clip()
    assert (everything.shape, everything.dtype, numbers_of(everything)) == ((40, 3, 48, 64), np.uint8, list(range(40)))
    np.testing.assert_array_equal(clip(frames=4), everything[[0, 13, 26, 39]])
    np.testing.assert_array_equal(clip(frames=14), everything[::3])
    assert numbers_of(clip(fps=2)) == list(range(0, 40, 5))
    assert numbers_of(clip(frames=3, fps=5)) == [0, 2, 4]
    assert numbers_of(clip(frames=4, fps=20)) == [0, 0, 1, 1]


def test_a_short_video_repeats_its_last_frame_with_a_warning():
    losses, kinds = [], {"v": {"video": {"frames": 5, "fps": 10}}}
    assert numbers_of(decoded({"v": video_file(counting(3), qp=5)}, losses=losses, decode=kinds)["v"]) == [
        0,
        1,
        2,
        2,
        2,
    ]
    assert ["too short" in loss for loss in losses] == [True]


def test_frames_that_are_not_needed_never_reach_the_decoder():
    with av.open(io.BytesIO(VIDEOS["mp4"]())) as container:
        stream, fed = container.streams.video[0], []
        packets = [packet for packet in container.demux(stream) if packet.size]
        stamps = sorted(packet.pts for packet in packets)

        class Spy:
            time_base, flush_buffers = stream.time_base, stream.codec_context.flush_buffers
            codec_context = property(lambda self: self)

            def decode(self, packet):
                fed.append(packet)
                return stream.codec_context.decode(packet)

        assert [frame.pts for frame in video._by_stamps(Spy(), packets, [stamps[1], stamps[33]])] == [
            stamps[1],
            stamps[33],
        ]
    assert len(fed) <= 12


@pytest.mark.parametrize(("rotation", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_video_is_turned_upright(rotation, corner):
    clip = decoded({"v": video_file(counting(2), rotation=rotation, qp=5)}, decode={"v": "video"})["v"]
    assert clip.shape[2:] == ((48, 64) if rotation == 180 else (64, 48))
    assert clip[0, 0][corner] > 200


def test_video_shares_its_samples_geometry_and_is_padded(tmp_path):
    mask = saved((counting(1)[0, ..., 0] > 0).astype(np.uint8))
    samples = [{"mp4": video_file(counting(count), qp=5), "png": mask} for count in (2, 3, 3, 3)]
    kinds = {"mp4": "video", "png": "mask"}
    batch = batch_of(tmp_path, samples, decode=kinds, resize=(48, 60), crop="random", flip=0.5, pad=True)
    assert (batch["mp4"].shape, batch["mp4_lengths"].tolist()) == ((4, 3, 3, 48, 60), [2, 3, 3, 3])
    assert batch["png"].any()
    assert torch.equal(batch["mp4"][:, 0, 0] > 128, batch["png"] > 0)


@pytest.mark.parametrize("kind", ["audio", "video"])
@pytest.mark.parametrize("name", ["mp4", "wav"])
@pytest.mark.parametrize("data", [b"", b"junk" * 100])
def test_junk_is_damage(kind, name, data):
    with pytest.raises(shardmix.DataError, match=f"cannot decode '{name}'"):
        decoded({name: data}, decode={name: kind})


def test_a_cut_off_video_is_damage(tmp_path):
    with (
        av.open(tmp_path / "v.mp4", "w", options={"movflags": "faststart"}) as output,
        av.open(io.BytesIO(VIDEOS["mp4"]())) as source,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            packet.stream = stream
            output.mux([packet] if packet.size else [])
    with pytest.raises(shardmix.DataError, match="cut off"):
        decoded({"v": (tmp_path / "v.mp4").read_bytes()[:-400]}, decode={"v": {"video": {"frames": 2}}})


@pytest.mark.parametrize("name", ["WAV", "FLAC", "mkv"])
def test_files_that_know_their_length_are_damage_when_cut(name):
    data, kind = (VIDEOS[name](), "video") if name in VIDEOS else (sound_file(STEREO, 48000, name), "audio")
    with pytest.raises(shardmix.DataError):
        decoded({"x": data[: len(data) // 2]}, decode={"x": kind})


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(VIDEOS["mp4"]())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shardmix.DataError):
        decoded({"mp4": b"ffconcat version 1.0\nfile other.mp4\n"}, decode={"mp4": "video"})


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_limits_hold(kind):
    data = VIDEOS["mp4"]() if kind == "video" else sound_file(np.zeros(10**5), 8000, "FLAC")
    with pytest.raises(shardmix.DataError, match="decompressed_bytes"):
        decoded({"x": data}, decode={"x": kind}, limits={"decompressed_bytes": 10**5})
