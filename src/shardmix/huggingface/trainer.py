"""transformers' `Trainer` for a `Mixer` as `train_dataset` or `eval_dataset`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer_utils import get_last_checkpoint

from shardmix.config.lengths import LOSS_MASKS
from shardmix.errors import ConfigError, StateError
from shardmix.huggingface.batches import Batches, Inputs
from shardmix.huggingface.collation import Collation, Recipient
from shardmix.huggingface.evaluation import Evaluation
from shardmix.huggingface.isolation import TO_ACCEPT, isolated, layout_for
from shardmix.huggingface.layouts import is_per_token
from shardmix.huggingface.models import Arguments, is_causal, text_config, token_embedding
from shardmix.huggingface.parallelism import Parallelism
from shardmix.huggingface.targets import Targets
from shardmix.torch.loader import SampleListLoader
from shardmix.torch.mixer import Mixer

_STATE_FILE = "shardmix_state.json"


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, which also takes a `Mixer` as a dataset. Other datasets go the usual way.

    The mix's `batch_size` and `seed` hold in place of the arguments'. A checkpoint has the loader's position, so that
    `resume_from_checkpoint` seeks. Packed documents are kept apart as by `model_inputs`, and padding counts in no loss.
    """

    model_wrapped: Any
    _training: SampleListLoader | None = None
    _checkpoint: Path | None = None  # to resume from
    _probe_is_due = False  # for a packed `eval_dataset`, whatever is trained on
    _real_share: torch.Tensor | None = (
        None  # of what the gradients of the update in hand are averaged over
    )
    _items_in_evaluation: torch.Tensor | None = None  # of the batch in hand
    _evaluation: Evaluation | None = None

    # Loaders

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Mixer):
            return super().get_train_dataloader()
        batches = self._batches(
            self.train_dataset, persistent_workers=self.args.dataloader_persistent_workers
        )
        if self._checkpoint and not self.args.ignore_data_skip:
            if not hasattr(
                transformers.Trainer, "get_resumed_dataloader"
            ):  # it would skip the batches a second time
                raise ConfigError(
                    "resuming a mix needs a transformers with Trainer.get_resumed_dataloader, such as 5.27"
                )
            if not (self._checkpoint / _STATE_FILE).is_file():
                raise StateError(
                    f"{self._checkpoint} has no {_STATE_FILE}. To start the data anew, set ignore_data_skip"
                )
            batches.loader.load_state_dict(
                json.loads((self._checkpoint / _STATE_FILE).read_bytes())
            )
        return batches

    def get_resumed_dataloader(self, train_dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(train_dataloader, Batches):  # it is in place already
            return train_dataloader
        return super().get_resumed_dataloader(train_dataloader, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if isinstance(dataset, Mixer):
            return self._evaluation_batches(dataset, predicts=bool(self.compute_metrics))
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Mixer):
            return self._evaluation_batches(test_dataset, predicts=True)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, Batches):
            return super().num_examples(dataloader)
        return dataloader.mix.plan()["samples_per_epoch"]

    def _evaluation_batches(self, mix: Mixer, predicts: bool) -> Batches:
        stop = mix.core.mixture.spec.stop
        if not stop.each_once:
            raise ConfigError(
                f"under stop: {stop.name}, an evaluation may leave samples out or count them twice. Build the mix that "
                'is evaluated with stop="once"'
            )
        if self.args.batch_eval_metrics:
            raise ConfigError(
                "a mix cannot be evaluated batch by batch. Set batch_eval_metrics=False"
            )
        if predicts and Parallelism(self).context_size > 1:
            raise ConfigError(
                "under context parallelism each process predicts only a part of each row. Evaluate without "
                "compute_metrics, or set cp_size=1"
            )
        return self._batches(mix, persistent_workers=False)

    def _batches(self, mix: Mixer, persistent_workers: bool) -> Batches:
        parallelism, pack = Parallelism(self), mix.core.mixture.settings.pack
        parallelism.assign_share(mix)
        if pack and pack.isolate and parallelism.context_size > 1:
            raise ConfigError(
                "context parallelism attends across a whole row, so it cannot keep packed documents apart. Set "
                f"cp_size=1. {TO_ACCEPT}"
            )
        return Batches(
            mix,
            Collation(mix.core.mixture, self._recipient()),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
        )

    def _recipient(self) -> Recipient:
        named, collator = Arguments(self.model).named, self.data_collator
        is_plain = (
            collator is transformers.default_data_collator
            or collator == transformers.DefaultDataCollator()
        )
        is_for_processor = collator == transformers.DataCollatorWithPadding(self.processing_class)
        return Recipient(
            wanted={*named, "label", "label_ids", *self.label_names}
            if self.args.remove_unused_columns
            else None,
            takes_attention_mask="attention_mask" in named,
            loss_masks=tuple(mask for mask in LOSS_MASKS if mask not in named)
            if is_causal(self.model)
            else (),
            label_names=list(self.label_names),
            pad_token_id=self._pad_token_id(),
            data_collator=None if is_plain or is_for_processor else collator,
            default_collator=collator if is_for_processor else None,
        )

    def _pad_token_id(self) -> int | None:
        """Some configs have an id that is not in the vocabulary, such as -1."""
        token_id = getattr(text_config(self.model), "pad_token_id", None)
        vocabulary = getattr(token_embedding(self.model), "num_embeddings", 0)
        return token_id if isinstance(token_id, int) and 0 <= token_id < vocabulary else None

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        held_out = (
            self.eval_dataset.values()
            if isinstance(self.eval_dataset, dict)
            else [self.eval_dataset]
        )
        mixes = [mix for mix in held_out if isinstance(mix, Mixer)]
        for mix in mixes:
            self._evaluation_batches(
                mix, predicts=bool(self.compute_metrics)
            )  # so that any refusal comes now
        packs = [mix.core.mixture.settings.token_pack for mix in mixes]
        self._probe_is_due = any(pack and pack.isolate for pack in packs)
        if isinstance(self.train_dataset, Mixer):
            self._forget_preparation_for_evaluation()
        found = (
            get_last_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is True
            else resume_from_checkpoint
        )
        self._checkpoint, self._training = Path(found) if found else None, None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._training:
                self._training.stop_workers()
            self._checkpoint = self._training = None

    def _forget_preparation_for_evaluation(self) -> None:
        """After `evaluate`, Accelerate takes the model for prepared and adds no DDP, so each rank would train alone."""
        if self.args.world_size == 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        if getattr(self, "is_distributed_loading_by_transformers", False):
            return
        has_ddp = any(
            isinstance(part, DistributedDataParallel) for part in self.model_wrapped.modules()
        )
        if not has_ddp and getattr(self.model_wrapped, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The position is written first, so that a checkpoint which is whole has it."""
        if self._training and output_dir and self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self._training.state_dict()))
        super().save_model(output_dir, _internal_call)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch the batches of one update, and find out how much of it is padding."""
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._real_share = None
        if not (
            batches
            and isinstance(batches[0], Inputs)
            and self.train_dataset.core.mixture.spec.stop.each_once
        ):
            return batches, items
        is_real = torch.tensor([batch.rows > 0 for batch in batches], device=self.args.device)
        if items is None:  # each batch's loss is its own mean
            self._real_share = self.accelerator.gather(is_real.float()).mean()
        elif not self.args.average_tokens_across_devices:  # each rank's loss is its own mean
            self._real_share = self.accelerator.gather(is_real.any().float()[None]).mean()
        return batches, items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A batch that only keeps the ranks in step must go backward too, but teaches nothing and dilutes no other."""
        if self._probe_is_due:  # only here is the model on its device, and sharded
            self._probe_is_due = False
            layout_for(model, self.args.device)
        if not isinstance(inputs, Inputs):
            return super().training_step(model, inputs, *args, **kwargs)
        self._training = inputs.loader
        keywords = self._keywords(inputs, model)
        if inputs.rows and self._real_share is None:
            return super().training_step(model, keywords, *args, **kwargs)
        weight = 1 / self._real_share if inputs.rows and self._real_share is not None else 0
        backward = self.accelerator.backward
        with _replaced(
            self.accelerator, "backward", lambda loss, **options: backward(loss * weight, **options)
        ):
            return super().training_step(model, keywords, *args, **kwargs) * weight

    def _keywords(self, inputs: Inputs, model: Any) -> dict[str, Any]:
        return isolated(inputs, model, self.args.device) if inputs.needs_isolation else inputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Count only labels that get a loss. Without any, the loss is 0 / 1, where 0 / 0 would spoil the weights."""
        if self._evaluation:
            return self._items_in_evaluation
        if not (batch_samples and isinstance(batch_samples[0], Inputs)):
            return super()._get_num_items_in_batch(batch_samples, device)
        targets = list(map(Targets(self).of, batch_samples))
        if any(labels is None for labels in targets):
            return None
        shifted_already = [{"labels": labels, "shift_labels": labels} for labels in targets]
        items = super()._get_num_items_in_batch(shifted_already, device)
        return None if items is None else torch.where(items > 0, items, 1)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Count each of a mix's samples once, and average the loss over all their labels."""
        options = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(*options)
        evaluation = Evaluation(self.accelerator, Parallelism(self))
        with (
            _replaced(self, "_evaluation", evaluation),
            _replaced(self, "gather_function", evaluation.gather),
            _replaced(
                self.args, "average_tokens_across_devices", False
            ),  # each rank's loss is that of its own rows
        ):
            output = super().evaluation_loop(*options)
        if (name := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[name] = evaluation.mean_loss()
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._evaluation and isinstance(inputs, Inputs)):
            return super().prediction_step(model, inputs, *args, **kwargs)
        items = Targets(self).count(inputs)
        self._items_in_evaluation = self._as_divisor(items) if "labels" in inputs else None
        keywords = self._keywords(inputs, model)
        loss, *predictions = super().prediction_step(model, keywords, *args, **kwargs)
        self._evaluation.add(inputs.rows, loss, items)
        if inputs.needs_isolation:
            predictions = _in_rows(
                predictions, keywords["input_ids"].shape, inputs["input_ids"].shape
            )
        return loss, *predictions

    def _as_divisor(self, items: int) -> torch.Tensor | None:
        """Return `num_items_in_batch` such that the mean over the devices that share a batch is the batch's loss."""
        if not (self.model_accepts_loss_kwargs or self.compute_loss_func):
            return None
        replicas = max(1, self.args.n_gpu)
        divisor = torch.tensor(
            max(1, items) / (replicas * Parallelism(self).context_size), device=self.args.device
        )
        return divisor.expand(replicas, 1) if replicas > 1 else divisor


def _in_rows(values: Any, given_shape: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """Give the tensors that have an entry for each token the batch's own shape, where the model has had another."""

    def reshaped(tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.reshape(*shape, *tensor.shape[2:])
            if is_per_token(tensor, given_shape)
            else tensor
        )

    return recursively_apply(reshaped, values)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
