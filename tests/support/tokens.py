"""Documents of log-normal lengths, and a tokenizer that gives each word an id."""

import functools

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, END = 90, 90


def ids_of(number, mean=12):
    """The words of a document, as their ids."""
    rng = np.random.default_rng(number)
    return rng.integers(1, WORDS, 1 + int(rng.lognormal(np.log(mean) - 0.5, 1))).tolist()


def document(key, number, mean=12):
    ids = ids_of(number, mean)
    return {"id": key, "text": " ".join(f"w{word}" for word in ids), "input_ids": ids, "tokens": len(ids)}


def by_function(text):
    return [int(word[1:]) for word in text.split()]


@functools.cache
def tokenizer():
    found = Tokenizer(models.WordLevel({f"w{word}": word for word in range(WORDS)}, "w0"))
    found.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    found.add_special_tokens(["<|endoftext|>"])
    return found


def pieces_in(batch):
    """The key and the ids of each piece in a packed batch. Also checks all arrays against each other."""
    arrays = [np.asarray(batch[name]).tolist() for name in ("input_ids", "position_ids", "sequence_ids", "labels")]
    for row, (keys, ids, positions, sequences, labels) in enumerate(zip(batch["__key__"], *arrays, strict=True)):
        start = 0
        for number, key in enumerate(keys):
            stop = start + sequences.count(number)
            assert sequences[start:stop] == [number] * (stop - start) and stop > start
            assert positions[start:stop] == list(range(stop - start))
            assert labels[start:stop] == [-100, *ids[start + 1 : stop]]
            if "__pad__" not in batch or not batch["__pad__"][row]:
                yield key, ids[start:stop]
            start = stop
        assert set(sequences[start:]) <= {-1} and set(labels[start:]) <= {-100}
