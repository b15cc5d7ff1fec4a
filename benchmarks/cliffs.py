"""Looks for sizes at which a network's training step is far slower than it should be.

    python -m benchmarks.cliffs [--networks resnet18 MobileNetV2] [--dtypes float32]
    ONEDNN_MAX_CPU_ISA=AVX2 python -m benchmarks.cliffs    # as on a processor without AVX-512

It times the forward and backward pass for each image size, batch size and dtype. A cliff is a case
that takes half as long again as one of the same dtype with more or larger images. It exits with 1
if there is one.
"""

import argparse
import itertools
import time
from collections.abc import Callable

import keras
import tensorflow as tf

from official.models.resnet import cifar_architecture, imagenet_architecture
from official.resnet import networks
from official.utils.training.devices import runtime
from official.utils.training.step import onednn_workarounds

_ARCHITECTURES = {
    "resnet18": imagenet_architecture(18),
    "resnet20": cifar_architecture(20),
    "resnet50": imagenet_architecture(50),
}
_NOISE = 1.5


def build(name: str, size: int) -> keras.Model:
    offered = {"num_classes": 10, "image_size": size, "bn_momentum": 0.9, "data_format": None}
    if name in _ARCHITECTURES:
        return networks.build("resnet", offered | {"architecture": _ARCHITECTURES[name]}, {})
    return networks.build(name, offered, {"num_hidden_layers": 2} if name == "vit" else {})


def timer(network: keras.Model, size: int) -> Callable[[int], float]:
    """From a batch size to the seconds of the faster of two steps, after one to warm up."""

    @tf.function(input_signature=[tf.TensorSpec([None, size, size, 3])], autograph=False)
    def step(images: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(network(images, training=True)))
        with onednn_workarounds.avoiding_onednn_bugs():
            return list(tape.gradient(loss, network.trainable_variables))

    def seconds(batch_size: int) -> float:
        images, ends = tf.random.stateless_normal([batch_size, size, size, 3], [0, 0]), []
        for _ in range(3):
            step(images)
            ends.append(time.perf_counter())
        return min(later - earlier for earlier, later in itertools.pairwise(ends))

    return seconds


def cliffs(seconds: dict[tuple[int, int], float]) -> list[tuple[int, int]]:
    """Of the cases, by image size and batch size, those that a larger one is much faster than."""
    return [
        (size, batch)
        for (size, batch), own in seconds.items()
        if any(s >= size and b >= batch and own > _NOISE * t for (s, b), t in seconds.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--networks", nargs="+", default=[*_ARCHITECTURES, "fast", "vit"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "mixed_bfloat16"])
    parser.add_argument("--image_sizes", nargs="+", type=int, default=[32, 64, 96])
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[2, 16])
    options, found = parser.parse_args(), False
    runtime.keep_freed_memory()
    cases = list(itertools.product(options.image_sizes, options.batch_sizes))
    print("| Network | dtype | " + " | ".join(f"{b} of {s} px, ms" for s, b in cases) + " |")
    print("|---" * (2 + len(cases)) + "|")
    for name, dtype in itertools.product(options.networks, options.dtypes):
        keras.config.set_dtype_policy(dtype)
        timers = {size: timer(build(name, size), size) for size in options.image_sizes}
        seconds = {(size, batch): timers[size](batch) for size, batch in cases}
        slow = cliffs(seconds)
        cells = (f"{1e3 * seconds[case]:.0f}{' CLIFF' * (case in slow)}" for case in cases)
        print(f"| {name} | {dtype} | {' | '.join(cells)} |", flush=True)
        found |= bool(slow)
    raise SystemExit(int(found))


if __name__ == "__main__":
    main()
