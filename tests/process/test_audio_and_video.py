"""The kinds `audio` and `video`, on files that their libraries write."""

import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import torch

import shardmix
from shardmix.process.media.audio import stored_rate
from shardmix.process.media.video_frames import VideoFrames
from shardmix.util.sound.files import packet_seconds, sound_seconds
from tests.support.media import (
    encoded,
    flash_and_click,
    flat_frame,
    sound_file,
    sound_packets,
    strongest_hertz,
    tone,
    video_of,
)
from tests.support.pictures import batch_of, decoded, mix_of, saved, video_file


def sound(data, **options):
    """Decode a file. At its stored rate, it must be as long as it was measured."""
    waveform = decoded({"x": data}, decode={"x": {"audio": {"rate": stored_rate(data), **options}}})["x"].numpy()
    if "rate" not in options:
        assert len(waveform) == pytest.approx(sound_seconds(data) * stored_rate(data), abs=0.51)
    return waveform


def clip_of(data, **options):
    return decoded({"v": data}, decode={"v": {"video": options}})["v"]


STEREO = np.stack([tone(1, 48000), tone(1, 48000) / 2], 1)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "mp3", "m4a"])
def test_audio_is_mixed_down_and_resampled(kind):
    data = encoded(STEREO, 48000, "mp4", "aac", "stereo") if kind == "m4a" else sound_file(STEREO, 48000, kind.upper())
    got = decoded({kind: data}, decode={kind: {"audio": {"rate": 16000}}})[kind]
    assert (got.dtype, got.ndim) == (torch.float32, 1)
    assert len(got) == 16000
    assert np.abs(got[:16000].numpy() - 0.75 * tone(1, 16000))[500:-500].mean() < 0.01


@pytest.mark.quick
def test_channels_can_stay_apart_and_values_are_the_stored_ones():
    got = decoded({"wav": sound_file(STEREO, 48000, subtype="FLOAT")}, decode={"wav": {"audio": {"mono": False}}})
    np.testing.assert_array_equal(got["wav"], STEREO)


def test_tones_above_the_new_rate_do_not_alias():
    got = decoded({"wav": sound_file(tone(1, 48000, 15000), 48000)}, decode={"wav": {"audio": {"rate": 16000}}})
    assert got["wav"][500:-500].abs().max() < 0.001


def test_ragged_audio_is_told_of_pad(tmp_path):
    samples = [{"wav": sound_file(tone(seconds, 8000), 8000)} for seconds in (0.5, 1)]
    with pytest.raises(shardmix.DataError, match="Set pad: true") as error:
        batch_of(tmp_path, samples, decode={"wav": "audio"})
    assert "resize" not in str(error.value)
    batch = batch_of(tmp_path, samples, decode={"wav": "audio"}, pad=True)
    assert (batch["wav"].shape, batch["wav_lengths"].tolist()) == ((2, 8000), [4000, 8000])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "subtypes"),
    [
        ("WAV", "PCM_U8 PCM_16 PCM_24 PCM_32 FLOAT DOUBLE ULAW ALAW"),
        ("WAVEX", "PCM_24 FLOAT"),
        ("RF64", "PCM_16"),
        ("W64", "PCM_16"),
        ("FLAC", "PCM_S8 PCM_16 PCM_24"),
        ("AIFF", "PCM_16 FLOAT"),
        ("AU", "PCM_16 ULAW"),
        ("NIST", "PCM_16 ULAW"),
        ("CAF", "PCM_16"),
    ],
)
def test_lossless_formats_give_the_values_that_libsndfile_gives(kind, subtypes):
    noise = np.random.default_rng(0).uniform(-1, 1, (12345, 3))
    for subtype in subtypes.split():
        data = sound_file(noise, 8000, kind, subtype)
        np.testing.assert_array_equal(sound(data, mono=False), soundfile.read(io.BytesIO(data), dtype="float32")[0])
        assert sound_seconds(data) == packet_seconds(data) == 12345 / 8000


