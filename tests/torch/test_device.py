"""The Loader's `device` and `normalize`. torch's device meta stands in for a GPU."""

import collections
import contextlib
import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import torch

import shardmix
from shardmix import ConfigError, Loader
from shardmix.torch import device as device_module
from tests.support.data import write_subset
from tests.support.pictures import mix_of, npy, saved

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Pair = collections.namedtuple("Pair", "png other")


@dataclasses.dataclass(frozen=True)
class Frozen:
    png: torch.Tensor


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def photos(count=4):
    return [{"png": saved(noise(n, 24, 32, 3)), "cls": b"%d" % n} for n in range(count)]


def assert_normalized(floats, pixels, mean=MEAN, std=STD):
    assert pixels.dtype == torch.uint8
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (mean, std))
    torch.testing.assert_close(floats, (pixels / 255 - mean) / std, atol=1e-5, rtol=0)


def both(mix, normalize="imagenet", **options):
    return next(iter(Loader(mix, normalize=normalize, **options))), next(iter(mix))


@pytest.mark.parametrize("options", [{}, {"device": "cpu", "num_workers": 1}])
def test_only_photos_and_videos_are_normalized(tmp_path, options):
    others = {
        "seg.npy": npy(noise(1, 24, 32)),
        "depth.npy": npy(noise(2, 3, 24, 32)),
        "raw.npy": npy(noise(3, 3, 24, 32)),
        "clip.npy": npy(noise(4, 2, 24, 32, 3)),
    }
    decode = {"*": "auto", "seg.npy": "mask", "depth.npy": "depth", "raw.npy": "array", "clip.npy": "video"}
    mix = mix_of(tmp_path, [sample | others for sample in photos(3)], decode=decode)
    batch, plain = both(mix, **options)
    assert list(batch) == list(plain) and batch["__key__"] == plain["__key__"]
    for name in ("png", "clip.npy"):
        assert_normalized(batch[name], plain[name])
    for name in ("seg.npy", "depth.npy", "raw.npy", "cls"):
        torch.testing.assert_close(batch[name], plain[name], atol=0, rtol=0)


def test_mean_and_std_of_ones_own_on_large_pictures(tmp_path):
    mix = mix_of(tmp_path, photos(3), resize=[200, 210])
    batch, plain = both(mix, {"mean": 0.5, "std": np.array([0.5, 0.25, 1])})
    assert_normalized(batch["png"], plain["png"], [0.5], [0.5, 0.25, 1])


def test_memory_is_used_again_only_when_no_part_of_its_batch_is_kept(tmp_path):
    mix = mix_of(tmp_path, photos(8), batch_size=1, resize=512)
    kept, addresses = {}, []
    for step, batch in enumerate(Loader(mix, normalize="imagenet")):
        addresses.append(batch["png"].data_ptr())
        if step < 3:
            kept[step] = batch["png"][0, :, :4] if step else batch["png"].numpy()[0, :, :4]
    assert len(set(addresses)) == 3 + 2
    for part, plain in zip(kept.values(), mix):
        assert_normalized(torch.as_tensor(part), plain["png"][0, :, :4])


