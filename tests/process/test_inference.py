"""`auto` infers each field's kind, and `audio` its rate, from a subset's first samples."""

import io
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import shardmix
from tests.support.pictures import batch_of, mix_of, npy, pasted, saved, shard_of
from tests.support.server import Server

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::shardmix.ShardmixWarning")]

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
IDS = (np.arange(24 * 32).reshape(24, 32) // 200).astype(np.uint8)
JPEG, PNG, MASK = saved(NOISE, "JPEG"), saved(NOISE), saved(IDS)
DEPTH = saved(np.full((24, 32), 1234, np.uint16))
PALETTE = saved(Image.fromarray(IDS * 60).convert("RGB").quantize(4))
ANIMATED = saved(NOISE, "GIF", save_all=True, append_images=[Image.fromarray(~NOISE)])
LATE = 20  # samples, more than are looked at


def kinds_of(mix):
    return {row["name"]: row["kinds"] for row in mix.plan()["subsets"]}


@pytest.mark.parametrize("settings", [{"decode": True}, {"resize": 8}, {"flip": 1}])
def test_depth_keeps_its_values_and_the_plan_shows_the_kinds(tmp_path, settings):
    near = saved(np.full((24, 32), 200, np.uint8))  # as an optimiser saves small values
    mix = mix_of(tmp_path, [{"jpg": JPEG, "depth.png": depth} for depth in (near, DEPTH)], **settings)
    assert kinds_of(mix) == {"d": {"depth.png": "depth", "jpg": "rgb"}}
    assert "Kinds in d: {depth.png: depth, jpg: rgb}." in repr(mix.plan())
    depth = next(iter(mix))["depth.png"]
    assert (depth.dtype, depth[:, 0, 0, 0].tolist()) == (torch.float32, [200, 1234])


ODD = {
    "16 bits": DEPTH,
    "floats": saved(IDS / np.float32(4), "TIFF"),
    "CMYK": saved(Image.fromarray(NOISE).convert("CMYK"), "JPEG"),
    "animated": ANIMATED,
    "transparent": saved(np.dstack([NOISE, IDS])),
    "palette": PALETTE,
    "few values": MASK,
}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("place", [0, LATE])
def test_one_odd_picture_among_photos_needs_no_setting(tmp_path, odd, place):
    samples = [{"a.png": PNG, "b.jpg": JPEG}] * LATE
    samples.insert(place, {"a.png": ODD[odd], "b.jpg": JPEG})
    photos = batch_of(tmp_path, samples, resize=8)["a.png"]
    assert (photos.dtype, photos.shape) == (torch.uint8, (LATE + 1, 3, 8, 8))


@pytest.mark.parametrize("place", [0, LATE])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ({"jpg": JPEG}, {"png": DEPTH}),
        ({"jpg": JPEG}, {"gif": ANIMATED}),
        ({"0.jpg": JPEG}, {"0.jpg": JPEG, "1.png": MASK}),
    ],
)
def test_the_odd_picture_may_have_another_extension_or_number(tmp_path, usual, odd, place):
    samples = [usual] * LATE
    samples.insert(place, odd)
    field = list(odd)[-1]
    picture = list(mix_of(tmp_path, samples, resize=8).samples())[place][field]
    assert (picture.dtype, picture.shape) == (torch.uint8, (3, 8, 8))
    assert field != "png" or picture.unique().tolist() == [1234 >> 8]


def test_a_rare_png_beside_a_jpeg_is_no_stand_in(tmp_path):
    with pytest.raises(shardmix.ConfigError, match="png: mask"):
        mix_of(tmp_path, [{"jpg": JPEG, "png": MASK}] + [{"jpg": JPEG}] * 7, resize=8)


def test_photos_of_different_scenes_each_go_by_their_own_turn(tmp_path):
    first = {"left.png": PNG, "right.png": saved(NOISE[:, :24])}
    late = {"left.png": saved(NOISE[::-1, ::-1], turn=3), "right.png": PNG}
    sample = list(mix_of(tmp_path, [first] * LATE + [late], decode=True).samples())[-1]
    assert sample["left.png"].tolist() == sample["right.png"].tolist() == NOISE.transpose(2, 0, 1).tolist()


def test_the_line_for_a_mask_leaves_the_crop_in_the_photos_pixels(tmp_path):
    samples = [{"jpg": JPEG, "seg.png": saved(IDS[::2, ::2])}]
    with pytest.raises(shardmix.ConfigError) as refusal:
        mix_of(tmp_path, samples, resize=8)
    batch = batch_of(tmp_path, samples, resize=8, decode=pasted(refusal))
    assert (batch["__original_size__"].tolist(), batch["__crop__"].tolist()) == ([[24, 32]], [[0, 4, 24, 24]])


