"""A model of fit: cut, and ways to compare batches with it. A row is a list of its pieces' keys and ids."""

import itertools
from collections import defaultdict

from tests.support.tokens import pieces_in


def lines_of(shards, length):
    """The rows of some shards in stored order. Each shard maps its documents' keys to their ids."""
    rows = []
    for shard in shards:
        tokens = [(key, token) for key, ids in shard.items() for token in ids]
        for start in range(0, len(tokens), length):
            pieces = itertools.groupby(tokens[start : start + length], lambda token: token[0])
            rows.append([(key, [token for _, token in piece]) for key, piece in pieces])
    return rows


def rows_in(batches):
    """The rows of some batches, without those that only pad a batch."""
    rows = []
    for batch in batches:
        pieces = pieces_in(batch)
        is_padding = batch.get("__pad__", itertools.repeat(False))
        rows += [
            list(itertools.islice(pieces, len(keys))) for keys, pad in zip(batch["__key__"], is_padding) if not pad
        ]
        assert not list(pieces)  # which also runs its last checks
    return rows


def assert_rebuilds(batches, documents):
    """The pieces make up exactly these documents, whose ids rise."""
    pieces = defaultdict(list)
    for key, ids in itertools.chain(*rows_in(batches)):
        pieces[key].append(ids)
    rebuilt = {key: list(itertools.chain(*sorted(parts))) for key, parts in pieces.items()}
    assert rebuilt == {key: ids for key, ids in documents.items() if ids}


def steps_with(batches, key):
    return [step for step, batch in enumerate(batches) if key in itertools.chain(*batch["__key__"])]
