"""What the rest of this package needs to know about a model, seen through its wrappers."""

import inspect
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel


def without_replication(model: Any) -> Any:
    """Return the model inside DDP, DataParallel and torch.compile, none of which changes what it computes."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return without_replication(model.module)
    if hasattr(model, "_orig_mod"):
        return without_replication(model._orig_mod)
    return model


def base_model(model: Any) -> Any:
    """Return the model whose `forward` names the arguments, from inside FSDP, DeepSpeed and PEFT too."""
    model = extract_model_from_parallel(without_replication(model), keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_config(model: Any) -> Any:
    """Return the config of a model's language part, or None if the model is not one of transformers."""
    config = getattr(base_model(model), "config", None)
    return (
        config.get_text_config()
        if config is not None and hasattr(config, "get_text_config")
        else None
    )


def is_causal(model: Any) -> bool:
    """Return whether a model of transformers predicts the next of its own input_ids."""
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
        return next(
            (module for module in model.modules() if isinstance(module, torch.nn.Embedding)), None
        )


class Arguments:
    """The arguments of a model's `forward`: those that it has `named`, and among them the `required` ones."""

    def __init__(self, model: Any) -> None:
        parameters = inspect.signature(base_model(model).forward).parameters.values()
        single = [
            each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        self.named = {each.name for each in single}
        self.required = {each.name for each in single if each.default is each.empty}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def takes(self, name: str) -> bool:
        """Return whether the model can be called with this keyword."""
        return self._takes_any or name in self.named
