"""Holds the first tokens of a subset of token files against its `pack`, as the mix is built."""

import contextlib

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.config.lengths import Pack
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.format import TokenFormat
from shardmix.formats.tokens.stretches import StretchFormat
from shardmix.storage.storage import Storage

_CHECKED_TOKENS = 2**14
_CHECKED_DOCUMENTS = 16


def check_first_tokens(
    catalog: Catalog, settings: Settings, tokenizer: Tokenizer, storage: Storage
) -> None:
    """Refuse token files that are not of the tokenizer, or that `pack` would get wrong."""
    shard = catalog.first_shard
    pack = settings.token_pack_of(catalog.name)
    if not isinstance(catalog.format, TokenFormat | StretchFormat):
        return
    if pack is None or not catalog.starts[-1]:
        return
    has_nothing_to_compare = tokenizer.vocabulary_size is None and pack.end_token is None
    if has_nothing_to_compare and pack.too_long == "split":
        return
    problem = None
    with errors_at(catalog.describe_shard(shard)):
        with contextlib.suppress(DataError):  # reading reports corruption, as `on_error` says
            file = catalog.format.open_file(storage, catalog.url(shard), catalog.summary(shard))
            _refuse_too_long_of_stretches(file, pack)
            problem = tokenizer.problem_with(file.ids(0, min(file.tokens, _CHECKED_TOKENS)))
            if pack.end_token is not None and not problem:
                _refuse_absent_end_token(file, tokenizer.padding)
        if problem:
            raise DataError(problem)


def _refuse_too_long_of_stretches(file: TokenFile, pack: Pack) -> None:
    if file.documents is None and pack.too_long != "split":
        raise ConfigError(
            f"nothing says where its documents end, so too_long: {pack.too_long} cannot tell "
            "which are too long. Set pack: {too_long: split} on this subset"
        )


def _refuse_absent_end_token(file: TokenFile, end_token: int) -> None:
    """A document's length is that in its index, so no token can be added to it."""
    if file.documents is None:
        return
    count = min(file.documents.count, _CHECKED_DOCUMENTS)
    ends = file.documents.bounds(0, count)[1:].tolist()
    # Some tools put the token before each document, and a chat has a line break after it.
    if not any(end_token in file.ids(max(0, end - 2), min(end + 1, file.tokens)) for end in ends):
        raise ConfigError(
            f"pack.end_token is {end_token}, but its first documents do not end in that id, and a "
            "token file gets no token added. Set end_token only on the subsets that need it, or "
            "write the file with end tokens"
        )
