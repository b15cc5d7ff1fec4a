"""Our throughput beside the peers', interleaved in one run. Run it on an idle machine.

    python -m benchmarks.speed all --data_dir DATA
    python -m benchmarks.speed resnet20 --data_dir CIFAR10_BINARY_DIR

The first prints the table of docs/results.md, from DATA's cifar10, mnist, imagenette and glue/MRPC.
It needs the `compare` extra, and a C++ compiler for torch.compile.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.harness import HEADER, TUNED_ALLOCATOR, Contender, compare

TORCH = "PyTorch, channels_last"


def torch_resnets(*arguments: object) -> list[Contender]:
    """PyTorch's two fastest set-ups."""
    peer = partial(Contender, module="benchmarks.peers.torch_resnet", environment=TUNED_ALLOCATOR)
    return [
        peer(TORCH, arguments=arguments),
        peer(f"{TORCH}, torch.compile", arguments=[*arguments, "--compile"]),
    ]


def resnet20(dtype: str, data_dir: str, steps: int) -> list[Contender]:
    shared = ["--data_dir", data_dir, "--batch_size", 128, "--dtype", dtype]
    ours = [*shared, "--resnet_size", 20, "--num_gpus", 0, "--max_train_steps", steps + 1]
    return [
        Contender("cifar10_main", "official.resnet.cifar10_main", [*ours, "--max_eval_steps", 1]),
        *torch_resnets(*shared, "--steps", steps, "--depth", 20),
    ]


def resnet20_defaults(data_dir: str, steps: int) -> list[Contender]:
    """Beside what a user of PyTorch or Keras gets without tuning."""
    peers = ["--data_dir", data_dir, "--batch_size", 128, "--steps", steps]
    eager = [*peers, "--depth", 20, "--channels_first"]
    return [
        resnet20("fp32", data_dir, steps)[0],
        Contender("PyTorch, eager", "benchmarks.peers.torch_resnet", eager, TUNED_ALLOCATOR),
        Contender("Keras `fit`, defaults", "benchmarks.peers.keras_resnet", peers),
    ]


def resnet20_replicas(data_dir: str, steps: int) -> list[Contender]:
    """A replica on each of two cores, beside the default: one replica whose ops use both."""
    alone = resnet20("fp32", data_dir, steps)[0]
    arguments = [*alone.arguments, "--num_gpus", 2, "--intra", 1]
    return [Contender("cifar10_main, two replicas", alone.module, arguments), alone]


def imagenet_resnet(depth: int, data_dir: str, steps: int) -> list[Contender]:
    """Ours also decodes and crops a JPEG for each example; the peer reuses one batch."""
    shared = ["--batch_size", 16]
    ours = [*shared, "--resnet_size", depth, "--use_synthetic_data", "--num_gpus", 0]
    ours += ["--max_eval_steps", 1, "--mts", steps + 1]
    return [
        Contender("imagenet_main", "official.resnet.imagenet_main", ours),
        *torch_resnets(*shared, "--steps", steps, "--depth", depth),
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
    "resnet20": Suite(partial(resnet20, "fp32"), "cifar10", 30),
    "resnet20_defaults": Suite(resnet20_defaults, "cifar10", 30),
    "resnet20_replicas": Suite(resnet20_replicas, "cifar10", 30),
    "resnet20_bf16": Suite(partial(resnet20, "bf16"), "cifar10", 30),
    "resnet18": Suite(partial(imagenet_resnet, 18), "", 24),
    "resnet34": Suite(partial(imagenet_resnet, 34), "", 14),
    "resnet50": Suite(partial(imagenet_resnet, 50), "", 10),
    "jpeg": Suite(jpeg, "imagenette", 100),
    "bert_tiny": Suite(partial(bert, "google/bert_uncased_L-2_H-128_A-2"), "glue/MRPC", 100),
    "bert_base": Suite(partial(bert, "google-bert/bert-base-uncased"), "glue/MRPC", 3),
    "distilbert": Suite(partial(bert, "distilbert/distilbert-base-uncased"), "glue/MRPC", 5),
    "dcgan_mnist": Suite(partial(dcgan, "mnist"), "mnist", 20),
    "dcgan_cifar": Suite(partial(dcgan, "cifar"), "cifar10", 12),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=["all", *SUITES])
    parser.add_argument("--data_dir", default="")
    parser.add_argument("--steps", type=int, help="timed in each round; default: the suite's own")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(HEADER)
    for name, suite in SUITES.items():
        if options.suite in ("all", name):
            inner = [suite.folder] if options.suite == "all" else []
            data_dir, steps = os.path.join(options.data_dir, *inner), options.steps or suite.steps
            compare(suite.contenders(data_dir, steps), options.rounds, name)


if __name__ == "__main__":
    main()