@pytest.mark.parametrize("data", [MASK, PALETTE, saved(IDS > 1)], ids=["grey", "palette", "1 bit"])
def test_a_lone_picture_of_few_values_is_a_photo(tmp_path, data):
    assert batch_of(tmp_path, [{"png": data, "cls": b"1"}] * 2, decode=True, resize=8)["png"].shape == (2, 3, 8, 8)


def test_embeddings_and_cameras_beside_photos_need_no_setting(tmp_path):
    sizes = [(24, 32)] * LATE + [(16, 64), (8, 32), (3, 3)]  # the late ones fit an array by chance
    arrays = {"k.npy": npy(np.eye(3)), "clip.npy": npy(np.ones(768)), "t5.npy": npy(np.ones((8, 32)))}
    samples = [{"jpg": saved(np.zeros(size, np.uint8), "JPEG")} | arrays for size in sizes]
    for number, sample in enumerate(samples):
        sample["json"] = b"[]" if number != LATE else str([[1] * 32] * 8).encode()
        sample["words.npy"] = npy(np.ones((10 + number % 2 * 2, 48)))
    batch = batch_of(tmp_path, samples, decode=True, resize=8, flip=0.5, pad=True)
    assert [batch[name].shape[1:] for name in arrays] == [(3, 3), (768,), (8, 32)]


def test_a_late_count_of_people_or_tokens_may_fit_the_photo_by_chance(tmp_path):
    def sample(people, tokens):
        return {"jpg": JPEG, "joints.npy": npy(np.ones((people, 17, 3))), "words.npy": npy(np.ones((tokens, 32)))}

    samples = [sample(2, 3 + number % 2) for number in range(LATE)] + [sample(13, 24)]
    batch = batch_of(tmp_path, samples, decode=True, resize=8, pad=True)
    assert (batch["joints.npy"].shape[1:], batch["words.npy"].shape[1:]) == ((13, 17, 3), (24, 32))


def test_embeddings_without_a_picture_need_no_setting_and_no_line_scales_a_spectrogram(tmp_path):
    assert batch_of(tmp_path, [{"npy": npy(np.ones((8, 64)))}], decode=True, resize=8)["npy"].shape == (1, 8, 64)
    for field, kind in {"mel.npy": "array", "depth.npy": "depth"}.items():
        with pytest.raises(shardmix.ConfigError) as refusal:
            mix_of(tmp_path, [{field: npy(np.ones((16, 20)))}], decode=True, resize=8)
        assert pasted(refusal)[field] == kind


@pytest.mark.parametrize(("field", "shape"), [("npy", (64, 64)), ("depth.npy", (9, 16))])
def test_a_map_of_another_aspect_is_not_left_behind(tmp_path, field, shape):
    values = np.arange(shape[0] * shape[1], dtype=np.float32).reshape(shape)
    samples = [{"jpg": JPEG, field: npy(values)}]
    with pytest.raises(shardmix.ConfigError) as refusal:
        mix_of(tmp_path, samples, decode=True, flip=1)
    assert batch_of(tmp_path, samples, decode=pasted(refusal), flip=1)[field][0, 0].tolist() == values[:, ::-1].tolist()


@pytest.mark.parametrize(
    ("files", "settings", "kinds"),
    [
        ({"seg.png": MASK}, {"resize": 8}, {"seg.png": "mask"}),
        ({"seg.png": saved(NOISE[..., 0] % 150)}, {"resize": 8}, {"seg.png": "mask"}),
        ({"seg.png": PALETTE}, {"decode": True}, {"*": "auto", "seg.png": "mask"}),
        ({"seg.png": saved(np.dstack([IDS] * 3))}, {"flip": 0.5}, {"seg.png": "mask"}),
        ({"seg.png": saved(np.dstack([IDS, IDS * 2, IDS]))}, {"flip": 0.5}, {"seg.png": {"depth": {"axes": "hwc"}}}),
        ({"png": MASK, "npy": npy(IDS / 2)}, {"decode": ["npy"], "resize": 8}, {"npy": "depth", "png": "mask"}),
        ({"gif": ANIMATED}, {"decode": True}, {"*": "auto", "gif": "video"}),
    ],
)
def test_what_the_first_samples_leave_open_is_refused_with_a_line_that_works(tmp_path, files, settings, kinds):
    samples = [{"jpg": JPEG} | files] * 2
    with pytest.raises(shardmix.ConfigError, match="subset 'd': the field") as refusal:
        mix_of(tmp_path, samples, **settings)
    assert pasted(refusal) == kinds
    batch_of(tmp_path, samples, **settings | {"decode": pasted(refusal)})


