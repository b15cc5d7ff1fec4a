"""Our throughput beside the peers', interleaved in one run. Run it on an idle machine.

    python -m benchmarks.speed resnet20 --data_dir CIFAR10_BINARY_DIR
    python -m benchmarks.speed resnet50 --steps 10
    python -m benchmarks.speed jpeg --data_dir CLASS_FOLDERS

It needs the `compare` extra.
"""

import argparse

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


SUITES = {"resnet20": resnet20, "resnet50": resnet50, "jpeg": jpeg}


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