@pytest.mark.quick
@pytest.mark.parametrize("length", [1008, 4848, 48048])
@pytest.mark.parametrize("name", ["mp3", "vorbis", "opus", "aac in mp4", "alac in mp4", "opus in webm"])
def test_an_encoders_delay_and_padding_are_left_out(name, length):
    waveform = tone(length / 48000, 48000)
    data = {
        "mp3": lambda: encoded(waveform, 48000, "mp3", "libmp3lame"),
        "vorbis": lambda: sound_file(waveform, 48000, "OGG"),
        "opus": lambda: sound_file(waveform, 48000, "OGG", "OPUS"),
        "aac in mp4": lambda: encoded(waveform, 48000, "mp4", "aac"),
        "alac in mp4": lambda: encoded(waveform, 48000, "mp4", "alac"),
        "opus in webm": lambda: encoded(waveform, 48000, "webm", "libopus"),
    }[name]()
    got = sound(data)
    assert len(got) == length
    assert np.abs(got - waveform).mean() < 0.05


def test_opus_comes_at_the_rate_that_it_was_made_from():
    data = sound_file(tone(0.5, 16000), 16000, "OGG", "OPUS")
    assert (stored_rate(data), len(sound(data))) == (16000, 8000)


@pytest.mark.parametrize("seconds", [0.1, 3])
def test_a_piece_of_a_longer_ogg_stream_gets_no_silence(seconds):
    data = encoded(tone(seconds, 48000), 48000, "ogg", "libopus", start=60)
    assert len(sound(data)) / 48000 == pytest.approx(seconds, abs=0.02)


def test_raw_lengths_count_an_encoders_delay():
    data = encoded(tone(1, 16000), 16000, "mp3", "libmp3lame")
    assert (sound_seconds(data), packet_seconds(data)) == (1, pytest.approx(1.08))


def written_as(name, hertz, rate, layout="mono"):
    waveform = tone(1, rate, hertz)
    if name in ("WAV", "OGG"):
        return sound_file(waveform if layout == "mono" else np.stack([waveform] * 2, 1), rate, name)
    if name == "bare mp3":
        return encoded(waveform, rate, "mp3", "libmp3lame", layout, write_xing="0", id3v2_version="0")
    return encoded(waveform, rate, name, {"mp3": "libmp3lame", "ogg": "libopus"}.get(name, "aac"), layout)


@pytest.mark.parametrize("name", ["WAV", "OGG", "ogg", "mp3", "bare mp3", "adts", "mpegts"])
@pytest.mark.parametrize(("rate", "layout"), [(24000, "mono"), (48000, "mono"), (24000, "stereo")])
def test_joined_files_keep_their_pitch_and_length(name, rate, layout):
    data = written_as(name, 400, 24000) + written_as(name, 1000, rate, layout) + written_as(name, 400, 24000)
    got = sound(data)
    keeps_delay = name in ("bare mp3", "adts", "mpegts")
    assert len(got) == pytest.approx(72000, abs=6000 if keeps_delay else 0)
    middles = [third[4000:16000] for third in np.array_split(got, 3)]
    assert [strongest_hertz(middle, 24000) for middle in middles] == pytest.approx([400, 1000, 400], abs=2)
    assert sound(data, mono=False).shape == (len(got), 2 if layout == "stereo" else 1)


def test_layouts_that_do_not_fit_together_need_mono():
    data = b"".join(encoded(tone(0.1, 48000), 48000, "adts", "aac", layout) for layout in ("stereo", "7.1"))
    assert sound(data).any()
    with pytest.raises(shardmix.DataError, match=r"between 2 and 8 channels. Decode it without mono: false"):
        sound(data, mono=False)


