"""What the Trainer iterates in place of a DataLoader."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardmix.huggingface.collation import Collation
from shardmix.torch.loader import SampleListLoader
from shardmix.torch.mixer import Mixer


class Inputs(dict[str, Any]):
    """A model's inputs from a mix. `rows` and `needs_isolation` are as in `Collated`."""

    rows = 0
    needs_isolation = False
    loader: SampleListLoader  # that has delivered them


class Batches:
    """A mix's batches as `Inputs`. Accelerate never prepares them, since the mix has split itself.

    The Trainer's epochs all have one length, and a mix's may not. So each takes up the stream where the last left it.
    """

    def __init__(self, mix: Mixer, collation: Collation, **loader_options: Any) -> None:
        self.mix = mix
        self.loader = SampleListLoader(mix, collate_fn=collation, **loader_options)

    def __len__(self) -> int:
        return len(self.mix)

    def __iter__(self) -> Iterator[Inputs]:
        steps = None if self.mix.core.mixture.spec.stop.endless else len(self)
        epochs = itertools.chain.from_iterable(itertools.repeat(self.loader))
        for fields, rows, needs_isolation in itertools.islice(epochs, steps):
            inputs = Inputs(fields)
            inputs.rows, inputs.needs_isolation, inputs.loader = rows, needs_isolation, self.loader
            yield inputs
