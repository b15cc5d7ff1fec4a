"""Times the host's work, with a model that costs nothing.

    python -m benchmarks.host --data_dir CIFAR10

The replicas are logical CPU devices, so their ops share the cores with the host's.
"""

import argparse
import statistics

from benchmarks.harness import Contender, measure

BATCH = 128
SET_UPS = {"Single steps": [], "In loops of 100": ["--iterations_per_loop=100"]}


def seconds_a_step(flags: list[str]) -> float:
    """Times a step of benchmarks/free_model.py, without start-up, tracing and checkpoints."""
    arguments = [*flags, f"--bs={BATCH}"]
    main = Contender("host", "benchmarks.free_model", arguments, without_checkpoint=True)
    return BATCH / measure(main)[0]


def cases(data_dir: str) -> dict[str, list[str]]:
    """Returns the flags of each case, by its name."""
    constant = ["--use_synthetic_data", "--train_steps=501"]
    cifar = [f"--data_dir={data_dir}", "--train_steps=1001"]
    return {
        **{f"ms a step, --num_gpus {n}": [*constant, f"--num_gpus={n}"] for n in (1, 2, 8)},
        "µs a CIFAR-10 example": [*cifar, "--input=cifar10"],
        "µs a CIFAR-10 example, with the devices' share": [*cifar, "--input=cifar10_read"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="CIFAR-10")
    parser.add_argument("--rounds", type=int, default=3, help="how often each case is timed")
    parser.add_argument("--only", default="", help="time the cases whose names contain this")
    options = parser.parse_args()
    print(f"| Case | {' | '.join(SET_UPS)} |\n|---|---|---|")
    for name, flags in cases(options.data_dir).items():
        if options.only in name:
            rounds = [
                [seconds_a_step([*flags, *extra]) for extra in SET_UPS.values()]
                for _ in range(options.rounds)
            ]
            scale = 1e6 / BATCH if "CIFAR" in name else 1e3
            cells = [f"{scale * statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
