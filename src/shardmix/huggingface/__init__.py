"""Mixes for transformers: its `Trainer` with a `Mixer` as a dataset, and packed batches as a model's inputs."""

from shardmix.huggingface.isolation import model_inputs
from shardmix.huggingface.trainer import Trainer

__all__ = ["Trainer", "model_inputs"]