@pytest.mark.parametrize(
    ("first", "late", "kind"),
    [
        ({}, {"seg.png": MASK}, "mask"),
        ({}, {"depth.png": DEPTH}, "depth"),
        ({}, {"npy": npy(IDS / 2)}, "depth"),
        ({"seg.png": saved(NOISE * 0)}, {"seg.png": MASK}, "mask"),
        ({"depth.png": saved(NOISE[..., 0])}, {"depth.png": DEPTH}, "depth"),
        ({"depth.png": DEPTH}, {"depth.png": PNG}, "rgb"),
        ({"npy": npy(np.zeros((1, 1)))}, {"npy": npy(IDS / 2)}, "depth"),
    ],
)
def test_what_shows_only_later_is_an_error_even_under_substitute(tmp_path, first, late, kind):
    samples = [{"jpg": JPEG} | first] * LATE + [{"jpg": JPEG} | late]
    mix = mix_of(tmp_path, samples, decode=True, resize=8, on_error="substitute")
    with pytest.raises(shardmix.ConfigError, match=f"sample '{LATE:03}'") as refusal:
        list(mix)
    assert pasted(refusal) == {"*": "auto", **dict.fromkeys(late, kind)}


def test_one_late_mask_of_another_aspect_can_be_substituted(tmp_path):
    samples = [{"jpg": JPEG, "png": MASK}] * LATE + [{"jpg": JPEG, "png": saved(IDS[:, :24])}]
    settings = {"decode": {"png": "mask"}, "resize": 8}
    with pytest.raises(shardmix.ConfigError, match="stretched: true"):
        list(mix_of(tmp_path, samples, **settings))
    with pytest.warns(shardmix.ShardmixWarning, match="stretched: true"):
        [batch] = mix_of(tmp_path, samples, on_error="substitute", **settings)
    assert batch["__substituted__"].tolist() == [False] * LATE + [True]


def test_photos_of_one_stored_size_say_why_they_cannot_be_stacked(tmp_path):
    with pytest.raises(shardmix.DataError, match=r"EXIF orientation .* Set resize"):
        list(mix_of(tmp_path, [{"jpg": JPEG}, {"jpg": saved(NOISE, "JPEG", turn=6)}], decode=True))


def test_each_subset_has_its_own_kinds_also_in_workers_and_when_it_gets_weight_later(tmp_path):
    subsets = {
        "photos": {"shards": shard_of(tmp_path, [{"png": PNG}] * 2, "a.tar"), "weight": 1},
        "depth": {"shards": shard_of(tmp_path, [{"png": DEPTH}] * 2, "b.tar"), "weight": 0},
        "masks": {"shards": shard_of(tmp_path, [{"jpg": JPEG, "png": MASK}], "c.tar"), "weight": 0},
    }
    mix = shardmix.Mixer(subsets, 2, batching="per_subset", resize=8)
    loader = torch.utils.data.DataLoader(mix, batch_size=None, num_workers=1, persistent_workers=True)
    assert [batch["png"].dtype for batch in loader] == [torch.uint8]
    with pytest.raises(shardmix.ConfigError, match="png: mask"):
        mix.set_weights({"masks": 1})
    mix.set_weights({"photos": 0, "depth": 1})
    assert [batch["png"].unique().tolist() for batch in loader] == [[1234]]
    assert kinds_of(mix) == {"depth": {"png": "depth"}}


def test_a_field_has_one_kind_in_a_batch(tmp_path):
    subsets = {
        name: shard_of(tmp_path, [{"png": data}], f"{name}.tar") for name, data in {"a": PNG, "b": DEPTH}.items()
    }
    with pytest.raises(shardmix.ConfigError, match="rgb and depth in one batch") as refusal:
        shardmix.Mixer(subsets, 2, decode=True)
    assert next(iter(shardmix.Mixer(subsets, 2, decode=pasted(refusal))))["png"].shape == (2, 3, 24, 32)


