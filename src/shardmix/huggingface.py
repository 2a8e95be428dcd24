"""transformers' `Trainer` for a `Mixer` as `train_dataset` or `eval_dataset`."""

import contextlib
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import get_last_checkpoint

from shardmix.errors import ConfigError, StateError, warn
from shardmix.process.collate import collate
from shardmix.process.padding import pad
from shardmix.torch.loader import Loader
from shardmix.torch.mixer import Mixer

__all__ = ["Trainer"]

_STATE_FILE = "shardmix_state.json"


class _Inputs(dict[str, Any]):
    """A model's inputs. `rows` is how many samples they hold, or 0 if they only keep the ranks in step."""

    rows = 0
    loader: Loader  # that has delivered them


class _ToInputs:
    """Runs in the workers: from a batch's samples to a model's inputs. `wanted` are its arguments, or None for all."""

    def __init__(self, mix: Mixer, data_collator: Any, wanted: set[str] | None) -> None:
        settings = mix._start.mixture.settings
        self._pad, self._collate, self._wanted = settings.pad, settings.collate, wanted
        self._fills = settings.fills
        self._lengths = {
            shown.name: own.sample_settings.length for own in mix._start.mixture.subsets for shown in own.shown
        }
        by_the_mix = (
            settings.pad or settings.collate or settings.pack or data_collator is transformers.default_data_collator
        )
        self._data_collator = None if by_the_mix else data_collator

    def __call__(self, samples: list[Any]) -> tuple[dict[str, Any], int]:
        real = [sample for sample in samples if not (sample[0] if isinstance(sample, list) else sample).get("__pad__")]
        samples = real or samples
        if self._data_collator:
            return dict(self._data_collator(list(map(self._picked, samples)))), len(real)
        if isinstance(samples[0], list) and not self._collate:
            raise ConfigError(
                "pack with by gives lists of samples, so the Trainer needs a collate that makes its inputs"
            )
        if self._pad and not isinstance(samples[0], list):
            pad(samples, self._fills, {}, self._lengths.get(samples[0].get("__subset__")))
        batch = self._collate(samples) if self._collate else collate(list(map(self._picked, samples)))
        if not isinstance(batch, Mapping):
            raise ConfigError(f"the Trainer needs batches that are dicts, and collate gives a {type(batch).__name__}")
        inputs = self._picked(batch)
        if "label" in inputs and "labels" not in inputs and not self._collate:  # as its default collator does
            inputs["labels"] = inputs.pop("label")
        return inputs, len(real)

    def _picked(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        if self._wanted is None:
            return {name: value for name, value in fields.items() if not name.startswith("__")}
        return {name: value for name, value in fields.items() if name in self._wanted}


class _SampleLoader(Loader):
    """A Loader whose `collate_fn` gets lists of samples."""

    _collated = False


class _Batches:
    """What the Trainer iterates in place of a DataLoader. It is never prepared, since the mix has split itself.

    The Trainer's epochs all have one length, and a mix's may not. So each takes up the stream where the last left it.
    """

    def __init__(self, mix: Mixer, loader: Loader) -> None:
        self.mix, self.loader = mix, loader

    def __len__(self) -> int:
        return len(self.mix)

    def __iter__(self) -> Iterator[_Inputs]:
        steps = None if self.mix._start.mixture.spec.stop.endless else len(self)
        for fields, rows in itertools.islice(itertools.chain.from_iterable(itertools.repeat(self.loader)), steps):
            inputs = _Inputs(fields)
            inputs.rows, inputs.loader = rows, self.loader
            yield inputs


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, which also takes a `Mixer` as a dataset. Other datasets go the usual way.

    The mix's `batch_size` and `seed` hold in place of the arguments'. A checkpoint has the loader's position, so that
    `resume_from_checkpoint` seeks, and evaluating a mix with ``stop: once`` counts each sample once.
    """

    _training: Loader | None = None
    _checkpoint: Path | None = None  # to resume from
    _rows: int | None = None  # of the batch in hand, if it is a mix's
    _loss_is_next = False  # among the things that an evaluation gathers

    def _batches(self, mix: Mixer, training: bool) -> _Batches:
        args, wanted = self.args, None
        if args.world_size == 1 < mix._ranks.world:
            warn(
                f"this mix gives one share to each of {mix._ranks.world} ranks, but the Trainer runs alone, so each "
                "process has a model of its own that sees only its share. Without a GPU, set use_cpu=True"
            )
        if args.remove_unused_columns:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            model = model.get_base_model() if hasattr(model, "get_base_model") else model
            wanted = {*inspect.signature(model.forward).parameters, "label", "label_ids", *self.label_names}
        loader = _SampleLoader(
            mix,
            collate_fn=_ToInputs(mix, self.data_collator, wanted),
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=training and args.dataloader_persistent_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        )
        return _Batches(mix, loader)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Mixer):
            return super().get_train_dataloader()
        batches = self._batches(self.train_dataset, training=True)
        if self._checkpoint and not self.args.ignore_data_skip:
            if not hasattr(transformers.Trainer, "get_resumed_dataloader"):  # it would skip the batches a second time
                raise ConfigError(
                    "resuming a mix needs a transformers with Trainer.get_resumed_dataloader, such as 5.27"
                )
            if not (self._checkpoint / _STATE_FILE).is_file():
                raise StateError(
                    f"{self._checkpoint} has no {_STATE_FILE}. To start the data anew, set ignore_data_skip"
                )
            batches.loader.load_state_dict(json.loads((self._checkpoint / _STATE_FILE).read_bytes()))
        return batches

    def get_resumed_dataloader(self, train_dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(train_dataloader, _Batches):  # it is in place already
            return train_dataloader
        return super().get_resumed_dataloader(train_dataloader, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else own if eval_dataset is None else eval_dataset
        if isinstance(dataset, Mixer):
            return self._batches(dataset, training=False)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Mixer):
            return self._batches(test_dataset, training=False)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, _Batches):
            return super().num_examples(dataloader)
        mix = dataloader.mix
        return mix.plan()["samples_per_epoch"]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        found = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint, self._training = Path(found) if found else None, None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._training:
                self._training._stop_workers()
            self._checkpoint = self._training = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The position is written first, so that a checkpoint which is whole has it."""
        if self._training and output_dir and self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self._training.state_dict()))
        super().save_model(output_dir, _internal_call)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A batch that only keeps the ranks in step must go backward too, but teaches nothing."""
        if isinstance(inputs, _Inputs):
            self._training = inputs.loader
        if not isinstance(inputs, _Inputs) or inputs.rows:
            return super().training_step(model, inputs, *args, **kwargs)
        backward = self.accelerator.backward
        with _replaced(self.accelerator, "backward", lambda loss, **options: backward(loss * 0, **options)):
            return super().training_step(model, inputs, *args, **kwargs) * 0

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if dataloader.mix._start.mixture.spec.stop.endless or self.args.batch_eval_metrics:
            raise ConfigError("evaluating a mix cannot go with stop: never, nor with batch_eval_metrics")
        if not dataloader.mix._start.mixture.spec.stop.each_once:
            warn("an evaluation of this mix leaves samples out or counts them twice. For exact metrics, set stop: once")
        # Each rank's loss must be that of its own rows, and owe nothing to the padding on others.
        with (
            _replaced(self.args, "average_tokens_across_devices", False),
            _replaced(self, "gather_function", self._gather_real_rows),
        ):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(inputs, _Inputs):
            self._rows, self._loss_is_next = inputs.rows, outputs[0] is not None
        return outputs

    def _gather_real_rows(self, values: Any) -> Any:
        """Gather from all ranks, whose batches may be short or padding. The loss counts once for each real row."""
        counts = self.accelerator.gather(torch.tensor([self._rows], device=self.args.device)).tolist()
        most = max(1, *counts)
        if self._loss_is_next:
            values, self._loss_is_next = values[:1].repeat(most), False

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            own = torch.atleast_1d(tensor)[:most]
            filled = torch.cat([own, own.new_zeros((most - len(own), *own.shape[1:]))])
            parts = self.accelerator.gather(filled).split(most)
            return torch.cat([part[:count] for part, count in zip(parts, counts)])

        return recursively_apply(gathered, values)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Callable[..., Any] | bool) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
