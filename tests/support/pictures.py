"""Picture, audio and video files for tests, and short ways to decode them."""

import io
import struct
import zlib
from fractions import Fraction

import numpy as np
from PIL import Image

import shardmix
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.text import parse
from shardmix.process.kind_inferrer import FirstSample, KindInferrer
from shardmix.process.sample_decoder import SampleDecoder
from shardmix.read.fields import Column
from tests.support.data import tar_bytes

# How to store an upright picture, so that each EXIF orientation brings it back.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def saved(pixels, kind="PNG", turn=None, **options):
    if turn:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = turn
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def as_stored(pixels, turn):
    return np.asarray(Image.fromarray(pixels).transpose(STORED_AS[turn])) if turn in STORED_AS else pixels


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def png_chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def raw_png(rows, width, bits, colour_type):
    """A PNG of a kind that Pillow cannot write, from the bytes of its rows."""
    header = struct.pack(">IIBBBBB", width, len(rows), bits, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")


def video_file(frames, container="mp4", codec="libx264", fps=10, rotation=0, **options):
    import av

    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, fps, options={key: str(value) for key, value in options.items()})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = number, Fraction(1, fps)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def decoded(files, key=0, **settings):
    """One sample's values, without a mix. Its kinds are inferred from this sample alone."""
    config = checked(Settings, {"subsets": {"d": "d.tar"}, **settings})
    stored = {Column(name, name): data for name, data in files.items()}
    inferred = KindInferrer(config, "d").infer([FirstSample(stored, is_exact=False)])
    decoder = SampleDecoder(config, "d", inferred, evaluation=False)
    values, geometry = decoder.decode(stored, config.resize, key)
    return values | {"geometry": geometry}


def pasted(refusal, old="", new=""):
    """The setting in the line that a caught refusal ends with, perhaps with one word exchanged."""
    line = "decode: " + str(refusal.value).rpartition("decode: ")[2].replace(old, new)
    return parse(line.encode(), ".yaml")["decode"]


def shard_of(folder, samples, name="d.tar"):
    members = [(f"{key:03}.{field}", data) for key, files in enumerate(samples) for field, data in files.items()]
    (folder / name).write_bytes(tar_bytes(members))
    return str(folder / name)


def mix_of(folder, samples, **settings):
    usual = {"batch_size": len(samples), "stop": "total", "shuffle": False}
    return shardmix.Mixer({"d": shard_of(folder, samples)}, **usual | settings)


def batch_of(folder, samples, **settings):
    return next(iter(shardmix.Loader(mix_of(folder, samples, **settings))))