def test_a_remote_subset_costs_only_a_few_samples_and_only_under_auto(tmp_path, monkeypatch):
    photo = JPEG + bytes(2**16)
    shard_of(tmp_path, [{"jpg": photo, "cls": b"1"}] * 64)

    def cost(server, **settings):
        server.forget()
        subset = shardmix.Subset(f"{server.url}/d.tar", samples_per_shard=64, access="sequential")
        mix = shardmix.Mixer({"d": subset}, **settings)
        return server.bytes_sent(".tar") / len(photo), mix

    with Server(tmp_path).running() as server:
        by_names, _ = cost(server, decode={"cls": "bytes"})
        assert cost(server, decode={"jpg": "rgb", "cls": "auto"}, fields=["jpg", "cls"], resize=8)[0] <= by_names
        assert cost(server, decode={"jpg": "rgb"}, resize=8)[0] <= by_names
        samples, mix = cost(server, decode=True)
        assert (samples - by_names < 10, kinds_of(mix)) == (True, {"d": {"jpg": "rgb"}})
        monkeypatch.setattr("shardmix.report.field_kinds._COSTLY_BYTES", 4 * len(photo))
        with pytest.raises(shardmix.ShardmixWarning, match="inferring the kinds") as warning:
            cost(server, decode=True)
        assert pasted(warning) == {"*": "auto", "jpg": "rgb"}


@pytest.mark.parametrize("step", [1, -1], ids=["same order", "other order"])
def test_the_fields_of_a_join_are_inferred_beside_the_subsets_own(tmp_path, step):
    photos = shard_of(tmp_path, [{"jpg": JPEG}] * 40, "a.tar")
    keys = [f"{number:03}" for number in range(40)][::step]
    pq.write_table(pa.table({"id": keys, "far": [DEPTH] * 40, "seg": [MASK] * 40}), tmp_path / "b.parquet")
    subset = shardmix.Subset(photos, join={"more": {"shards": tmp_path / "b.parquet", "key": "id"}})
    with pytest.raises(shardmix.ConfigError) as refusal:
        shardmix.Mixer({"d": subset}, resize=8)
    assert pasted(refusal) == {"more.seg": "mask"}
    batch = next(iter(shardmix.Mixer({"d": subset}, 2, resize=8, decode=pasted(refusal))))
    assert batch["more.far"].unique().tolist() == [1234]


def test_the_first_samples_are_those_that_are_selected_and_whole(tmp_path):
    samples = [{"png": PNG, "cls": b"0"}] * LATE + [{"png": b"junk", "cls": b"1"}, {"png": DEPTH, "cls": b"1"}]
    subset = shardmix.Subset(shard_of(tmp_path, samples), where={"cls": 1})
    assert kinds_of(shardmix.Mixer({"d": subset}, decode=True)) == {"d": {"png": "depth"}}


def second_of_sound(rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(2 * rate))
    return {"wav": file.getvalue()}


def test_a_late_file_of_another_rate_is_resampled_to_the_inferred_one(tmp_path):
    mix = mix_of(tmp_path, [second_of_sound(800)] * LATE + [second_of_sound(1600)], decode={"wav": "audio"})
    assert kinds_of(mix) == {"d": {"wav": "{audio: {rate: 800}}"}}
    assert next(iter(mix))["wav"].shape == (LATE + 1, 800)


def test_a_column_of_sound_may_start_with_nulls(tmp_path):
    pq.write_table(pa.table({"audio": [None] * LATE + [second_of_sound(800)["wav"]]}), tmp_path / "a.parquet")
    mix = shardmix.Mixer({"d": tmp_path / "a.parquet"}, decode={"audio": "audio"}, shuffle=False)
    assert list(mix.samples())[-1]["audio"].shape == (800,)


def test_first_samples_of_several_rates_are_refused(tmp_path):
    samples = list(map(second_of_sound, [800, 1600, 1600]))
    with pytest.raises(shardmix.ConfigError, match="sample rates 800, 1600") as refusal:
        mix_of(tmp_path, samples, decode={"wav": {"audio": {"mono": False}}})
    assert batch_of(tmp_path, samples, decode=pasted(refusal))["wav"].shape == (3, 1600, 1)


@pytest.mark.parametrize("asked", [None, {"wav": {"audio": {"rate": 1600}}}])
def test_subsets_of_several_rates_cannot_share_batches(tmp_path, asked):
    low, high = (shard_of(tmp_path, [second_of_sound(rate)], f"{rate}.tar") for rate in (800, 1600))
    subsets = {"low": low, "high": shardmix.Subset(high, decode=asked)}
    with pytest.raises(shardmix.ConfigError, match="800 in subset 'low', 1600 in subset 'high'") as refusal:
        shardmix.Mixer(subsets, 2, decode={"wav": "audio"})
    [batch] = shardmix.Mixer(subsets, 2, decode=pasted(refusal), stop="once")
    assert batch["wav"].shape == (2, 1600 if asked else 800)
    apart = shardmix.Mixer(subsets, 2, decode={"wav": "audio"}, batching="per_subset", stop="once")
    assert sorted(batch["wav"].shape[1] for batch in apart) == [800, 1600]
