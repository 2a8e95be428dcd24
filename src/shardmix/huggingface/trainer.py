"""transformers' `Trainer` for a `Mixer` as `train_dataset` or `eval_dataset`."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from accelerate.utils import recursively_apply
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from shardmix.config.lengths import LOSS_MASKS
from shardmix.errors import ConfigError, StateError
from shardmix.huggingface.batches import Inputs, MixDataLoader
from shardmix.huggingface.collation import Collation, ModelInfo, isolates_documents
from shardmix.huggingface.evaluation import Evaluation, with_a_subset_to_a_batch
from shardmix.huggingface.isolation import HOW_TO_SKIP_ISOLATION, isolate_documents, probed
from shardmix.huggingface.models import (
    ForwardSignature,
    base_model,
    is_causal,
    text_config,
    token_embedding,
)
from shardmix.huggingface.parallelism import Parallelism
from shardmix.huggingface.targets import Targets
from shardmix.mixture.items.base import Entry
from shardmix.mixture.mark import Mark
from shardmix.mixture.saving import SavedRun
from shardmix.process.flattening import is_per_token
from shardmix.torch.loader import SampleListLoader
from shardmix.torch.mixer import Mixer
from shardmix.util.arrays import ceil_div

_STATE_FILE = "shardmix_state.json"
_HISTORY_FILE = "_shardmix_history.jsonl"  # `push_to_hub` leaves out the names that begin so


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, which also takes a `Mixer` as `train_dataset` or `eval_dataset`.

    Its arguments are those of `transformers.Trainer`, and other datasets are handled as usual. With
    a mix:

    - The mix's `batch_size` and `seed` apply, and not those of the `TrainingArguments`.
    - A checkpoint holds the loader's position, so `resume_from_checkpoint` replays no batches.
    - A mix that stops at some tokens or samples decides the number of updates.
    - Packed documents are kept apart, as by `model_inputs`.
    - Padding counts in no loss and no metric. A mix that is evaluated needs ``stop="once"``.
    - The logs of training have `Loader.progress`, as ``passes/NAME`` and so on.
    - An evaluation also gives each subset's loss, as ``eval_NAME_loss``.
    - `output_dir` gets the run's history, for `steps_of` and ``shardmix plan --history``.

    Args:
        *args: Passed on to transformers.
        normalize: Makes a mix's photos and videos floats, as the option of `Loader` does. Without
            it, bytes in `pixel_values` are refused for a model of transformers. False allows them.
        **kwargs: Passed on to transformers.

    Example:
        >>> mix = shardmix.Mixer.from_config("mix.yaml")
        >>> args = transformers.TrainingArguments("out", max_steps=1000)
        >>> Trainer(model=model, args=args, train_dataset=mix).train()
    """

    model_wrapped: Any
    # The loader of the running `train` call. Checkpoints save its position.
    _mix_loader: SampleListLoader | None = None
    # That of the latest `train` call, also when it has ended.
    _traced_loader: SampleListLoader | None = None
    # Whether the running `train` call has yet to ask for its loader.
    _loader_is_due = False
    # The checkpoint that the running `train` call resumes from.
    _resume_folder: Path | None = None
    # Whether the model has yet to be probed for a packed `eval_dataset`.
    _probe_is_due = False
    # Of the losses that the current update averages, the fraction that is not from padding batches.
    _real_fraction: torch.Tensor | None = None
    # The totals of the running evaluation loop, and the `num_items_in_batch` of its current batch.
    _evaluation: Evaluation | None = None
    _eval_num_items: torch.Tensor | None = None

    def __init__(
        self,
        *args: Any,
        normalize: Literal["imagenet", False] | Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._normalize = normalize
        super().__init__(*args, **kwargs)

    # Loaders

    def get_train_dataloader(self) -> Any:
        """Return the training loader. That of a mix is at the checkpoint's position, if any."""
        if not isinstance(self.train_dataset, Mixer):
            return super().get_train_dataloader()
        persistent_workers = self.args.dataloader_persistent_workers
        dataloader = self._mix_dataloader(self.train_dataset, persistent_workers)
        if self._resume_folder and not self.args.ignore_data_skip:
            dataloader.loader.load_state_dict(_read_loader_state(self._resume_folder))
        if self._loader_is_due:  # any other call is only a look at the batches
            self._loader_is_due = False
            self._keep_history(dataloader)
            if _stops_at_amount(self.train_dataset):
                self._plan_whole_run(dataloader)
        return dataloader

    def _plan_whole_run(self, dataloader: MixDataLoader) -> None:
        """Make the Trainer's one epoch end with the run, also after a resume on other ranks."""
        updates_done = _read_global_step(self._resume_folder) if self._resume_folder else 0
        accumulation = self.args.gradient_accumulation_steps
        dataloader.run_steps = updates_done * accumulation + dataloader.loader.steps_left()
        updates = ceil_div(dataloader.run_steps, accumulation)
        if self.args.max_steps > updates:
            stop = dataloader.mix.core.mixture.spec.stop
            raise ConfigError(
                f"max_steps is {self.args.max_steps:,}, but {stop.describe()} ends the run after "
                f"{updates:,} updates. Leave max_steps out"
            )

    def _keep_history(self, dataloader: MixDataLoader) -> None:
        """Record the steps of a training loader, as going on from those of the checkpoint."""
        path = Path(self.args.output_dir, _HISTORY_FILE)
        past = Mark()
        if checkpoint := self._resume_folder:
            past = _read_mark(checkpoint)
            if self.args.should_save and not path.exists():  # the run may have moved here
                with contextlib.suppress(OSError):
                    shutil.copyfile(checkpoint.absolute().parent / _HISTORY_FILE, path)
        dataloader.loader.keep_history(path, past)
        dataloader.trainer = self
        self._traced_loader = dataloader.loader

    def steps_of(self, subset: str, key: str, *, since: int = 0) -> list[int]:
        """Return the `global_step` of each update that had a sample, as `Loader.steps_of` does.

        The first is 1, so ``checkpoint-N`` has seen the sample if any of them is at most N. This
        answers for the running or the latest `train` call, with all steps before its checkpoint.

        Args:
            subset: The subset's name.
            key: The sample's ``__key__``.
            since: The first `global_step` to look at.
        """
        if self._traced_loader is None:
            path = Path(self.args.output_dir, _HISTORY_FILE)
            raise StateError(
                "this Trainer has not trained on a mix. For an earlier run, use `shardmix plan "
                f"CONFIG --history {path} --key KEY`"
            )
        return self._traced_loader.steps_of(subset, key, since=since)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip no batches of a mix, since `get_train_dataloader` has restored its position."""
        if isinstance(dataloader, MixDataLoader):
            dataloader.batches_done = num_batches
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the loader for a dataset, for a name in `eval_dataset`, or for that itself."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if isinstance(dataset, Mixer):
            return self._eval_dataloader_by_subset(dataset)
        return super().get_eval_dataloader(eval_dataset)

    def _eval_dataloader_by_subset(self, mix: Mixer) -> MixDataLoader:
        """Return a loader that gives each subset's loss, or whose `by_subset` does.

        Mixed batches are regrouped, unless that could change a result. `compute_metrics` may go by
        the order of the predictions, and a loss without labels by the company that a sample has in
        its batch, as a contrastive one does. Then `by_subset` is evaluated too, but only if the
        losses of the mixed batches cannot be divided.
        """
        dataloader = self._eval_mix_dataloader(mix, needs_predictions=bool(self.compute_metrics))
        settings = mix.core.mixture.settings
        if settings.per_subset or len(mix.core.mixture.subsets) == 1:
            return dataloader
        by_subset = self._mix_dataloader(with_a_subset_to_a_batch(mix), persistent_workers=False)
        if self.label_names and not (self.compute_metrics or settings.drop_last):
            return by_subset
        dataloader.by_subset = by_subset
        return dataloader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the loader for `predict`."""
        if isinstance(test_dataset, Mixer):
            return self._eval_mix_dataloader(test_dataset, needs_predictions=True)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        """Return the number of samples in an epoch, over all ranks."""
        if not isinstance(dataloader, MixDataLoader):
            return super().num_examples(dataloader)
        return dataloader.mix.plan()["samples_per_epoch"]

    def _eval_mix_dataloader(self, mix: Mixer, needs_predictions: bool) -> MixDataLoader:
        stop = mix.core.mixture.spec.stop
        if not stop.each_once:
            raise ConfigError(
                f"under stop: {stop.name}, an evaluation may leave samples out or count them "
                'twice. Build the mix that is evaluated with stop="once"'
            )
        if self.args.batch_eval_metrics:
            raise ConfigError(
                "a mix cannot be evaluated batch by batch. Set batch_eval_metrics=False"
            )
        if needs_predictions and Parallelism(self).context_size > 1:
            raise ConfigError(
                "under context parallelism each process predicts only a part of each row. Evaluate "
                "without compute_metrics, or set cp_size=1"
            )
        return self._mix_dataloader(mix, persistent_workers=False)

    def _mix_dataloader(self, mix: Mixer, persistent_workers: bool) -> MixDataLoader:
        parallelism = Parallelism(self)
        parallelism.assign_share(mix)
        if isolates_documents(mix.core.mixture) and parallelism.context_size > 1:
            raise ConfigError(
                "context parallelism attends across a whole row, so it cannot keep packed "
                f"documents apart. Set cp_size=1. {HOW_TO_SKIP_ISOLATION}"
            )
        return MixDataLoader(
            mix,
            Collation(mix.core.mixture, self._model_info()),
            normalize=None if self._normalize is False else self._normalize,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
        )

    def _model_info(self) -> ModelInfo:
        parameters = ForwardSignature(self.model).named
        wanted_fields = None
        if self.args.remove_unused_columns:
            wanted_fields = {*parameters, "label", "label_ids", *self.label_names}
        loss_masks: tuple[str, ...] = ()
        if is_causal(self.model):
            loss_masks = tuple(mask for mask in LOSS_MASKS if mask not in parameters)

        # If the user gave no collator, transformers has put in one of its own.
        collator = self.data_collator
        is_plain_default = (
            collator is transformers.default_data_collator
            or collator == transformers.DefaultDataCollator()
        )
        is_padding_default = collator == transformers.DataCollatorWithPadding(self.processing_class)
        is_stock_model = type(base_model(self.model)).__module__.startswith("transformers.")
        return ModelInfo(
            wanted_fields=wanted_fields,
            takes_attention_mask="attention_mask" in parameters,
            loss_masks=loss_masks,
            label_names=list(self.label_names),
            pad_token_id=_pad_token_id(self.model),
            data_collator=None if is_plain_default or is_padding_default else collator,
            default_collator=collator if is_padding_default else None,
            normalizes=bool(self._normalize),
            needs_float_pixels=is_stock_model and self._normalize is None,
        )

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as `transformers.Trainer.train` does, and end the mix's workers afterwards.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last in `output_dir`. A
                mix goes on at the batch after the checkpoint.
            *args: Passed on to transformers.
            **kwargs: Passed on to transformers.
        """
        self._check_eval_mixes()
        if isinstance(self.train_dataset, Mixer):
            self._let_accelerate_add_ddp()
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._resume_folder = Path(checkpoint) if checkpoint else None
        self._mix_loader = None
        self._traced_loader = None
        self._loader_is_due = True
        epochs = self.args.num_train_epochs
        if _stops_at_amount(self.train_dataset):
            epochs = min(epochs, 1)  # the default of 3 would stretch the learning rate's schedule
        try:
            with _patched(self.args, "num_train_epochs", epochs):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._mix_loader:
                self._mix_loader.finish()
            self._loader_is_due = False
            self._resume_folder = None
            self._mix_loader = None

    def _check_eval_mixes(self) -> None:
        """Make any refusal of an `eval_dataset` come at the start, not at the first evaluation."""
        if isinstance(self.eval_dataset, dict):
            datasets = list(self.eval_dataset.values())
        else:
            datasets = [self.eval_dataset]
        mixes = [dataset for dataset in datasets if isinstance(dataset, Mixer)]
        for mix in mixes:
            self._eval_mix_dataloader(mix, needs_predictions=bool(self.compute_metrics))
        mixtures = [mix.core.mixture for mix in mixes]
        self._probe_is_due = any(
            mixture.entry is Entry.ROW_OF_TOKENS and isolates_documents(mixture)
            for mixture in mixtures
        )

    def _let_accelerate_add_ddp(self) -> None:
        """Undo the preparation of the model by an earlier `evaluate`.

        Accelerate would take the model for prepared and add no DDP, so each rank would train alone.
        """
        if self.args.world_size == 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        if getattr(self, "is_distributed_loading_by_transformers", False):
            return
        modules = self.model_wrapped.modules()
        has_ddp = any(isinstance(module, DistributedDataParallel) for module in modules)
        if not has_ddp and getattr(self.model_wrapped, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False  # noqa: SLF001
            self.model_wrapped = self.model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, and during training the mix's position too.

        The position is written first, so that every complete checkpoint has it.
        """
        if self._mix_loader and output_dir and self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self._mix_loader.state_dict()))
        super().save_model(output_dir, _internal_call)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log some figures. With those of a training step goes each subset's progress."""
        if self._mix_loader is not None and "loss" in logs:
            logs = logs | {
                f"{unit}/{subset}": amount
                for subset, amounts in self._mix_loader.progress().items()
                for unit, amount in amounts.items()
                if amount is not None
            }
        super().log(logs, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch the batches of one update, and find out how much of it is padding."""
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        self._real_fraction = None
        # Only `stop: once` has batches that are all padding.
        if _are_from_mix(batches) and self.train_dataset.core.mixture.spec.stop.each_once:
            self._real_fraction = self._gather_real_fraction(batches, num_items)
        return batches, num_items

    def _gather_real_fraction(self, batches: list[Inputs], num_items: Any) -> torch.Tensor | None:
        """Return the fraction of an update's losses that are real, or None if it is not needed."""
        is_real = torch.tensor([batch.real_rows > 0 for batch in batches], device=self.args.device)
        if num_items is None:  # the update averages the mean losses of all batches
            return self.accelerator.gather(is_real.float()).mean()
        if not self.args.average_tokens_across_devices:  # it averages those of all ranks
            return self.accelerator.gather(is_real.any().float()[None]).mean()
        return None  # it averages over all labels, and padding has none

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one batch forward and backward, with packed documents kept apart.

        A batch that is all padding must run backward too, to keep the ranks in step. Its loss gets
        the weight 0, and the real batches' losses are scaled up so that it does not dilute them.
        """
        if self._probe_is_due:  # not before now is the model on its device, and sharded
            self._probe_is_due = False
            probed(model, self.args.device)
        if not isinstance(inputs, Inputs):
            return super().training_step(model, inputs, *args, **kwargs)
        self._mix_loader = inputs.loader
        keywords = self._model_keywords(inputs, model)
        weight: torch.Tensor | int
        if not inputs.real_rows:
            weight = 0
        elif self._real_fraction is not None:
            weight = 1 / self._real_fraction
        else:
            return super().training_step(model, keywords, *args, **kwargs)

        backward = self.accelerator.backward

        def weighted_backward(loss: torch.Tensor, **options: Any) -> Any:
            return backward(loss * weight, **options)

        with _patched(self.accelerator, "backward", weighted_backward):
            return super().training_step(model, keywords, *args, **kwargs) * weight

    def _model_keywords(self, inputs: Inputs, model: Any) -> dict[str, Any]:
        if inputs.needs_isolation:
            return isolate_documents(inputs, model, self.args.device, inputs.sequence_ids)
        return inputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Return the divisor of an update's summed loss: the number of labels that get a loss.

        Without any such label it is 1, since a loss of 0 / 0 would turn the weights into NaN.
        """
        if self._evaluation:
            return self._eval_num_items
        if not _are_from_mix(batch_samples):
            return super()._get_num_items_in_batch(batch_samples, device)
        targets = Targets(self)
        labels_of_batches = [targets.labels_in_loss(batch) for batch in batch_samples]
        if any(labels is None for labels in labels_of_batches):
            return None
        # Given as shift_labels, transformers counts them as they are.
        shifted = [{"labels": labels, "shift_labels": labels} for labels in labels_of_batches]
        num_items = super()._get_num_items_in_batch(shifted, device)
        return None if num_items is None else torch.where(num_items > 0, num_items, 1)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluate so that each sample of a mix counts once, and each label equally in the loss."""
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, MixDataLoader):
            return super().evaluation_loop(*arguments)
        output, evaluation = self._evaluate_mix(*arguments)
        loss_name = f"{metric_key_prefix}_loss"
        if loss_name not in output.metrics:
            return output
        output.metrics[loss_name], subset_losses = evaluation.mean_losses()
        if not subset_losses and dataloader.by_subset is not None:
            with _patched(self, "compute_metrics", None):
                _, evaluation = self._evaluate_mix(dataloader.by_subset, description, True)
            _, subset_losses = evaluation.mean_losses()
        for subset, loss in subset_losses.items():
            output.metrics.setdefault(f"{metric_key_prefix}_{subset}_loss", loss)
        return output

    def _evaluate_mix(self, *arguments: Any) -> tuple[Any, Evaluation]:
        """Run the evaluation loop of transformers, and return its output and our totals."""
        evaluation = Evaluation(self.accelerator, Parallelism(self))
        with (
            _patched(self, "_evaluation", evaluation),
            _patched(self, "gather_function", evaluation.gather),
            # Each rank's loss must be that of its own rows, since `evaluation` weights them.
            _patched(self.args, "average_tokens_across_devices", False),
        ):
            return super().evaluation_loop(*arguments), evaluation

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate one batch, with packed documents kept apart, and add its loss to the totals."""
        if not (self._evaluation and isinstance(inputs, Inputs)):
            return super().prediction_step(model, inputs, *args, **kwargs)
        num_labels = Targets(self).count(inputs)
        self._eval_num_items = self._loss_divisor(num_labels) if "labels" in inputs else None
        keywords = self._model_keywords(inputs, model)
        loss, *predictions = super().prediction_step(model, keywords, *args, **kwargs)
        if inputs.needs_isolation:
            model_shape = keywords["input_ids"].shape
            predictions = _restore_rows(predictions, model_shape, inputs["input_ids"].shape)
        labels = Targets(self).labels_in_loss(inputs)
        self._evaluation.add(inputs, loss, num_labels, predictions[0], labels)
        return loss, *predictions

    def _loss_divisor(self, num_labels: int) -> torch.Tensor | None:
        """Return the `num_items_in_batch` for an evaluation batch, or None if the loss takes none.

        DataParallel and context parallelism divide a batch among devices, and average their losses.
        Each device divides by an equal part of the labels, so that the average is the batch's loss.
        """
        if not (self.model_accepts_loss_kwargs or self.compute_loss_func):
            return None
        replicas = max(1, self.args.n_gpu)
        devices = replicas * Parallelism(self).context_size
        divisor = torch.tensor(max(1, num_labels) / devices, device=self.args.device)
        return divisor.expand(replicas, 1) if replicas > 1 else divisor


def _read_loader_state(checkpoint: Path) -> dict[str, Any]:
    """Return the state of the mix's loader that `Trainer.save_model` has put into a checkpoint."""
    # Without this method, transformers would skip the consumed batches a second time.
    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
        raise ConfigError(
            "resuming a mix needs a transformers with Trainer.get_resumed_dataloader, such as 5.27"
        )
    path = checkpoint / _STATE_FILE
    if not path.is_file():
        raise StateError(
            f"{checkpoint} has no {_STATE_FILE}. To start the data anew, set ignore_data_skip"
        )
    return json.loads(path.read_bytes())


def _read_global_step(checkpoint: Path) -> int:
    """Return the updates before a checkpoint. transformers counts from 0 if it has no state."""
    path = checkpoint / TRAINER_STATE_NAME
    return transformers.TrainerState.load_from_json(str(path)).global_step if path.is_file() else 0


def _stops_at_amount(dataset: Any) -> bool:
    return isinstance(dataset, Mixer) and bool(dataset.core.mixture.spec.stop.amount)


def _read_mark(checkpoint: Path) -> Mark:
    """Return a checkpoint's place in the history. It has one even if its position is ignored."""
    try:
        state = json.loads((checkpoint / _STATE_FILE).read_bytes())
        return SavedRun.parse(state).era.mark or Mark()
    except (OSError, ValueError, StateError):  # its steps are then named as untraced
        return Mark()


def _pad_token_id(model: Any) -> int | None:
    """Return the model's padding token, or None. Some configs give an invalid one, such as -1."""
    token_id = getattr(text_config(model), "pad_token_id", None)
    vocabulary_size = getattr(token_embedding(model), "num_embeddings", 0)
    if isinstance(token_id, int) and 0 <= token_id < vocabulary_size:
        return token_id
    return None


def _are_from_mix(batches: list[Any]) -> bool:
    return bool(batches) and isinstance(batches[0], Inputs)


def _restore_rows(values: Any, model_shape: tuple[int, ...], batch_shape: tuple[int, ...]) -> Any:
    """Reshape per-token tensors from the shape that the model got, maybe flat, to the batch's."""

    def restore(tensor: torch.Tensor) -> torch.Tensor:
        if not is_per_token(tensor, model_shape):
            return tensor
        return tensor.reshape(*batch_shape, *tensor.shape[2:])

    return recursively_apply(restore, values)


@contextlib.contextmanager
def _patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the duration of a block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