def test_lists_of_pictures_and_missing_ones(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = saved(noise(0, 24, 32, 3))
    pq.write_table(
        pa.table({"all": [[file, file], [], [None, file]], "one": [file, None, file]}), tmp_path / "a.parquet"
    )
    batch, plain = both(shardmix.Mixer({"a": tmp_path / "a.parquet"}, 3, shuffle=False, resize=8))
    assert [len(each) for each in batch["all"]] == [2, 0, 2] and batch["all"][2][0] is batch["one"][1] is None
    assert_normalized(batch["all"][2][1], plain["all"][2][1])
    assert_normalized(batch["one"][0], plain["one"][0])


def test_a_name_that_is_a_photo_in_only_one_subset(tmp_path):
    shards = write_subset(tmp_path, "a", [2], lambda key, n: {"png": saved(noise(n, 8, 8, 3))})
    subsets = {kind: shardmix.Subset(shards, decode={"png": kind}) for kind in ("rgb", "depth")}
    mix = shardmix.Mixer(subsets, 2, batching="per_subset", stop="once")
    pairs = {
        batch["__subset__"][0]: (batch["png"], plain["png"])
        for batch, plain in zip(Loader(mix, normalize="imagenet"), list(mix))
    }
    assert_normalized(*pairs["rgb"])
    assert torch.equal(*pairs["depth"])


@pytest.mark.parametrize("fill", [None, 114])
def test_padding_stays_zero_unless_it_has_a_colour(tmp_path, fill):
    samples = [{"clip.npy": npy(noise(0, frames, 8, 8, 3))} for frames in (2, 5)]
    batch, plain = both(
        mix_of(tmp_path, samples, decode={"clip.npy": "video"}, pad={"clip.npy": fill} if fill else True)
    )
    assert batch["clip.npy_lengths"].tolist() == [2, 5]
    assert_normalized(batch["clip.npy"][0, :2], plain["clip.npy"][0, :2])
    assert_normalized(batch["clip.npy"][1], plain["clip.npy"][1])
    if fill:
        assert_normalized(batch["clip.npy"][0, 2:], torch.full((3, 3, 8, 8), fill, dtype=torch.uint8))
    else:
        assert not batch["clip.npy"][0, 2:].any()


def test_no_picture_is_cleared_by_sizes_that_are_not_of_its_padding(tmp_path):
    def mirrored(samples):
        batch = shardmix.collate(samples)
        return batch | {"png": batch["png"].flip(-1, -2)}

    shapes = [{"png": saved(noise(0, *shape, 3) | 1)} for shape in ((8, 16), (16, 8))]
    batch, plain = both(mix_of(tmp_path, shapes, resize={"short": 8}, pad=True, collate=mirrored))
    assert_normalized(batch["png"][0, :, 8:], plain["png"][0, :, 8:])

    black = [{"png": saved(np.zeros((8, 8, 3), np.uint8))}] * 2
    extents = {"png_sizes": np.array([2, 2]), "png_lengths": 1}
    batch, plain = both(mix_of(tmp_path, black, decode=True, pad=True, transform=lambda sample: sample | extents))
    assert_normalized(batch["png"], plain["png"])


def test_photos_are_found_after_a_transform_and_in_any_container(tmp_path):
    def collate(samples):
        pixels = shardmix.collate(samples)["png"]
        return [collections.UserDict(inputs={"png": pixels}), Pair(pixels, pixels), Frozen(pixels)]

    mix = mix_of(tmp_path, photos(), decode=True, transform=lambda s: {"png": 255 - s["png"][:, :5]}, collate=collate)
    (mapping, pair, frozen), plain = both(mix)
    assert type(mapping) is collections.UserDict
    for floats in (mapping["inputs"]["png"], pair.png, frozen.png):
        assert_normalized(floats, plain[1].png)
    assert torch.equal(pair.other, plain[1].png)
    mapping, pair, frozen = both(mix, device="meta")[0]
    assert mapping["inputs"]["png"].is_meta and pair.other.is_meta and frozen.png.is_meta
    assert (pair.png.dtype, pair.other.dtype) == (torch.float32, torch.uint8)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"transform": lambda sample: {"pixels": sample["png"]}}, "pixels"),
        ({"collate": lambda samples: (shardmix.collate(samples)["png"], [1, 2])}, 0),
    ],
)
def test_moved_photos_have_to_be_named(tmp_path, settings, key):
    mix = mix_of(tmp_path, photos(), decode=True, **settings)
    with pytest.raises(ConfigError, match=r"none of the fields 'png'.*fields"):
        both(mix)
    with pytest.raises(ConfigError, match="none of the fields 'pixel'"):
        both(mix, {"fields": "pixel"})
    batch, plain = both(mix, {"fields": [key]})
    assert_normalized(batch[key], plain[key])


