"""Trains, prunes, distils and quantizes ResNets on CIFAR-10, and prints a table of the results.

    python -m benchmarks.compression --data_dir CIFAR10_DIR --output_dir runs/compression

It needs the `litert` extra. A rerun skips what is finished. Latency needs an idle machine.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from official.resnet import cifar10_main, prune
from official.resnet.compression import pruning
from official.resnet.compression.trained import TrainedResNet
from official.utils.commands import export
from official.utils.export import litert
from official.utils.logs import console

SLIM_RATIO = 0.5
SEEDS = (0, 1)


def train(folder: Path, data_dir: str, *flags: object) -> Path:
    if not (folder / "result.json").exists() or "export" not in read(folder / "result.json"):
        command = [sys.executable, "-m", cifar10_main.__name__, "--model_dir", folder]
        command += ["--data_dir", data_dir, "--lr_schedule", "cosine", *flags]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return folder


def read(path: Path) -> dict:
    return dict(json.loads(path.read_text()))


def dead_channel_error(parent: Path, data_dir: str) -> float:
    """The largest change in a logit from removing the channels to prune, once they are zeroed."""
    network = TrainedResNet(str(parent)).network()
    for name, kept in pruning.channels_to_keep(network, SLIM_RATIO).items():
        norm = network.get_layer(name)
        for variable in (norm.gamma, norm.beta):
            variable.assign(variable * np.isin(np.arange(variable.shape[0]), kept))
    images = next(iter(cifar10_main.input_fn(False, data_dir, 256)))[0]
    return float(np.abs(pruning.pruned(network, SLIM_RATIO)(images) - network(images)).max())


def print_files(runs: dict[str, Path], data_dir: str) -> None:
    rows, runners = [], []
    image = next(iter(cifar10_main.input_fn(False, data_dir, 1)))[0].numpy()[0]
    for label, folder in runs.items():
        trained = TrainedResNet(str(folder))
        cost = pruning.cost(trained.network(), 32)
        kinds = ("int8",) if trained.run.settings["enable_quantize"] else ("float32", "int8")
        for kind in kinds:
            if not (path := folder.with_name(f"{folder.name}_{kind}.tflite")).exists():
                export.export(str(folder), "litert", str(path), int8=kind == "int8")
        report = read(folder.with_name(f"{folder.name}_int8.tflite.json"))
        for kind in kinds:
            content = folder.with_name(f"{folder.name}_{kind}.tflite").read_bytes()
            runners += [litert.Runner(content, xnnpack=each) for each in (True, False)]
            rows.append(
                f"| {label} | {kind} | {report[kind]['accuracy']:.2%} | {cost['parameters']:,} "
                f"| {cost['flops'] / 1e6:.1f} M | {report[kind]['bytes']:,} |"
            )
    for runner in runners:
        runner(image)
    head = ("Network", "File", "Accuracy", "Parameters", "FLOPs", "Bytes", "XNNPACK", "Built-in")
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for row, both in zip(rows, np.reshape(litert.latencies_ms(runners), (-1, 2)), strict=True):
        print(f"{row} {both[0]:.2f} ms | {both[1]:.2f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    options = parser.parse_args()
    root, data = options.output_dir, options.data_dir

    sparse = ("--gap_train", "--gap_lambda", 1e-3)
    parent = train(root / "parent", data, "--resnet_size", 20, "--train_epochs", 8, *sparse)
    if not (root / "pruned").exists():
        prune.prune(str(parent), SLIM_RATIO, str(root / "pruned"))
    slim = ("--gap_ft", "--pruned_dir", root / "pruned")
    tuned = train(root / "tuned", data, *slim, "--train_epochs", 3, "--learn_rate", 0.03)
    quantize = ("--enable_quantize", "--pmcp", tuned)
    aware = train(root / "aware", data, *quantize, "--train_steps", 100, "--learn_rate", 1e-3)
    students = {
        label: [
            train(root / f"{name}_{seed}", data, "--rs", 8, "--te", 2, "--seed", seed, *flags)
            for seed in SEEDS
        ]
        for label, name, flags in (
            ("alone", "alone", ()),
            ("with ResNet-20 as its teacher", "taught", ("--enable_kd", "--teacher_dir", parent)),
        )
    }
    print_files(
        {
            "ResNet-20": parent,
            "Pruned and fine-tuned": tuned,
            "That, trained quantized": aware,
            "ResNet-8 with a teacher, seed 0": root / "taught_0",
        },
        data,
    )
    for label, folders in students.items():
        scores = [read(each / "result.json")["metrics"]["accuracy"] for each in folders]
        print(f"ResNet-8 {label}: {np.mean(scores):.2%} ({', '.join(f'{s:.2%}' for s in scores)})")
    print(
        f"Removing zeroed channels moves a logit by {dead_channel_error(parent, data):.1e} at most"
    )


if __name__ == "__main__":
    with console.program():
        main()
