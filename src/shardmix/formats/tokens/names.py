"""The names of a token file's companions: the files beside it with its documents and its mask."""

import re

from shardmix.util import urls

MEGATRON_DATA = ".bin"
MEGATRON_INDEX = ".idx"
DATATROVE = ".ds"
NPY = ".npy"
FLAT_SUFFIXES = (NPY, ".bin", DATATROVE)

_DOCUMENT_LIST = ".csv.gz"
_OTHER_COMPANIONS = (_DOCUMENT_LIST, ".ds.index", ".ds.loss", ".ds.metadata")
# A mask is named as its ids are, but for these words. They are open-instruct's and OLMo's.
_MASK_WORDS = {"token_ids": "labels_mask", "input_ids": "label_mask"}
_NAMED_AS_A_MASK = re.compile(r"(labels?|loss|attention)[_-]mask|^labels[_.-]|[_.-]labels\.\w+$")
_MENTIONS_A_MASK = re.compile(r"(?<![a-z])masks?(?![a-z])", re.IGNORECASE)
# Megatron and OLMo keep the order of their samples in arrays, often beside the tokens.
_SHUFFLE_CACHE = re.compile(
    r"(_indexmap_.*|-(document|sample|shuffle)_index|^global_indices.*)\.npy$"
)


def can_have_companions(url: str) -> bool:
    """Tell whether an address leads to the files beside it. A signature or version is for one."""
    if urls.is_local(url):
        return True
    return not urls.version_of(url) and urls.stable(url).count("=") == url.count("=")


def megatron_index_of(url: str) -> str:
    """Return the address of the index of a Megatron data file."""
    return _with_name(url, _stored_name(url).removesuffix(MEGATRON_DATA) + MEGATRON_INDEX)


def megatron_data_of(url: str) -> str:
    """Return the address of the data of a Megatron index. Any other address stays as it is."""
    name = _stored_name(url)
    if not name.endswith(MEGATRON_INDEX):
        return url
    return _with_name(url, name.removesuffix(MEGATRON_INDEX) + MEGATRON_DATA)


def documents_of(url: str) -> str | None:
    """Return where a flat file's list of documents would be, if its kind of file can have one."""
    name = _stored_name(url)
    if name.endswith(DATATROVE):
        return _with_name(url, f"{name}.index")
    if name.endswith(NPY):
        return _with_name(url, name.removesuffix(NPY) + _DOCUMENT_LIST)
    return None


def mask_of(url: str) -> str | None:
    """Return where a flat file's mask would be, if its name suggests one."""
    name = _stored_name(url)
    if name.endswith(DATATROVE):
        return _with_name(url, f"{name}.loss")
    for word_of_ids, word_of_mask in _MASK_WORDS.items():
        if word_of_ids in name:
            return _with_name(url, name.replace(word_of_ids, word_of_mask))
    return None


def absent_beside(url: str) -> str:
    """Return an address in the same folder at which no tool puts a file."""
    return _with_name(url, "shardmix-absent-file")


def is_companion(url: str) -> bool:
    """Tell whether a file's name shows that it only describes a token file, and is no mask."""
    name = _stored_name(url)
    return name.endswith(_OTHER_COMPANIONS) or bool(_SHUFFLE_CACHE.search(name))


def is_named_as_a_mask(url: str) -> bool:
    """Tell whether a file's name says that it holds a mask or labels, and so no ids."""
    return bool(_NAMED_AS_A_MASK.search(_stored_name(url)))


def mentions_a_mask(url: str) -> bool:
    """Tell whether a file's name has that word. So may that of a corpus."""
    return bool(_MENTIONS_A_MASK.search(_stored_name(url)))


def _stored_name(url: str) -> str:
    """Return the file's name as the address spells it, with any percent signs."""
    return urls.unsigned(url).rpartition("/")[2]


def _with_name(url: str, name: str) -> str:
    address = urls.unsigned(url)
    query = url[len(address) :]
    return f"{address.rpartition('/')[0]}/{name}{query}"
