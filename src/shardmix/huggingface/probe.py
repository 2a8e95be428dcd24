"""Finds out by experiment whether a model keeps the documents of a packed row apart.

A short test document is packed behind a prefix document, and then behind a different one. What the
model computes for it must be the same both times, and the same as when it stands alone.

The inputs of the model's layers are compared as well as its logits. A leak is large there even if
an output projection starts at zero, or if 16-bit rounding hides it before the logits.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from shardmix.huggingface.layouts import (
    Keywords,
    Layout,
    apply_layout,
    no_cache_keywords,
)
from shardmix.huggingface.models import ForwardSignature, token_embedding, without_replication
from shardmix.process.flattening import is_per_token, segment_numbers
from shardmix.process.transforms import seeded
from shardmix.util.arrays import ceil_div

_TRIALS = 5  # test documents, each in rows of its own
# These add up to a prime, so that no other axis of a tensor is likely to be taken for the tokens'.
_PREFIX_LENGTH = 7
_DOCUMENT_LENGTH = 4
_MAX_FEATURES = 256  # that are kept of each activation
_MAX_TOKEN_ID = 1000  # the last tokens of a vocabulary are often untrained
# The largest factor by which one layer amplifies the rounding errors of those before it.
_ERROR_GROWTH = 8
# The largest relative difference that an input of another shape may cause, even with 8-bit matmuls.
_MAX_RESHAPE_ERROR = 0.1

# The test documents' activations, by layer name and call number, in the order of execution. Each
# has the shape [rows, _DOCUMENT_LENGTH, features].
Activations: TypeAlias = dict[tuple[str, int], torch.Tensor]


class Probe:
    """Tries layouts on one model.

    It leaves the weights, gradients, training modes and random generators as they were. Its inputs
    depend on the model alone, so all ranks of a sharded model make the same calls.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = without_replication(model)
        self._device = device
        self._signature = ForwardSignature(model)
        self._epsilon = 1e-5  # the relative rounding error. It grows when narrower dtypes are seen
        token_counts = [2 * _TRIALS, _TRIALS * _DOCUMENT_LENGTH]
        prefix_tokens, document_tokens = self._pick_tokens(sum(token_counts)).split(token_counts)
        # A prefix repeats one token. Their leaks then add up, where those of several might cancel.
        self._prefixes = prefix_tokens[:, None].repeat(1, _PREFIX_LENGTH)
        self._documents = document_tokens.view(_TRIALS, _DOCUMENT_LENGTH)

    def run_unpacked(self) -> Activations:
        """Return the activations of the test documents alone, given only the required inputs."""
        return self._run_alone(self._documents)

    def check_layout(self, layout: Layout, unpacked: Activations) -> str | None:
        """Return what is wrong with the model's results in a layout, or None if they are right."""
        fields = self._pack([self._prefixes, self._documents.repeat(2, 1)])
        given = self._select(fields, "input_ids", "position_ids")
        keywords = apply_layout(layout, given, self._model, self._signature)
        packed = self._run(keywords, fields["input_ids"].shape)
        if not packed.keys() & unpacked.keys():
            return "it computes nothing that has an entry for each token, so they cannot be checked"
        if not all(values.isfinite().all() for values in packed.values()):
            return "its results are not finite, so they cannot be checked"
        after_one_prefix = {layer: values[:_TRIALS] for layer, values in packed.items()}
        after_other_prefix = {layer: values[_TRIALS:] for layer, values in packed.items()}
        if _differ(after_one_prefix, after_other_prefix, 2 * self._epsilon):
            return "its results for a document change with the document before it"
        # Kernels round differently for another shape, so this comparison is looser.
        if _differ(after_one_prefix, unpacked, min(100 * self._epsilon, _MAX_RESHAPE_ERROR)):
            return "its results for a document are not those that the document has alone"
        return None

    def looks_ahead(self, unpacked: Activations) -> bool:
        """Return whether the results for a token change with a later one, as in an encoder."""
        documents = self._documents.clone()
        documents[:, -1] = self._prefixes[:_TRIALS, 0]
        changed = self._run_alone(documents)
        before = {layer: values[:, :-1] for layer, values in unpacked.items()}
        after = {layer: values[:, :-1] for layer, values in changed.items()}
        return _differ(before, after, 2 * self._epsilon)

    def _run_alone(self, documents: torch.Tensor) -> Activations:
        fields = self._pack([documents])
        keywords = self._select(fields, "input_ids")
        keywords |= no_cache_keywords(self._model, self._signature)
        return self._run(keywords, fields["input_ids"].shape)

    def _pick_tokens(self, count: int) -> torch.Tensor:
        """Return ordinary token ids in a fixed random order, distinct if there are enough."""
        embedding = token_embedding(self._model)
        stop = min(getattr(embedding, "num_embeddings", 16), _MAX_TOKEN_ID)
        ids = torch.arange(stop // 4, stop, device="cpu")  # special tokens tend to come first
        padding_id = getattr(embedding, "padding_idx", None)
        if padding_id is not None:
            ids = ids[ids != padding_id]
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0), device="cpu")
        return ids[order].repeat(count)[:count]

    def _pack(self, parts: list[torch.Tensor]) -> Keywords:
        """Return a packed batch, each of whose rows has one document from each of the tensors."""
        input_ids = torch.cat(parts, 1)
        positions = torch.cat([torch.ones_like(part).cumsum(1) - 1 for part in parts], 1)
        fields = {
            "input_ids": input_ids,
            "position_ids": positions,
            "sequence_ids": segment_numbers(positions),
            "labels": input_ids.clone(),
        }
        return {name: values.to(self._device) for name, values in fields.items()}

    def _select(self, fields: Keywords, *names: str) -> Keywords:
        """Return the named fields, and any others that the model requires."""
        wanted = {*names, *self._signature.required}
        return {name: value for name, value in fields.items() if name in wanted}

    def _run(self, keywords: Keywords, batch_shape: tuple[int, ...]) -> Activations:
        """Call the model, and record the inputs of its leaf modules and its outputs.

        `batch_shape` is [rows, length] before any layout has flattened the rows.
        """
        activations: Activations = {}
        calls: Counter[str] = Counter()
        input_shape = keywords["input_ids"].shape

        def record(layer: str, value: Any) -> None:
            if not _is_activation(value, input_shape):
                return
            self._epsilon = max(self._epsilon, _epsilon_of(value))
            stride = ceil_div(value.shape[-1], _MAX_FEATURES)
            in_rows = value[..., ::stride].reshape(*batch_shape, -1)
            test_document = in_rows[:, -_DOCUMENT_LENGTH:]
            calls[layer] += 1
            activations[layer, calls[layer]] = test_document.to("cpu", torch.float32, copy=True)

        def record_input(layer: str, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
            if args:
                record(layer, args[0])

        with contextlib.ExitStack() as stack:
            stack.enter_context(_without_side_effects(self._model, self._device))
            for name, module in self._model.named_modules():
                is_leaf = next(module.children(), None) is None
                if is_leaf and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    hook = module.register_forward_pre_hook(functools.partial(record_input, name))
                    stack.callback(hook.remove)
            for value in _output_values(_call_without_hooks(self._model, keywords)):
                record("outputs", value)
        return activations


def _is_activation(value: Any, input_shape: tuple[int, ...]) -> bool:
    """Return whether a value is a plain float tensor of shape [rows, length, features]."""
    if type(value) is not torch.Tensor or value.ndim != 3:
        return False
    return is_per_token(value, input_shape) and value.is_floating_point() and value.numel() > 0


def _differ(first: Activations, second: Activations, tolerance: float) -> bool:
    """Return whether two runs differ by more than rounding explains.

    Rounding errors grow from layer to layer, and now and then route a token to another expert. A
    leak, in contrast, appears all at once: in one layer, and in every trial.
    """
    error_so_far = 0.0
    for layer, values in first.items():
        other_values = second.get(layer)
        if other_values is None or other_values.shape != values.shape:
            continue
        norms = torch.maximum(values.norm(dim=-1), other_values.norm(dim=-1)).clamp(min=1e-30)
        relative_errors = (values - other_values).norm(dim=-1) / norms  # [trials, tokens]
        error_in_every_trial = relative_errors.amin(0).max()
        if error_in_every_trial > tolerance + _ERROR_GROWTH * error_so_far:
            return True
        typical_error = float(relative_errors.median(0).values.max())
        error_so_far = max(error_so_far, typical_error)
    return False


def _epsilon_of(values: torch.Tensor) -> float:
    """Return the relative rounding error to expect in a tensor, at most that of bfloat16."""
    epsilon = torch.finfo(values.dtype).eps
    if values.device.type != "cpu":  # as with TF32, float32 may be multiplied with float16's bits
        epsilon = max(epsilon, torch.finfo(torch.float16).eps)
    return min(epsilon, torch.finfo(torch.bfloat16).eps)


def _call_without_hooks(model: Any, keywords: Keywords) -> Any:
    """Call the model, but skip the hooks on its root module, which are meant for real batches.

    The exception is FSDP2, which needs its hooks to gather the weights.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    is_sharded = isinstance(model, getattr(fsdp, "FSDPModule", ()))
    return model(**keywords) if is_sharded else model.forward(**keywords)


def _output_values(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


@contextlib.contextmanager
def _without_side_effects(model: Any, device: torch.device) -> Iterator[None]:
    """Turn off dropout, gradients and compilation, and then restore all that a call may change."""
    training_modules = [module for module in model.modules() if module.training]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(seeded(0))
        if device.type != "cpu":
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Weights that autocast has cached under no_grad would give the next call no gradients.
        stack.callback(torch.clear_autocast_cache)
        for module in training_modules:
            module.training = False  # eval() may do more, such as merging adapters into the weights
            stack.callback(setattr, module, "training", True)
        yield
