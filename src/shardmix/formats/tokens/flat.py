"""Files that are one run of tokens: bare, or after the header of NumPy or llm.c.

OLMo, Dolma, datatrove and nanoGPT write bare ones. Companions may add documents and a mask.
"""

import struct

import numpy as np

from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats import compression
from shardmix.formats.columnar.ranges import COPY_AGAIN
from shardmix.formats.signatures import other_than_tokens
from shardmix.formats.tokens import names
from shardmix.formats.tokens.arrays import ArrayFile, StoredArray, array_in_npy, refuse_other_size
from shardmix.formats.tokens.documents import DocumentEnds, Stretches, refuse_other_total
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.listed import IndexPlaces, ListedDocuments
from shardmix.storage.base import Hidden, NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.npy import is_npy
from shardmix.util.text import printable

_LLMC_HEADER = struct.Struct("<iii")  # the magic, the version and the count
_LLMC_HEADER_BYTES = 2**10
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic and version
_LLMC_MAGICS = range(20240000, 20250000)  # All its files start with a date, also its weights.
_END = np.dtype("<i8")  # of a document in datatrove's index
_UPPER_HALVES = 5  # Those of uint32 stay below this in a vocabulary of up to 327,680 ids.
_VARIED_IDS = 16  # So many different ids show text, and not padding or a repeated pair.


def open_flat(
    storage: Storage, url: str, dtype: str | None, size: int, places: IndexPlaces
) -> TokenFile:
    """Open a file with the companions that it has.

    Args:
        dtype: The setting. A file without a header needs it.
        size: The size that the file must have, or -1.
        places: Where the documents of a ``.csv.gz`` are kept once it has been read.
    """
    ids, shape = _ids_in(ArrayFile(storage, url, size), dtype)
    if not names.can_have_companions(url):
        _refuse_if_companions_are_likely(url)
        return TokenFile(ids, None, _rows_of(shape))

    mask = None
    if mask_file := _companion(storage, names.mask_of(url), "mask"):
        mask = _mask_in(mask_file, ids)
    if len(shape) == 2:
        return TokenFile(ids, mask, _rows_of(shape))
    is_datatrove = urls.name_of(url).endswith(names.DATATROVE)
    role = "index" if is_datatrove else "list of documents"
    index = _companion(storage, names.documents_of(url), role)
    if index is None:
        return TokenFile(ids, mask)
    if not is_datatrove:
        listed = ListedDocuments(storage, index, ids, places)
        return TokenFile(ids, mask, listed, [listed.checksum])
    count, rest = divmod(index.size, _END.itemsize)
    if rest:
        raise DataError(f"{index.description} is cut off. {COPY_AGAIN}")
    ends = DocumentEnds(StoredArray(index, 0, _END, count), ids)
    return TokenFile(ids, mask, ends, [b"%d" % count, index.head], index.nbytes)


def _ids_in(file: ArrayFile, dtype: str | None) -> tuple[StoredArray, tuple[int, ...]]:
    """Return a file's tokens, and their shape."""
    if is_npy(file.head):
        ids, shape = array_in_npy(file)
        if ids.dtype.kind == "b":
            raise DataError("it is an array of bool, as a mask is, and holds no token ids")
    else:
        ids = _ids_after_llmc_header(file) or _bare_ids(file, dtype)
        shape = (ids.length,)
    if dtype and ids.dtype.name != dtype:
        raise ConfigError(
            f"its header says that it holds {ids.dtype.name}, but dtype is {dtype}. Leave dtype "
            "out for files that have a header"
        )
    return ids, shape


