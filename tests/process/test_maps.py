"""Arrays as pictures: their axes, the kinds `flow`, `normals` and `array`, `read`, and lists of files."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from tests.support.pictures import as_stored, batch_of, decoded, mix_of, npy, pasted, saved

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::shardmix.ShardmixWarning")]

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
JPEG = saved(PIXELS, "JPEG")
PLACES = np.arange(12 * 16, dtype=np.float32).reshape(12, 16)


@pytest.mark.parametrize("channels", [0, 1, 5, 16])
@pytest.mark.parametrize("scale", [1, 2])
def test_the_photo_settles_the_axes(channels, scale):
    first = np.tile(PLACES.repeat(scale, 0).repeat(scale, 1), (channels, 1, 1))
    for stored in (first, first.transpose(1, 2, 0)):
        options = {"axes": "chw" if stored is first else "hwc"} if (channels, scale) == (16, 1) else {}
        kinds = {"jpg": "rgb", "npy": {"depth": options}}
        values = decoded({"jpg": JPEG, "npy": npy(stored)}, decode=kinds, resize=(12, 16), flip=1)["npy"]
        assert values.tolist() == [PLACES[:, ::-1].tolist()] * channels


def test_axes_that_nothing_settles_are_refused_when_the_mix_is_built(tmp_path):
    samples = [{"npy": npy(np.stack([PLACES] * 7))}]
    with pytest.raises(shardmix.ConfigError, match="which of its axes") as refusal:
        mix_of(tmp_path, samples, decode={"npy": "depth"})
    assert batch_of(tmp_path, samples, decode=pasted(refusal))["npy"].shape == (1, 7, 12, 16)
    assert batch_of(tmp_path, samples, decode=pasted(refusal, "chw", "hwc"))["npy"].shape == (1, 16, 7, 12)


@pytest.mark.parametrize(("channels", "likely"), [(2, "flow"), (3, "normals")])
def test_channels_that_may_be_vectors_are_not_flipped_as_depth(tmp_path, channels, likely):
    samples = [{"npy": npy(np.ones((12, 16, channels)))}]
    with pytest.raises(shardmix.ConfigError, match="may be vectors") as refusal:
        mix_of(tmp_path, samples, decode={"npy": "depth"}, flip=0.5)
    assert pasted(refusal) == {"npy": likely}
    assert batch_of(tmp_path, samples, decode={"npy": {"depth": {"axes": "hwc"}}}, flip=1)["npy"].min() == 1


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("flip", [0, 1])
def test_vectors_still_point_from_one_mark_to_the_other(turn, flip):
    marks = np.zeros((12, 16), np.uint8)
    marks[2, 3], marks[5, 10] = 1, 2
    marks = as_stored(marks, turn)
    down, right = np.argwhere(marks == 2)[0] - np.argwhere(marks == 1)[0]
    files = {
        "png": saved(marks, turn=turn),
        "flow.npy": npy(np.tile(np.float32([right, down]), (*marks.shape, 1))),
        "normals.npy": npy(np.tile(np.float32([right, down, 1])[:, None, None], marks.shape)),
    }
    kinds = {"png": "mask", "flow.npy": {"flow": {"upright": False}}, "normals.npy": {"normals": {"upright": False}}}
    values = decoded(files, decode=kinds, resize=(24, 32), flip=flip)
    down, right = np.argwhere(values["png"] == 2)[0] - np.argwhere(values["png"] == 1)[0]
    assert values["flow.npy"][:, 0, 0].tolist() == [right, down]
    assert values["normals.npy"][:, 0, 0].tolist() == [right / 2, down / 2, 1]


def test_flow_from_a_flo_file_and_normals_from_an_image():
    flo = b"PIEH" + np.int32([16, 12]).tobytes() + np.tile(np.float32([4, 2]), 12 * 16).tobytes()
    files = {"flo": flo, "png": saved(np.tile(np.uint8([255, 0, 255]), (12, 16, 1)))}
    values = decoded(files, decode={"flo": "flow", "png": "normals"}, resize=(6, 8), flip=1)
    assert (values["flo"][:, 0, 0].tolist(), values["png"][:, 0, 0].tolist()) == ([-2, 1], [-1, -1, 1])


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def read_raw(data):
    return np.frombuffer(data, np.float32).reshape(12, 16)


LEFT_BEHIND = {
    "npy": (npy(PLACES), "auto"),
    "half.npy": (npy(PLACES.repeat(2, 0).repeat(2, 1)[None]), "auto"),
    "npz": (npz(depth=PLACES), "auto"),
    "json": (json.dumps(PLACES.tolist()).encode(), "auto"),
    "raw": (PLACES.tobytes(), read_raw),
}


@pytest.mark.parametrize("name", LEFT_BEHIND)
def test_an_array_of_the_photos_shape_is_refused_and_the_line_makes_it_follow(tmp_path, name):
    data, kind = LEFT_BEHIND[name]
    samples, settings = [{"jpg": JPEG, name: data}], {"resize": 12, "flip": 1}
    with pytest.raises(shardmix.ConfigError, match="of a picture's shape") as refusal:
        batch_of(tmp_path, samples, decode={name: kind}, **settings)
    batch = batch_of(tmp_path, samples, decode=pasted(refusal), **settings)
    assert batch[name][0, 0].tolist() == PLACES[:, 2:14][:, ::-1].tolist()


def test_an_array_beside_a_photo_that_is_only_turned_is_refused(tmp_path):
    with pytest.raises(shardmix.ConfigError, match="of a picture's shape"):
        mix_of(tmp_path, [{"jpg": saved(PIXELS, "JPEG", 6), "npy": npy(PLACES)}], decode=True)


def test_the_kind_array_is_never_touched(tmp_path):
    files = {"jpg": JPEG, "npy": npy(PLACES), "npz": npz(a=PLACES, b=PLACES), "png": saved(PLACES.astype(np.uint16))}
    kinds = {"*": "array", "jpg": "rgb", "raw": {"array": {"read": read_raw}}}
    batch = batch_of(tmp_path, [files | {"raw": PLACES.tobytes()}], decode=kinds, resize=4, flip=1)
    for values in (batch["npy"][0], batch["npz"][0]["b"], batch["png"][0], batch["raw"][0]):
        assert values.tolist() == PLACES.tolist()


@pytest.mark.parametrize(("stored", "shape"), [(PIXELS, (3, 12, 12)), (np.stack([PIXELS] * 2), (2, 3, 12, 12))])
def test_an_array_alone_is_resized_as_the_line_says(tmp_path, stored, shape):
    with pytest.raises(shardmix.ConfigError, match="resize") as refusal:
        mix_of(tmp_path, [{"npy": npy(stored)}], decode=True, resize=12)
    [pixels] = batch_of(tmp_path, [{"npy": npy(stored)}], decode=pasted(refusal), resize=12)["npy"]
    assert pixels.shape == shape
    assert pixels.reshape(-1, 3, 12, 12)[0].tolist() == PIXELS[:, 2:14].transpose(2, 0, 1).tolist()


def rows_of(folder, settings, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet")
    return shardmix.Mixer({"d": folder / "a.parquet"}, 2, stop="total", shuffle=False, **settings)


@pytest.mark.parametrize(
    "column",
    [[PLACES.tolist()] * 2, pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([PLACES] * 2))],
    ids=["nested lists", "tensors"],
)
def test_maps_in_parquet_follow_their_photos(tmp_path, column):
    with pytest.raises(shardmix.ConfigError, match="'far' has an array") as refusal:
        rows_of(tmp_path, {"flip": 1}, image=[JPEG] * 2, far=column)
    [batch] = rows_of(tmp_path, {"flip": 1, "decode": pasted(refusal)}, image=[JPEG] * 2, far=column)
    assert batch["far"][1, 0].tolist() == PLACES[:, ::-1].tolist()


@pytest.mark.parametrize("decode", [{"masks": "mask"}, {"images": "rgb", "masks": "mask"}])
def test_a_list_of_files_decodes_to_a_list(tmp_path, decode):
    ids = PLACES.astype(np.uint8)
    photos = [saved(np.dstack([ids] * 3)), None, saved(np.dstack([ids.T] * 3))]
    images = [[photo and {"bytes": photo, "path": None} for photo in photos], []]
    masks = [[saved(ids), None, saved(ids.T)], []]
    [batch] = rows_of(tmp_path, {"decode": decode, "resize": 12, "flip": 1}, images=images, masks=masks)
    (wide, null, tall), none = batch["images"]
    assert (null, none, batch["masks"][1]) == (None, [], [])
    assert wide[0].tolist() == batch["masks"][0][0].tolist() == ids[:, 2:14][:, ::-1].tolist()
    assert tall[0].tolist() == batch["masks"][0][2].tolist() == ids.T[2:14, ::-1].tolist()
