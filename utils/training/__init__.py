"""The model_fn contract and what runs it: steps, replicas, checkpoints and optimizers."""

from official._moves import moved_attributes

__getattr__ = moved_attributes(__name__)
