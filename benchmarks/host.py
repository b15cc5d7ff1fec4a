"""Times the host's work, with a model that costs nothing, beside an earlier commit.

    python -m benchmarks.host --data_dir CIFAR10

The replicas are logical CPU devices, so their ops share the cores with the host's. The earlier
commit is timed twice: with the collective ops and the iterator that it gave GPUs, where loops
crashed, and with the short cut that it took on CPUs alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BATCH = 128
LOOPS = ("--iterations_per_loop", "100")
COLUMNS = ("Case", "Before, as on GPUs", "Before, on CPUs", "Now", "Now, in loops", "Times faster")


def seconds_a_step(tree: Path, flags: list[str], *, as_on_gpus: bool = False) -> float:
    """Of benchmarks/free_model.py, on the package in `tree`, with start-up and tracing left out."""
    environment = os.environ | ({"AS_ON_GPUS": "1"} if as_on_gpus else {})
    with tempfile.TemporaryDirectory() as folder:
        main = (ROOT / "benchmarks" / "free_model.py").read_text()
        command = [sys.executable, "-c", main, *flags, f"--bs={BATCH}", f"--model_dir={folder}"]
        subprocess.run(command, cwd=tree, env=environment, check=True, capture_output=True)
        result = json.loads(Path(folder, "result.json").read_text())
    training = 1 - result["checkpoint_seconds"] / result["train_seconds"]
    return float(training * BATCH / result["examples_per_sec"])


def cases(data_dir: str) -> dict[str, list[str]]:
    """The flags of each case, by its name."""
    constant = ["--use_synthetic_data", "--train_steps=501"]
    cifar = [f"--data_dir={data_dir}", "--train_steps=1001"]
    return {
        **{f"ms a step, --num_gpus {n}": [*constant, f"--num_gpus={n}"] for n in (1, 2, 8)},
        "µs a CIFAR-10 example": [*cifar, "--input=cifar10"],
        "µs a CIFAR-10 example, with the devices' share": [*cifar, "--input=cifar10_read"],
    }


def one_round(before: Path, flags: list[str]) -> list[float]:
    """The seconds a step under each of COLUMNS' four set-ups."""
    return [
        seconds_a_step(before, flags, as_on_gpus=True),
        seconds_a_step(before, flags),
        seconds_a_step(ROOT, flags),
        seconds_a_step(ROOT, [*flags, *LOOPS]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="CIFAR-10")
    parser.add_argument("--before", default="074dba2", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3, help="how often each case is timed")
    parser.add_argument("--only", default="", help="time the cases whose names contain this")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as before:
        archive = subprocess.check_output(["git", "archive", options.before], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", before], input=archive, check=True)
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for name, flags in cases(str(Path(options.data_dir).resolve())).items():
            if options.only not in name:
                continue
            rounds = [one_round(Path(before), flags) for _ in range(options.rounds)]
            scale = 1e6 / BATCH if "CIFAR" in name else 1e3
            cells = [f"{scale * statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
            ratios = sorted(each[0] / each[-1] for each in rounds)
            spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            print(f"| {' | '.join([name, *cells, spread])} |", flush=True)


if __name__ == "__main__":
    main()
