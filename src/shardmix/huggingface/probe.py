"""Finds out by experiment whether a model keeps the documents of a packed row apart.

A short document follows two different ones in turn. What the model computes for it must be the same both times, and
the same as when it stands alone. The inputs of the model's layers are compared as well as its logits. A leak is large
there even if an output projection starts at zero, or if 16 bits round it away before the logits.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from shardmix.huggingface.layouts import (
    Keywords,
    Layout,
    arranged,
    document_numbers,
    is_per_token,
    without_cache,
)
from shardmix.huggingface.models import Arguments, token_embedding, without_replication
from shardmix.process.transforms import seeded

_TRIALS = 5
_FIRST_LENGTH, _SECOND_LENGTH = (
    7,
    4,
)  # their sum is a prime, which no other axis of a tensor is likely to be
_FEATURES = 256  # about as many of each activation are kept
_IDS = 1000  # the probe's tokens are among the first of the vocabulary, since the last ones are often untrained
_GROWTH = (
    8  # the most by which one layer enlarges the differences that rounding has caused before it
)
_MOST_ROUNDING = (
    0.1  # that a call of another shape may cause, also in a model that multiplies with 8 bits
)

# By layer and call, in the order of execution. Each is [rows, tokens of the second document, features].
Activations: TypeAlias = dict[tuple[str, int], torch.Tensor]


class Probe:
    """Tries layouts on one model. It leaves the weights, gradients, modes and random generators as they were.

    The inputs depend on the model alone, so all ranks of a sharded model make the same calls.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device, self._arguments = (
            without_replication(model),
            device,
            Arguments(model),
        )
        self._precision = (
            1e-5  # the relative error of rounding, which grows with the types that are seen
        )
        tokens = self._some_tokens(_TRIALS * (2 + _SECOND_LENGTH))
        first_tokens, second_tokens = tokens.split([2 * _TRIALS, _TRIALS * _SECOND_LENGTH])
        self._first = first_tokens[:, None].repeat(
            1, _FIRST_LENGTH
        )  # equal tokens add up, where others would cancel
        self._second = second_tokens.view(_TRIALS, _SECOND_LENGTH)

    def alone(self) -> Activations:
        """Return what the model computes for the second documents by themselves, given no more than it requires."""
        fields = self._fields([self._second])
        keywords = {
            name: fields[name] for name in fields.keys() & {"input_ids", *self._arguments.required}
        }
        return self._activations(
            keywords | without_cache(self._model, self._arguments), fields["input_ids"].shape
        )

    def fault_of(self, layout: Layout, alone: Activations) -> str | None:
        """Return what is wrong with the model's results in this layout, or None if they are right."""
        fields = self._fields([self._first, self._second.repeat(2, 1)])
        given = {
            name: fields[name]
            for name in fields.keys() & {"input_ids", "position_ids", *self._arguments.required}
        }
        keywords = arranged(given, layout, self._model, self._arguments)
        packed = self._activations(keywords, fields["input_ids"].shape)
        after_one = {layer: values[:_TRIALS] for layer, values in packed.items()}
        after_another = {layer: values[_TRIALS:] for layer, values in packed.items()}
        if not packed.keys() & alone.keys():
            return "it computes nothing that has an entry for each token, so they cannot be checked"
        if not all(values.isfinite().all() for values in packed.values()):
            return "its results are not finite, so they cannot be checked"
        if _differ(after_one, after_another, 2 * self._precision):
            return "its results for a document change with the document before it"
        if _differ(after_one, alone, min(100 * self._precision, _MOST_ROUNDING)):
            return "its results for a document are not those that the document has alone"
        return None

    def _some_tokens(self, count: int) -> torch.Tensor:
        embedding = token_embedding(self._model)
        size = min(getattr(embedding, "num_embeddings", 16), _IDS)
        ids = torch.arange(size // 4, size, device="cpu")  # special tokens tend to come first
        if (padding := getattr(embedding, "padding_idx", None)) is not None:
            ids = ids[ids != padding]
        shuffled = ids[
            torch.randperm(len(ids), generator=torch.Generator().manual_seed(0), device="cpu")
        ]
        return shuffled.repeat(count)[:count]

    def _fields(self, documents: list[torch.Tensor]) -> Keywords:
        """Return a packed batch whose rows have one document from each of these tensors."""
        ids = torch.cat(documents, 1)
        positions = torch.cat(
            [torch.ones_like(document).cumsum(1) - 1 for document in documents], 1
        )
        numbers = document_numbers(positions)
        fields = {
            "input_ids": ids,
            "position_ids": positions,
            "sequence_ids": numbers,
            "labels": ids.clone(),
        }
        return {name: values.to(self._device) for name, values in fields.items()}

    def _activations(self, keywords: Keywords, rows_and_length: tuple[int, ...]) -> Activations:
        """Call the model, and keep what its innermost layers get and what it returns for each row's last document."""
        activations: Activations = {}
        calls: Counter[str] = Counter()
        shape = keywords["input_ids"].shape

        def keep(layer: str, value: Any) -> None:
            if type(value) is not torch.Tensor or not is_per_token(value, shape) or value.ndim != 3:
                return
            if not value.is_floating_point() or not value.numel():
                return
            self._precision = max(self._precision, _precision_of(value))
            sampled = value[..., :: -(-value.shape[-1] // _FEATURES)]
            last_document = sampled.reshape(*rows_and_length, -1)[:, -_SECOND_LENGTH:]
            calls[layer] += 1
            activations[layer, calls[layer]] = last_document.to("cpu", torch.float32, copy=True)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_without_traces(self._model, self._device))
            for name, module in self._model.named_modules():
                if next(module.children(), None) is None and not isinstance(
                    module, torch.jit.ScriptModule
                ):
                    hook = module.register_forward_pre_hook(
                        lambda _, args, name=name: keep(name, next(iter(args), 0))
                    )
                    stack.callback(hook.remove)
            for value in _results(_call(self._model, keywords)):
                keep("results", value)
        return activations


def _differ(one: Activations, other: Activations, tolerance: float) -> bool:
    """Return whether two runs differ by more than rounding explains.

    Rounding grows from layer to layer, and now and then sends a token to another expert. A fault appears all at once,
    in one layer and in every trial.
    """
    rounding = 0.0
    for layer, values in one.items():
        if layer not in other or other[layer].shape != values.shape:
            continue
        size = torch.maximum(values.norm(dim=-1), other[layer].norm(dim=-1)).clamp(min=1e-30)
        differences = (values - other[layer]).norm(dim=-1) / size  # [trials, tokens]
        if differences.amin(0).max() > tolerance + _GROWTH * rounding:
            return True
        rounding = max(rounding, float(differences.median(0).values.max()))
    return False


def _precision_of(values: torch.Tensor) -> float:
    """Accelerators may multiply float32 with no more bits than float16 has."""
    least = 0.0 if values.device.type == "cpu" else torch.finfo(torch.float16).eps
    return min(max(torch.finfo(values.dtype).eps, least), torch.finfo(torch.bfloat16).eps)


def _call(model: Any, keywords: Keywords) -> Any:
    """The model's own hooks are meant for real batches, and are left out. FSDP2 needs them to gather the weights."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    is_sharded = isinstance(model, getattr(fsdp, "FSDPModule", ()))
    return model(**keywords) if is_sharded else model.forward(**keywords)


def _results(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


@contextlib.contextmanager
def _without_traces(model: Any, device: torch.device) -> Iterator[None]:
    """Turn off dropout, gradients and compiling, and afterwards put back whatever a call may have changed."""
    in_training = [module for module in model.modules() if module.training]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(seeded(0))
        if device.type != "cpu":
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(
            torch.clear_autocast_cache
        )  # weights that were cast here would give the next call no gradients
        for module in in_training:
            module.training = False  # eval() may do more, such as merging adapters into the weights
            stack.callback(setattr, module, "training", True)
        yield
