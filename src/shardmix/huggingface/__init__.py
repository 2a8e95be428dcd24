"""Connects shardmix to Hugging Face transformers.

`Trainer` takes a `Mixer` as a dataset. For your own training loop, `model_inputs` turns a packed
batch into keywords with which a model keeps the documents of a row apart.
"""

from shardmix.huggingface.isolation import model_inputs
from shardmix.huggingface.trainer import Trainer

__all__ = ["Trainer", "model_inputs"]