def _ids_after_llmc_header(file: ArrayFile) -> StoredArray | None:
    """Return the tokens of a file of llm.c, or None if it is not one."""
    if len(file.head) < _LLMC_HEADER.size:
        return None
    magic, version, count = _LLMC_HEADER.unpack_from(file.head)
    dtype = _LLMC_DTYPES.get((magic, version))
    if dtype is None:
        # Bare ids may look like a date by chance, but do not go on with the header's zeros.
        unused = file.head[_LLMC_HEADER_BYTES // 2 :]
        if magic in _LLMC_MAGICS and unused and not any(unused):
            raise DataError(
                f"it is a file of llm.c with the magic {magic} and version {version}, such as an "
                "evaluation or a model, which shardmix does not read"
            )
        return None
    ids = StoredArray(file, _LLMC_HEADER_BYTES, np.dtype(dtype), max(0, count))
    refuse_other_size(ids)
    return ids


def _bare_ids(file: ArrayFile, dtype: str | None) -> StoredArray:
    if urls.name_of(file.url).endswith(compression.SUFFIXES):
        raise DataError("it is compressed, and a token file is read by ranges. Unpack it")
    if problem := other_than_tokens(file.head, are_bytes=dtype == "uint8"):
        raise DataError(problem)
    if dtype is None:
        raise ConfigError(
            "it has no header that states the type of its ids, and a wrong type reads as junk. Set "
            "dtype, such as uint16 or uint32, to what the tool that wrote it used"
        )
    stored = np.dtype(dtype)
    tokens, rest = divmod(file.size, stored.itemsize)
    if rest:
        raise DataError(
            f"its {file.size:,} bytes are no whole number of {dtype}. It is cut off, or dtype is "
            "wrong"
        )
    _refuse_halves_of_ids(file, stored)
    return StoredArray(file, 0, stored, tokens)


def _refuse_halves_of_ids(file: ArrayFile, stored: np.dtype[np.integer]) -> None:
    """Refuse a type of half the right width, since each half of an id is in the vocabulary too."""
    if stored.itemsize not in (2, 4):
        return
    pairs = len(file.head) // (2 * stored.itemsize)
    lower, upper = np.frombuffer(file.head, f"<u{stored.itemsize}", 2 * pairs).reshape(-1, 2).T
    if upper.max(initial=0) < _UPPER_HALVES and len(set(lower.tolist())) >= _VARIED_IDS:
        wider = "uint32" if stored.itemsize == 2 else "int64"
        raise ConfigError(
            f"read as {stored.name}, every second one of its first ids is below {_UPPER_HALVES}, "
            f"as the upper halves of wider ids are. Its dtype is most likely {wider}"
        )


def _rows_of(shape: tuple[int, ...]) -> Stretches | None:
    """Return the rows of an array of two dimensions, each of which counts as a document."""
    return Stretches(shape[0] * shape[1], shape[1]) if len(shape) == 2 else None


def _refuse_if_companions_are_likely(url: str) -> None:
    if names.mask_of(url):
        raise ConfigError(
            "its address is signed or names a version, so the mask and the documents that may lie "
            "beside it cannot be found. Give a plain address, with any credentials in "
            "storage_options"
        )


def _companion(storage: Storage, url: str | None, role: str) -> ArrayFile | None:
    """Open a file beside a shard, or return None if there is none."""
    if url is None:
        return None
    try:
        size = storage.stat(url).size
    except NotFound:
        return None
    except Hidden:
        if _hides_absent_files(storage, url):
            return None
        # It is there, and without a mask all tokens would be trained on.
        with errors_at(f"its {role} {printable(urls.name_of(url))}"):
            raise
    return ArrayFile(storage, url, size, role)


def _hides_absent_files(storage: Storage, url: str) -> bool:
    """Tell whether a server also refuses a file beside this one that cannot exist."""
    try:
        storage.stat(names.absent_beside(url))
    except Hidden:
        return True
    except NotFound:
        pass
    return False


def _mask_in(file: ArrayFile, ids: StoredArray) -> StoredArray:
    if is_npy(file.head):
        mask, _ = array_in_npy(file)
    else:
        mask = StoredArray(file, 0, np.dtype(np.uint8), file.size)
    refuse_other_total(file.description, mask.length, ids)
    return mask
