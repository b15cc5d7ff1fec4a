"""Distillation, pruning and quantization, for the CIFAR-10 and ImageNet recipes."""

from official._moves import moved_attributes

__getattr__ = moved_attributes(__name__)
