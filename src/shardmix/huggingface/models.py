"""Inspects a model through its wrappers, such as DDP, FSDP, PEFT and torch.compile."""

import inspect
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel


def without_replication(model: Any) -> Any:
    """Unwrap DDP, DataParallel and torch.compile, none of which changes what a model computes."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return without_replication(model.module)
    uncompiled = getattr(model, "_orig_mod", None)  # torch.compile has no public name for this
    return model if uncompiled is None else without_replication(uncompiled)


def base_model(model: Any) -> Any:
    """Unwrap FSDP, DeepSpeed and PEFT too, down to the model whose `forward` names its inputs."""
    model = extract_model_from_parallel(without_replication(model), keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_config(model: Any) -> Any:
    """Return the config of a model's language part, or None if it is no transformers model."""
    config = getattr(base_model(model), "config", None)
    if config is None or not hasattr(config, "get_text_config"):
        return None
    return config.get_text_config()


def is_causal(model: Any) -> bool:
    """Return whether a transformers model is decoder-only, and so predicts its next input id."""
    model = base_model(model)
    return (
        hasattr(model, "can_generate")
        and model.can_generate()
        and not model.config.is_encoder_decoder
    )


def token_embedding(model: Any) -> Any:
    """Return the module that looks up a model's token ids, or None if it has none."""
    model = base_model(model)
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        embeddings = (part for part in model.modules() if isinstance(part, torch.nn.Embedding))
        return next(embeddings, None)


class ForwardSignature:
    """The keywords that a model's `forward` takes.

    Attributes:
        named: The parameters that it names, as opposed to ``*args`` and ``**kwargs``.
        required: Those among them that have no default.
    """

    def __init__(self, model: Any) -> None:
        self.named: set[str] = set()
        self.required: set[str] = set()
        self._has_kwargs = False
        for name, parameter in inspect.signature(base_model(model).forward).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._has_kwargs = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self.named.add(name)
                if parameter.default is parameter.empty:
                    self.required.add(name)

    def takes(self, name: str) -> bool:
        """Return whether the model can be called with this keyword."""
        return self._has_kwargs or name in self.named
