"""Our throughput beside the peers', interleaved in one run. Run it on an idle machine.

    python -m benchmarks.speed all --data_dir DATA
    python -m benchmarks.speed resnet20 --data_dir CIFAR10_BINARY_DIR

The first prints the table of docs/results.md, from DATA's cifar10, mnist, imagenette and glue/MRPC.
It needs the `compare` extra, and a C++ compiler for torch.compile.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import HEADER, TUNED_ALLOCATOR, Contender, compare

TORCH = "PyTorch, channels_last"
RESNET20_FLOPS = 3 * 82.2e6
"""For an image: the forward pass, and twice that backward."""


def resnet20(data_dir: str, steps: int) -> list[Contender]:
    shared = ["--data_dir", data_dir, "--batch_size", 128]
    ours = [*shared, "--resnet_size", 20, "--num_gpus", 0, "--max_train_steps", steps + 1]
    peers = [*shared, "--steps", steps]

    def torch(name: str, *flags: str) -> Contender:
        arguments = [*peers, "--depth", 20, *flags]
        return Contender(name, "benchmarks.peers.torch_resnet", arguments, TUNED_ALLOCATOR)

    return [
        Contender("cifar10_main", "official.resnet.cifar10_main", [*ours, "--max_eval_steps", 1]),
        torch("PyTorch, eager", "--channels_first"),
        torch(TORCH),
        torch(f"{TORCH}, torch.compile", "--compile"),
        Contender("Keras `fit`, defaults", "benchmarks.peers.keras_resnet", peers),
    ]


def imagenet_resnet(depth: int, data_dir: str, steps: int) -> list[Contender]:
    """Ours also decodes and crops a JPEG for each example; the peer reuses one batch."""
    ours = ["--batch_size", 16, "--use_synthetic_data", "--num_gpus", 0, "--max_eval_steps", 1]
    peer = ["--batch_size", 16, "--steps", steps, "--depth", depth]
    ours += ["--resnet_size", depth]
    return [
        Contender("imagenet_main", "official.resnet.imagenet_main", [*ours, "--mts", steps + 1]),
        Contender(TORCH, "benchmarks.peers.torch_resnet", peer, TUNED_ALLOCATOR),
    ]


def jpeg(data_dir: str, steps: int) -> list[Contender]:
    shared = ["--data_dir", data_dir, "--batch_size", 64, "--steps", steps]
    return [
        Contender("imagenet_main.input_fn", "benchmarks.jpeg_input", shared),
        Contender("PyTorch DataLoader", "benchmarks.peers.torch_jpeg", shared, TUNED_ALLOCATOR),
    ]


def bert(name: str, data_dir: str, steps: int) -> list[Contender]:
    """Fine-tuning on MRPC."""
    shared = ["--data_dir", data_dir, "--batch_size", 32, "--init_checkpoint", name]
    ours = [*shared, "--task_name", "mrpc", "--do_train", "--num_gpus", 0, "--mts", steps + 1]
    peer = "transformers on PyTorch"
    return [
        Contender("run_classifier", "official.bert.run_classifier", ours, without_checkpoint=True),
        Contender(
            peer, "benchmarks.peers.torch_bert", [*shared, "--steps", steps], TUNED_ALLOCATOR
        ),
    ]


def dcgan(dataset: str, data_dir: str, steps: int) -> list[Contender]:
    shared = ["--dataset", dataset, "--data_dir", data_dir, "--batch_size", 128]
    ours = [*shared, "--num_gpus", 0, "--mts", steps + 1, "--eval_samples", 2]
    return [
        Contender("dcgan_main", "official.gan.dcgan_main", ours, without_checkpoint=True),
        Contender(
            TORCH, "benchmarks.peers.torch_dcgan", [*shared, "--steps", steps], TUNED_ALLOCATOR
        ),
    ]


class Suite(NamedTuple):
    contenders: Callable[[str, int], list[Contender]]
    folder: str
    steps: int


SUITES = {
    "resnet20": Suite(resnet20, "cifar10", 30),
    "resnet18": Suite(partial(imagenet_resnet, 18), "", 10),
    "resnet50": Suite(partial(imagenet_resnet, 50), "", 4),
    "jpeg": Suite(jpeg, "imagenette", 100),
    "bert_tiny": Suite(partial(bert, "google/bert_uncased_L-2_H-128_A-2"), "glue/MRPC", 100),
    "bert_base": Suite(partial(bert, "google-bert/bert-base-uncased"), "glue/MRPC", 3),
    "distilbert": Suite(partial(bert, "distilbert/distilbert-base-uncased"), "glue/MRPC", 5),
    "dcgan_mnist": Suite(partial(dcgan, "mnist"), "mnist", 20),
    "dcgan_cifar": Suite(partial(dcgan, "cifar"), "cifar10", 12),
}


def sgemm_peak(size: int = 2048) -> float:
    """FLOP/s of NumPy's best product of two float32 matrices, in thirty."""
    matrix, seconds = np.ones((size, size), np.float32), []
    for _ in range(30):
        start = time.perf_counter()
        np.matmul(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=["all", *SUITES])
    parser.add_argument("--data_dir", default="")
    parser.add_argument("--steps", type=int, help="timed in each round; default: the suite's own")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rates = {}
    print(HEADER)
    for name, suite in SUITES.items():
        if options.suite in ("all", name):
            inner = [suite.folder] if options.suite == "all" else []
            data_dir, steps = os.path.join(options.data_dir, *inner), options.steps or suite.steps
            rates[name] = compare(suite.contenders(data_dir, steps), options.rounds, name)
    if "resnet20" in rates:
        ours, peak = rates["resnet20"] * RESNET20_FLOPS, sgemm_peak()
        print(f"\nOur ResNet-20 runs at {ours / peak:.0%} of SGEMM's {peak / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
