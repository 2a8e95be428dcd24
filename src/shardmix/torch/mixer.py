"""The Mixer: a weighted mix of sharded datasets as one IterableDataset."""

import multiprocessing
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from torch.utils.data import IterableDataset, get_worker_info

from shardmix.config import files
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.subset import Subset
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError, ShardmixError, StateError, warn
from shardmix.mixture import state
from shardmix.mixture.cursor import Mix, Run
from shardmix.mixture.overrides import Edits
from shardmix.process.pipeline import Report, stream
from shardmix.read.fields import check_fields
from shardmix.report import advice
from shardmix.report.epoch import report
from shardmix.report.render import PlanReport
from shardmix.storage.base import Monitor, warn_once
from shardmix.torch.mailbox import Mailbox
from shardmix.torch.ranks import Ranks


class Mixer(IterableDataset[Any]):
    """A weighted mix of WebDataset shards, as an IterableDataset of whole batches.

    `subsets` maps names to `Subset`s, or to their shards. The other keywords are the keys of a config, which
    docs/config.md lists. `rank` and `world_size` default to torch.distributed, then to torchrun's variables.

    >>> mix = Mixer({"web": Subset("web-{00..99}.tar", weight=3), "art": "art/*.tar"}, batch_size=64)
    >>> for batch in Loader(mix, num_workers=4): ...
    """

    def __init__(
        self,
        subsets: Mapping[str, Subset | Mapping[str, Any] | str | os.PathLike[str] | list[str]],
        batch_size: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(subsets, Mapping):
            raise ConfigError(
                'subsets must map names to subsets, as in {"web": Subset(...)}. For a file, use from_config'
            )
        self._setup(
            checked(Settings, {"subsets": subsets, "batch_size": batch_size, **settings}), Ranks(rank, world_size)
        )

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str], *, rank: int | None = None, world_size: int | None = None, **overrides: Any
    ) -> Self:
        """Build a mix from a YAML, JSON or TOML file. Each override replaces a top-level key."""
        mixer = cls.__new__(cls)
        mixer._setup(files.load(path, overrides), Ranks(rank, world_size))
        return mixer

    def _setup(self, settings: Settings, ranks: Ranks) -> None:
        self._mix, self._ranks = Mix(settings), ranks
        self._epoch, self._epochs_set = 0, 0
        self._since: tuple[Edits, int] = self._mix.edits, 0  # the edits of the current epoch, and their first epoch
        self._mailbox, self._iterations = Mailbox(), 0
        monitor = Monitor()
        check_fields(settings, dict.fromkeys(part.catalog for part in self._mix.blend().parts), monitor)
        self._mix.traffic.update(monitor.take())
        if (warnings := self._mix.warnings()) and ranks.get()[0] == 0:
            warn(" ".join([f"stop: {settings.stop.rule}.", *warnings]))
        run = self._planned(0)  # an epoch of no steps is refused now, and forked workers inherit the draw table
        for message in advice.about_counts_only(self._mix.blend(), run.layout) if ranks.get()[0] == 0 else ():
            warn(message)

    def _start(self, workers: int, epoch: int | None = None) -> Run:
        """A new run of this job. Unlike a saved state, it has nothing to check the ranks' counts against."""
        if not self._ranks.on_one_machine():
            self._mix.blend().refuse_private_counts()
        return self._planned(workers, epoch=epoch)

    def _planned(self, workers: int, world: int | None = None, epoch: int | None = None) -> Run:
        epoch = self._epoch if epoch is None else epoch
        since = self._since[1] if self._since[0] == self._mix.edits else epoch
        return self._mix.start(epoch, world or self._ranks.get()[1], workers, since)

    def _post(self) -> None:
        self._mailbox.post((self._epoch, self._since, self._mix.edits))

    def _edit(self, edits: Edits) -> None:
        self._mix.edit(edits, self._ranks.get()[1])
        self._post()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterating gives. A `Loader` moves on by itself, but a stock DataLoader needs this."""
        self._epoch = checked(Whole, epoch, "set_epoch")
        if self._since[0] != self._mix.edits:  # they start now, unless an iteration has already taken them up
            taken = self._mailbox.reply()
            self._since = taken if taken and taken[0] == self._mix.edits else (self._mix.edits, self._epoch)
        self._epochs_set += 1
        self._post()

    def set_weights(self, weights: Mapping[str, float | str]) -> None:
        """Change some weights from the next epoch on, in place of any schedule. Call it on every rank.

        Every subset then starts its next pass.
        """
        self._edit(self._mix.edits.with_weights(weights))

    def update_indices(self, subset: str, samples: Iterable[str] | Iterable[int] | None) -> None:
        """Keep only these samples of a subset from the next epoch on. Call it on every rank.

        `samples` are keys, or indices in stored order. None goes back to the subset as it was configured.
        """
        self._edit(self._mix.edits.with_samples(self._mix.settings, subset, samples))

    def update_scales(
        self, min_size: int | tuple[int, int] | None = None, max_size: int | tuple[int, int] | None = None
    ) -> None:
        """Change the bounds of `scales` from the next epoch on, in place of any listed updates.

        A bound that was never passed is the config's first.
        """
        self._edit(self._mix.edits.with_bounds(self._mix.settings, min_size, max_size))

    def plan(self, world_size: int | None = None, workers: int = 0) -> PlanReport:
        """Shares, epoch length, coverage, memory and warnings, without reading a sample. Print it to read it."""
        world = self._ranks.get()[1] if world_size is None else checked(Count, world_size, "world_size")
        workers = checked(Whole, workers, "workers")
        return report(self._mix, self._planned(workers, world), world, workers)

    def samples(self) -> IterableDataset[dict[str, Any]]:
        """The same samples one at a time, not collated. Workers interleave them."""
        return _Samples(self)

    def __len__(self) -> int:
        """The exact number of batches that this rank gets in a whole epoch."""
        return self._mix.epoch_steps(self._start(0), self._ranks.get()[1])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return _Iterator(self, collated=True)

    def state_dict(self) -> NoReturn:
        # There is no load_state_dict, so that StatefulDataLoader does not call this and asks the iterator instead.
        raise StateError(
            "a Mixer cannot tell what was consumed, because workers run ahead. Use shardmix.Loader and its state_dict()"
        )

    def _share(self) -> tuple[Run, range]:
        """The run of the current epoch, and the batches that this process reads of it."""
        worker, parent = get_worker_info(), multiprocessing.parent_process()
        sender = (parent.pid or 0) if worker and parent else os.getpid()
        self._iterations += bool(worker)
        if worker and self._iterations > 1:  # a new worker's copy is exact, and a persistent one is told what changed
            letter = self._mailbox.collect(sender, worker.seed - worker.id, self._iterations)
            self._epoch, self._since, self._mix.edits = letter or (self._epoch, self._since, self._mix.edits)
        if self._since[0] != self._mix.edits:
            self._mailbox.answer(sender, (self._mix.edits, self._epoch))
        own, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        run = self._start(workers)
        return run, self._mix.numbers(run, *self._ranks.get())[own::workers]


class _Iterator(Iterator[Any]):
    """One process's batches. Its state methods serve torchdata's StatefulDataLoader."""

    def __init__(self, mixer: Mixer, collated: bool) -> None:
        self._mixer, self._collated, self._saver = mixer, collated, state.Saver(mixer._mix)
        self._stream: Generator[tuple[Any, Report], None, None] | None = None
        self._done = 0
        self._error: ShardmixError | None = None
        try:
            self._run, self._numbers = mixer._share()
        except ShardmixError as error:  # raised from here, it would kill a persistent worker without a word
            self._error = error

    def __next__(self) -> Any:
        if self._error:
            raise self._error
        self._stream = self._stream or stream(self._mixer._mix, self._run, self._numbers[self._done :], self._collated)
        try:
            batch, news = next(self._stream)
        except StopIteration:
            raise
        except BaseException:  # a caller that goes on gets the same batch again, and loses none
            self._stream = None
            raise
        self._done += 1
        for warning in news.warnings:
            warn_once(*warning)
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._error:
            raise self._error
        return {"run": self._saver.save(self._run), "stride": self._numbers.step, "done": self._done}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        rank, world = self._mixer._ranks.get()
        if self._error or saved["stride"] != self._numbers.step:
            raise self._error or StateError(
                "this state is from other ranks x workers. Only shardmix.Loader resumes on any"
            )
        worker = get_worker_info()
        self._run, _ = state.load(self._mixer._mix, saved["run"], world, new_weights=False)
        self._numbers = self._mixer._mix.numbers(self._run, rank, world)[
            worker.id if worker else 0 :: saved["stride"] // world
        ]
        self._done, self._stream = saved["done"], None


class _Samples(IterableDataset[dict[str, Any]]):
    def __init__(self, mixer: Mixer) -> None:
        self._mixer = mixer

    def set_epoch(self, epoch: int) -> None:
        self._mixer.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (sample for samples in _Iterator(self._mixer, collated=False) for sample in samples)
