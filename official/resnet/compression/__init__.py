"""Distillation, pruning and quantization, for the CIFAR-10 and ImageNet recipes."""
