"""Our throughput beside the peers', interleaved in one run. Run it on an idle machine.

    python -m benchmarks.speed resnet20 --data_dir CIFAR10_BINARY_DIR
    python -m benchmarks.speed resnet50 --steps 10
    python -m benchmarks.speed jpeg --data_dir CLASS_FOLDERS
    python -m benchmarks.speed bert_tiny --data_dir MRPC_DIR --steps 100
    python -m benchmarks.speed bert_base --data_dir MRPC_DIR --steps 4 --rounds 2
    python -m benchmarks.speed dcgan_mnist --data_dir MNIST_DIR --steps 20
    python -m benchmarks.speed dcgan_cifar --data_dir CIFAR10_BINARY_DIR --steps 12

It needs the `compare` extra.
"""

import argparse
from collections.abc import Callable
from functools import partial

from benchmarks.harness import TUNED_ALLOCATOR, Contender, compare

TORCH = "PyTorch, channels_last, tuned allocator"


def resnet20(data_dir: str, steps: int) -> list[Contender]:
    shared = ["--data_dir", data_dir, "--batch_size", 128]
    ours = [*shared, "--resnet_size", 20, "--num_gpus", 0, "--max_train_steps", steps + 1]
    peers = [*shared, "--steps", steps]
    return [
        Contender("cifar10_main", "official.resnet.cifar10_main", [*ours, "--max_eval_steps", 1]),
        Contender(TORCH, "benchmarks.peers.torch_resnet", [*peers, "--depth", 20], TUNED_ALLOCATOR),
        Contender("Keras `fit`, defaults", "benchmarks.peers.keras_resnet", peers),
    ]


def resnet50(data_dir: str, steps: int) -> list[Contender]:
    """Ours also decodes and crops a JPEG for each example; the peer reuses one batch."""
    ours = ["--batch_size", 16, "--use_synthetic_data", "--num_gpus", 0, "--max_eval_steps", 1]
    peer = ["--batch_size", 16, "--steps", steps, "--depth", 50]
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
    peer = "transformers on PyTorch, dynamic padding, fused AdamW, tuned allocator"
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


SUITES: dict[str, Callable[[str, int], list[Contender]]] = {
    "resnet20": resnet20,
    "resnet50": resnet50,
    "jpeg": jpeg,
    "bert_tiny": partial(bert, "google/bert_uncased_L-2_H-128_A-2"),
    "bert_base": partial(bert, "google-bert/bert-base-uncased"),
    "dcgan_mnist": partial(dcgan, "mnist"),
    "dcgan_cifar": partial(dcgan, "cifar"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data_dir", default="")
    parser.add_argument("--steps", type=int, default=50, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compare(SUITES[options.suite](options.data_dir, options.steps), options.rounds)


if __name__ == "__main__":
    main()