@pytest.mark.parametrize(
    "change", [lambda p: p / 255, lambda p: p.permute(1, 2, 0), lambda p: p[:1], lambda p: object()]
)
def test_a_photo_of_another_form_is_refused_and_not_counted(tmp_path, change):
    loader = Loader(
        mix_of(tmp_path, photos(), decode=True, transform=lambda s: {"png": change(s["png"])}), normalize="imagenet"
    )
    before = loader.state_dict()
    with pytest.raises(ConfigError, match=r"needs uint8 .* the field 'png' is"):
        next(iter(loader))
    assert loader.state_dict() == before and loader.stats()["batches"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": "imagenet"}, "the mix decodes none"),
        ({"normalize": "clip"}, 'write "imagenet"'),
        ({"normalize": {"mean": 0.5}}, "normalize.std"),
        ({"normalize": {"mean": 0.5, "std": 0}}, "greater than 0"),
        ({"normalize": {"mean": [0, 0], "std": 1}}, "one number, or three"),
        ({"normalize": {"mean": 127.5, "std": 127.5}}, "Divide mean and std by 255"),
        ({"device": "gpu"}, "device"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_bad_options(subsets, options, message):
    with pytest.raises(ConfigError, match=message):
        Loader(shardmix.Mixer(subsets, 4), **options)


def steered_run(loader):
    """Return the keys and the state at each step of a run that is changed in every way."""
    steps = []

    def take(batches, count):
        for batch in itertools.islice(batches, count):
            steps.append((batch["__key__"], loader.state_dict(), loader.epoch))

    batches = iter(loader)
    take(batches, 2)
    loader.reweight({"a": 5})
    take(batches, 1)
    loader.skip(1)
    take(batches, 2)
    loader.load_state_dict(steps[1][1])
    take(batches, 1)
    take(loader, 2)
    batches = iter(loader)
    take(batches, len(loader) - 5)
    loader.reweight({"b": 9})  # the batch ahead is the epoch's last
    take(batches, 100)
    take(loader, 2)
    return steps, loader.progress(), loader.stats()["batches"], loader.stats()["samples"]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(("workers", "pins"), [(0, False), (0, True), (2, True)])
@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_the_batch_ahead_changes_no_position(tmp_path, workers, pins, access):
    subsets = {name: shardmix.Subset(write_subset(tmp_path, name, [10, 10]), access=access) for name in "ab"}
    mix = shardmix.Mixer(subsets, 4, stop={"steps": 12}, decode=True)
    options = {"num_workers": workers, "persistent_workers": bool(workers), "pin_memory": pins}
    assert steered_run(Loader(mix, device="meta", **options)) == steered_run(Loader(mix, **options))


def test_an_error_in_the_batch_ahead_waits_for_its_turn(tmp_path):
    made = []

    def collate(samples):
        made.append(samples[0]["cls"])
        if made[-1] == 2:
            raise KeyError("third")
        return shardmix.collate(samples)

    loader = Loader(mix_of(tmp_path, photos(5), batch_size=1, decode=True, collate=collate), device="meta")
    batches = iter(loader)
    assert next(batches)["png"].is_meta and made == [0, 1]
    next(batches)
    with pytest.raises(KeyError, match="third"):
        next(batches)
    assert loader.stats()["batches"] == 2

    loader.set_epoch(0)
    batches = iter(loader)
    next(batches), next(batches)
    loader.skip(1)  # the error was of a batch that is no longer wanted
    assert len(list(batches)) == 2


def test_a_copy_of_the_loader_keeps_both_options(tmp_path):
    loader = Loader(mix_of(tmp_path, photos(), decode=True), device="meta", normalize="imagenet")
    next(iter(loader))
    pixels = next(iter(pickle.loads(pickle.dumps(loader))))["png"]
    assert (pixels.device.type, pixels.dtype, pixels.shape) == ("meta", torch.float32, (4, 3, 24, 32))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_order_of_calls_to_cuda(tmp_path, monkeypatch):
    """With stand-ins for streams, this shows what is asked of CUDA, and not that a GPU does it."""
    calls = []
    events = itertools.count()

    class Stream:
        device = torch.device("meta")

        def record_event(self):
            calls.append(("event", number := next(events)))
            return number

        def wait_event(self, number):
            calls.append(("wait", self, number))

    @contextlib.contextmanager
    def copying_on(stream):
        yield
        calls.append(("copy", stream))

    side, callers = Stream(), Stream()
    monkeypatch.setattr(device_module, "_copy_stream", {1: side}.get)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "stream", copying_on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: callers)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: calls.append(("record", stream)))
    mix = mix_of(tmp_path, photos(2), batch_size=1, decode=["png"])
    loader = Loader(mix, device="cuda:1", normalize="imagenet")
    assert loader.pin_memory
    for batch in loader:
        calls.append(batch["png"].dtype)
    assert calls == [
        *[("copy", side), ("event", 0), ("copy", side), ("event", 1)],
        *[("wait", callers, 0), ("record", callers), torch.float32],
        *[("wait", callers, 1), ("record", callers), torch.float32],
    ]


def test_a_key_of_metadata_that_is_named_as_a_photo_stays_as_it_is(tmp_path):
    samples = [sample | {"json": b'{"image": {"id": 7, "size": [24, 32]}}'} for sample in photos()]
    normalized, plain = both(mix_of(tmp_path, samples, fields={"image": "png", "meta": "json"}, decode=True))
    assert_normalized(normalized["image"], plain["image"])
    assert normalized["meta"] == [{"image": {"id": 7, "size": [24, 32]}}] * 4