def test_bytes_around_and_among_the_frames_of_an_mp3_change_nothing():
    data = encoded(tone(1, 48000), 48000, "mp3", "libmp3lame", id3v2_version="0")
    junk, middle = np.random.default_rng(0).bytes(3000), data.index(b"\xff\xfb", len(data) // 2)
    cover = data[middle : middle + 127 * 8].ljust(1024)  # a tag may hold what looks like frames
    tag = b"ID3\3\0\0\0\0\x08\0" + cover
    for odd in (
        tag + tag + data + tag,
        bytes(500) + data + junk,
        data + b"APETAGEX" + bytes(56) + b"TAG" + bytes(125),
        data[:middle] + b"junk" + junk + data[middle:],
    ):
        np.testing.assert_array_equal(sound(odd), sound(data))


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT", "IMA_ADPCM"])
@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_file_without_its_sizes_is_read_to_its_end(subtype, size):
    data = sound_file(tone(1, 8000), 8000, "WAV", subtype)
    unfinished, at = bytearray(data), data.index(b"data") + 4
    unfinished[4:8] = unfinished[at : at + 4] = size.to_bytes(4, "little")
    np.testing.assert_array_equal(sound(bytes(unfinished)), sound(data))


def test_what_follows_the_samples_of_a_wav_file_is_no_sound():
    data = sound_file(tone(1, 8000), 8000)
    for tail in (b"LIST\0\x10\0\0" + b"x" * 4096, b"ID3\3" + b"x" * 4096, bytes(4096), b"\n"):
        assert len(sound(data + tail)) == 8000
    with pytest.raises(shardmix.DataError, match=r"header leaves out its last 1[56],... bytes"):
        sound(data + data[44:])


def test_a_flac_file_may_have_tags_and_may_lack_its_length():
    data = sound_file(tone(1, 8000), 8000, "FLAC")
    without_length = data[:22] + bytes(4) + data[26:]
    for odd in (b"ID3\3\0\0\0\0\0\2.." + data + b"TAG" + bytes(125), without_length):
        np.testing.assert_array_equal(sound(odd), sound(data))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_the_track_that_is_marked_as_default_is_decoded(container):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        tracks = [output.add_stream("aac", rate, layout="mono") for rate in (8000, 16000, 32000)]
        for track in tracks:
            track.disposition = int(track.rate == 16000)
        output.mux([packet for track in tracks for packet in sound_packets(track, tone(0.2, track.rate))])
    assert stored_rate(file.getvalue()) == 16000
    assert len(sound(file.getvalue())) < 6000


@pytest.mark.quick
@pytest.mark.parametrize(("video_start", "sound_start"), [(0, 0), (0, 0.7), (0.7, 0), (1, 0.5)])
@pytest.mark.parametrize(("container", "codec"), [("matroska", "flac"), ("mp4", "aac"), ("mpegts", "aac")])
def test_sound_keeps_its_time_against_the_frames(container, codec, video_start, sound_start):
    data = flash_and_click(container, codec, video_start, sound_start)
    flash = clip_of(data, fps=10)[:, 0, 0, 0].argmax() / 10
    assert flash == pytest.approx(1.5 - video_start)
    assert sound(data).argmax() / 16000 == pytest.approx(flash, abs=0.003)


def test_an_edit_list_hides_the_same_time_of_sound_and_frames():
    data = flash_and_click("mp4", "aac", -0.3, -0.45)  # as a cut without encoding anew leaves it
    assert (len(clip_of(data)), clip_of(data)[:, 0, 0, 0].argmax()) == (17, 15)
    assert (len(sound(data)), sound(data).argmax()) == (24800, 24000)


@pytest.mark.parametrize(
    ("container", "codec"), [("webm", "libopus"), ("ogg", "libopus"), ("mp4", "aac"), ("mpegts", "mp2")]
)
def test_a_gap_in_the_time_stamps_becomes_silence(container, codec):
    waveform = tone(3, 48000)
    whole, got = (sound(encoded(waveform, 48000, container, codec, lost=lost)) for lost in [(0, 0), (1, 2)])
    assert len(got) == pytest.approx(len(whole), abs=48)
    assert not got[60000:90000].any()
    assert np.abs(got[110000:140000]).mean() > 0.3


SOUNDS = {
    "wav": lambda: sound_file(STEREO, 48000),
    "flac": lambda: sound_file(STEREO, 48000, "FLAC"),
    "ogg": lambda: sound_file(STEREO, 48000, "OGG"),
    "opus": lambda: sound_file(STEREO, 48000, "OGG", "OPUS"),
    "mp3": lambda: sound_file(STEREO, 48000, "MP3"),
    "aiff": lambda: sound_file(STEREO, 48000, "AIFF"),
    "sphere": lambda: sound_file(STEREO, 48000, "NIST"),
    "webm": lambda: encoded(STEREO, 48000, "webm", "libopus", "stereo"),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_a_cut_off_sound_is_damage(name):
    data = SOUNDS[name]()
    with pytest.raises(shardmix.DataError):
        decoded({"x": data[: len(data) * 2 // 3]}, decode={"x": {"audio": {"rate": 48000}}})


@pytest.mark.parametrize("name", ["flac", "ogg", "opus"])
def test_a_wrong_checksum_is_damage(name):
    data = bytearray(SOUNDS[name]())
    data[-300] ^= 1
    with pytest.raises(shardmix.DataError):
        decoded({"x": bytes(data)}, decode={"x": {"audio": {"rate": 48000}}})


def test_a_codec_that_ffmpeg_misreads_is_refused():
    with pytest.raises(shardmix.DataError, match="no decoder"):
        sound(sound_file(tone(0.1, 8000), 8000, "WAV", "G721_32"))


@pytest.mark.parametrize(("kind", "module"), [("audio", "soxr"), ("video", "av")])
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


@pytest.mark.parametrize("options", [{"frames": 5}, {"frames": 5, "fps": 10}])
def test_a_short_video_gets_its_length_or_an_error(tmp_path, options):
    samples, kinds = [{"v": video_file(counting(count), qp=5)} for count in (5, 3)], {"v": {"video": options}}
    with pytest.raises(shardmix.ShardmixError, match=r"too short for frames: 5, with 3.*pad: true"):
        batch_of(tmp_path, samples, decode=kinds)
    batch = batch_of(tmp_path, samples, decode=kinds, pad=True)
    assert (batch["v_lengths"].tolist(), numbers_of(batch["v"][1].numpy())) == ([5, 3], [0, 1, 2, 0, 0])


def test_frames_that_are_not_needed_never_reach_the_decoder(monkeypatch):
    fed, frames_of = [], VideoFrames._frames_of
    monkeypatch.setattr(VideoFrames, "_frames_of", lambda self, packet: fed.append(packet) or frames_of(self, packet))
    assert numbers_of(clip_of(VIDEOS["mp4"](), frames=2, fps=1 / 3.3)) == [0, 33]
    assert len(fed) <= 12


@pytest.mark.parametrize("container", ["avi", "mp4", "matroska"])
def test_a_packet_that_holds_no_frame_moves_no_other(container):
    def with_sixth_not_coded(packets):
        empty = av.Packet(bytes.fromhex("000001b6559f"))  # a predicted frame at 5/10 s, with its flag "coded" off
        for name in ("stream", "time_base", "pts", "dts"):
            setattr(empty, name, getattr(packets[5], name))
        return [*packets[:5], empty, *packets[6:]]

    data = video_of(counting(10), container, "mpeg4", edit=with_sixth_not_coded, gop_size=1, qmax=2)
    assert numbers_of(clip_of(data)) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert numbers_of(clip_of(data, fps=10)) == [0, 1, 2, 3, 4, 4, 6, 7, 8, 9]
    assert numbers_of(clip_of(data, fps=5, frames=4)) == [0, 2, 4, 6]
    assert numbers_of(clip_of(data, frames=2)) == [0, 9]


@pytest.mark.quick
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_colours_follow_the_files_matrix_range_and_depth(pixel_format, full_range, matrix, red, blue):
    colour = np.array([200, 60, 20])
    luma = colour @ [red, 1 - red - blue, blue]
    values = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    spans, zeros = ([255] * 3, [0, 128, 128]) if full_range else ([219, 224, 224], [16, 128, 128])
    values = values * spans / 255 + zeros
    tags = {"colorspace": matrix, "color_range": 2 if full_range else 1}
    frame = flat_frame(pixel_format, np.round(values * (4 if "10" in pixel_format else 1)), **tags)
    np.testing.assert_allclose(
        clip_of(video_of([frame], pixel_format=pixel_format, **tags))[0, :, 8, 8], colour, atol=4
    )


@pytest.mark.parametrize(("transfer", "signals"), [(16, [0, 0.38, 0.58, 0.75]), (18, [0, 0.38, 0.75, 1])])
def test_hdr_is_brought_into_the_standard_range(transfer, signals):
    """The signals are those of black, a grey card, paper and a lamp."""
    frames = [flat_frame("yuv420p10le", [64 + 876 * signal, 512, 512]) for signal in signals]
    clip = clip_of(video_of(frames, pixel_format="yuv420p10le", color_trc=transfer, color_primaries=9, colorspace=9))
    np.testing.assert_allclose(clip[:, 1, 8, 8], [0, 108, 241, 253], atol=4)


def test_a_video_of_depths_is_not_cut_to_eight_bits():
    with pytest.raises(shardmix.DataError, match=r"one channel of 16 bits.*function"):
        clip_of(video_of([flat_frame("gray16le", [1234])], "matroska", "ffv1", "gray16le"))


def test_transparent_pixels_are_blended_over_white():
    frame = av.VideoFrame.from_ndarray(np.full((16, 16, 4), [0, 0, 255, 51], np.uint8), "rgba")
    assert clip_of(video_of([frame], "mov", "png", "rgba"))[0, :, 8, 8].tolist() == [204, 204, 255]


@pytest.mark.parametrize(("rotation", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_video_is_turned_upright(rotation, corner):
    clip = decoded({"v": video_file(counting(2), rotation=rotation, qp=5)}, decode={"v": "video"})["v"]
    assert clip.shape[2:] == ((48, 64) if rotation == 180 else (64, 48))
    assert clip[0, 0][corner] > 200


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("resize", [None, 24])
@pytest.mark.parametrize("first", ["v", "png"])
def test_pixels_are_made_square_in_a_video_and_its_mask(rotation, resize, first):
    frame = np.zeros((48, 32, 3), np.uint8)
    frame[12:36, 8:24] = 255  # a square, in pixels that are one and a half times as wide as high
    files = {"v": video_of([frame], rotation=rotation, sample_aspect_ratio=Fraction(3, 2))}
    files["png"] = saved(frame[..., 0] // 255)
    kinds = {"v": "video", "png": {"mask": {"upright": False}}}
    got = decoded(files, decode={first: kinds[first], **kinds}, resize=resize)
    side = resize or 48
    square = np.pad(np.ones((side // 2, side // 2), bool), side // 4)
    np.testing.assert_array_equal(got["v"][0, 0] > 128, square)
    np.testing.assert_array_equal(got["png"], square)


def test_pixels_that_are_all_but_square_keep_the_stored_size():
    frame = np.zeros((16, 854, 3), np.uint8)
    assert clip_of(video_of([frame], sample_aspect_ratio=Fraction(1280, 1281))).shape == (1, 3, 16, 854)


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


@pytest.mark.parametrize("name", ["mkv", "avi"])
def test_videos_that_know_their_length_are_damage_when_cut(name):
    data = VIDEOS[name]()
    with pytest.raises(shardmix.DataError, match="cut off"):
        clip_of(data[: len(data) * 3 // 4])


def test_a_frame_that_decodes_only_in_part_is_damage():
    def with_first_cut_short(packets):
        short = av.Packet(bytes(packets[0])[: packets[0].size // 2])
        for name in ("stream", "time_base", "pts", "dts", "is_keyframe"):
            setattr(short, name, getattr(packets[0], name))
        return [short, *packets[1:]]

    noise = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    with pytest.raises(shardmix.DataError, match="only in part"):
        clip_of(video_of(noise, "avi", "mpeg4", edit=with_first_cut_short))


@pytest.mark.parametrize("decode", [sound, clip_of])
def test_videos_that_were_joined_with_their_own_time_stamps_are_refused(decode):
    with pytest.raises(shardmix.DataError, match="time stamps start again"):
        decode(flash_and_click("mpegts", "aac", 0, 0) * 2)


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
