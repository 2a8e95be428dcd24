"""Writes token files in the layouts of the tools that make them. Each writer returns its path."""

import gzip
import struct
from pathlib import Path

import numpy as np

from tests.support.tokens import END, ids_of

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def documents(count, first=0, mean=12):
    """The ids of some documents, each with the end token of `tests.support.tokens`."""
    return [[*ids_of(number, mean), END] for number in range(first, first + count)]


def masks_of(docs):
    """A mask for each document, which trains on its second half."""
    return [[position >= len(doc) // 2 for position in range(len(doc))] for doc in docs]


def flat(docs, dtype):
    return np.concatenate([np.empty(0, dtype), *(np.asarray(doc, dtype) for doc in docs)])


def _ends(docs):
    return np.cumsum([len(doc) for doc in docs], dtype=np.int64)


def _path(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def megatron_index(lengths, dtype="uint16", first_sequences=None, offsets=None):
    """The bytes of an .idx. By default each sequence is a document, and they follow each other."""
    lengths = np.asarray(lengths, np.int64)
    if first_sequences is None:
        first_sequences = np.arange(len(lengths) + 1)
    if offsets is None:
        offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(first_sequences))
    arrays = lengths.astype("<i4"), np.asarray(offsets, "<i8"), np.asarray(first_sequences, "<i8")
    return header + b"".join(array.tobytes() for array in arrays)


def write_megatron(prefix, docs, dtype="uint16", sequence_tokens=None):
    """Write PREFIX.bin and PREFIX.idx, and return the latter. Documents may be cut into sequences."""
    lengths, first_sequences = [], [0]
    for doc in docs:
        step = sequence_tokens or max(1, len(doc))
        lengths += [min(step, len(doc) - start) for start in range(0, len(doc), step)]
        first_sequences.append(len(lengths))
    flat(docs, dtype).tofile(_path(f"{prefix}.bin"))
    index = Path(f"{prefix}.idx")
    index.write_bytes(megatron_index(lengths, dtype, first_sequences))
    return index


def write_bare(path, docs, dtype="uint16"):
    """nanoGPT's layout."""
    flat(docs, dtype).tofile(_path(path))
    return Path(path)


def write_olmo(path, docs, dtype="uint32", masks=None):
    """A bare .npy with its .csv.gz. With `masks`, its name must have token_ids."""
    path = write_bare(path, docs, dtype)
    ends = _ends(docs).tolist()
    lines = [f'{start},{end},doc-{start},"a, b.jsonl",1\n' for start, end in zip([0, *ends], ends)]
    path.with_suffix(".csv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    if masks is not None:
        assert "token_ids" in path.name
        write_bare(path.with_name(path.name.replace("token_ids", "labels_mask")), masks, bool)
    return path


def write_datatrove(path, docs, dtype="uint16", masks=None):
    """A .ds with its .ds.index and .ds.metadata, and perhaps its .ds.loss."""
    path = write_bare(path, docs, dtype)
    _ends(docs).astype("<u8").tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text(f"words|{np.dtype(dtype).itemsize}\n{sum(map(len, docs))}\n")
    if masks is not None:
        write_bare(f"{path}.loss", masks, bool)
    return path


def write_llmc(path, docs, dtype="uint16"):
    ids = flat(docs, dtype)
    header = np.zeros(256, "<i4")
    header[:3] = (*{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(ids))
    _path(path).write_bytes(header.tobytes() + ids.tobytes())
    return Path(path)


def write_npy(path, docs, dtype="uint16"):
    """A real .npy of one dimension, as build-nanogpt writes it."""
    np.save(_path(path), flat(docs, dtype))
    return Path(path)


# By layout: its writer, a file's name, and the settings that a subset needs beside `shards`.
LAYOUTS = {
    "megatron": (write_megatron, "part_{}_text_document", {}),
    "olmo": (write_olmo, "token_ids_part_{}.npy", {"format": "tokens", "dtype": "uint32"}),
    "datatrove": (write_datatrove, "{}_shuffled.ds", {"format": "tokens", "dtype": "uint16"}),
    "nanogpt": (write_bare, "part_{}.bin", {"format": "tokens", "dtype": "uint16"}),
    "llm.c": (write_llmc, "part_{}.bin", {"format": "tokens"}),
    "npy": (write_npy, "part_{}.npy", {"format": "tokens"}),
}
WITH_DOCUMENTS = ("megatron", "olmo", "datatrove")


def write_subset(folder, layout, docs_of_files, **options):
    """Write a file for each list of documents, and return the settings of a subset of them."""
    write, name, settings = LAYOUTS[layout]
    for number, docs in enumerate(docs_of_files):
        write(Path(folder) / name.format(f"{number:04}"), docs, **options)
    return {"shards": str(folder), **settings}
