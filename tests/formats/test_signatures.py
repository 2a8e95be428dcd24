"""An intact file of another kind is called what it is, or else no shard. It is never called damaged."""

import io
import json
import struct

import numpy as np
import pytest
import torch

import shardmix
from shardmix.formats.signatures import another_format
from tests.support.data import everything, image_bytes, tar_bytes


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


HEADER = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
KINDS = {
    "safetensors": struct.pack("<Q", len(HEADER)) + HEADER + b"\1",
    "TFRecord": bytes.fromhex("0000000000000000 29039807 d8ea82a2"),  # one empty record
    "torch.save": written(lambda file: torch.save([1], file)),
    "npz": written(lambda file: np.savez(file, a=[1])),
    "Megatron": b"MMIDIDX\0\0" + bytes(25),
    "one picture": image_bytes(4, 4),
    "XML document": b'<?xml version="1.0"?>\n<mediawiki>',
    "CSV": b'id,"long text",page count\n1,a,2\n',
    "bare token ids": np.arange(1, 2000, dtype=np.uint16).tobytes(),
}


@pytest.mark.parametrize("expected", ["tar", "parquet", "jsonl"])
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_are_named(kind, expected):
    assert kind in another_format(KINDS[kind][:512], expected)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.int64])
def test_token_ids_get_no_other_name_whichever_comes_first(dtype):
    tokens = np.random.default_rng(0).integers(0, 50257, 256).astype(dtype)
    for tokens[0] in range(1300):
        assert "it is not a tar" in another_format(tokens.tobytes()[:512], "tar")


def test_a_damaged_or_cut_tar_is_no_other_kind():
    header = tar_bytes([("a.txt", b"a")])[1024:1536]
    for head in (header[:3], header[:103], header[:200], b"\xff" * 9 + header[9:], header[:257] + bytes(255)):
        assert another_format(head, "tar") is None


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("llava.data", json.dumps([{"id": 1, "url": "1.jpg", "conversations": []}]), "JSON array.*set format: jsonl"),
        ("coco.json", json.dumps({"info": {}, "images": []}), "one JSON document, an object"),
        ("corpus.txt", "Call me {Ishmael.\nSome years ago\n", "plain text"),
        ("corpus", "Call me Ishmael, or else\nSome years ago\n", "it is text, and not a tar"),
        ("mask.bin", "\0" * 600 + "\1" * 600, "begins with 600 zeros, and is not a tar"),
    ],
)
def test_a_mix_says_what_the_file_is(tmp_path, name, data, words):
    (tmp_path / name).write_text(data)
    with pytest.raises(shardmix.DataError, match=words) as refusal:
        everything(tmp_path / name)
    assert "corrupt" not in str(refusal.value)
