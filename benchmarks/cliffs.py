"""Looks for sizes at which training or prediction is far slower than it should be.

    python -m benchmarks.cliffs [--networks resnet18 MobileNetV2] [--dtypes float32]
    ONEDNN_MAX_CPU_ISA=AVX2 python -m benchmarks.cliffs    # as on a processor without AVX-512
    python -m benchmarks.cliffs --inference    # runs with AVX-512, if there is any, and without

It times the forward and backward pass for each image size, batch size and dtype. With --inference
it times a loaded model on batches of 1, 2 and 3, and on a photo of 12 megapixels. A cliff is a case
that takes half as long again as one with more or larger images, or a rotated photo that takes three
times as long as the upright one. It exits with 1 if there is one.
"""

import argparse
import io
import itertools
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image

from official.models.resnet import cifar_architecture, imagenet_architecture
from official.resnet import imagenet_main, networks
from official.utils.loaded.images import ImageModel
from official.utils.run.finished import FinishedModel
from official.utils.training.devices import runtime
from official.utils.training.step import onednn_workarounds

_ARCHITECTURES = {
    "resnet18": imagenet_architecture(18),
    "resnet20": cifar_architecture(20),
    "resnet50": imagenet_architecture(50),
}
_NOISE = 1.5
_ROTATION = 3  # to transpose a photo takes about as long as to decode and classify it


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


def untrained(name: str) -> ImageModel:
    """A loaded model for 224 pixels, with the preprocessing of timm's weights."""
    depth = name.removeprefix("resnet")
    given = {"resnet_size": int(depth)} if depth.isdecimal() else {"network": name}
    params = imagenet_main.model_fn.resolve(given | {"resize_method": "pil_bicubic"})
    return ImageModel(FinishedModel(imagenet_main.model_fn, params, None))


def photo(width: int, height: int, orientation: int = 1) -> bytes:
    coarse = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(coarse).resize((width, height)).save(file, "JPEG", exif=exif)
    return file.getvalue()


def inference(names: list[str]) -> bool:
    """Prints the table for this process's instruction set, and returns whether it has a cliff."""
    cases = {f"Batch of {count}": [photo(400, 300)] * count for count in (1, 2, 3)}
    cases |= {"12 megapixels": [photo(4000, 3000)], "Rotated": [photo(4000, 3000, 6)]}
    limit, found = os.environ.get("ONEDNN_MAX_CPU_ISA", "any instructions"), False
    print(f"\n| Network, with {limit} | " + " | ".join(f"{each}, ms" for each in cases) + " |")
    print("|---" * (1 + len(cases)) + "|")
    for name in names:
        predict = untrained(name).predict
        times = (timeit.repeat(partial(predict, x), number=1, repeat=4) for x in cases.values())
        *batches, large, rotated = seconds = [min(each) for each in times]
        slow = [own > _NOISE * min(batches[n:]) for n, own in enumerate(batches)]
        slow += [large > _NOISE * rotated, rotated > _ROTATION * large]
        cells = (f"{1e3 * t:.0f}{' CLIFF' * x}" for t, x in zip(seconds, slow, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        found |= any(slow)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--networks", nargs="+")
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "mixed_bfloat16"])
    parser.add_argument("--image_sizes", nargs="+", type=int, default=[32, 64, 96])
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[2, 16])
    options, found = parser.parse_args(), False
    runtime.keep_freed_memory()
    if options.inference:
        found = inference(options.networks or ["resnet18", "resnet50", "vit", "MobileNetV2"])
        if "ONEDNN_MAX_CPU_ISA" not in os.environ:  # which oneDNN reads once
            limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
            found |= bool(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=limited))
        raise SystemExit(int(found))
    names = options.networks or [*_ARCHITECTURES, "fast", "vit"]
    cases = list(itertools.product(options.image_sizes, options.batch_sizes))
    print("| Network | dtype | " + " | ".join(f"{b} of {s} px, ms" for s, b in cases) + " |")
    print("|---" * (2 + len(cases)) + "|")
    for name, dtype in itertools.product(names, options.dtypes):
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
