"""The peers' command line, data and clock."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

WARM_UP_STEPS = 3


def parser() -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser()
    arguments.add_argument("--data_dir", type=Path)
    arguments.add_argument("--model_dir", type=Path, required=True)
    arguments.add_argument("--batch_size", type=int, required=True)
    arguments.add_argument("--steps", type=int, required=True)
    return arguments


def read_cifar10(data_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """The binary version's training images, channels first, and labels."""
    paths = sorted(data_dir.rglob("data_batch_?.bin"))
    records = np.concatenate([np.fromfile(path, np.uint8) for path in paths]).reshape(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].astype(np.int64)


def time_steps(
    options: argparse.Namespace, step: Callable[[], object], warm_up: int = WARM_UP_STEPS
) -> None:
    for _ in range(warm_up):
        step()
    start = time.perf_counter()
    for _ in range(options.steps):
        step()
    report(options, time.perf_counter() - start)


def report(options: argparse.Namespace, seconds: float) -> None:
    result = {"examples_per_sec": options.steps * options.batch_size / seconds}
    (options.model_dir / "result.json").write_text(json.dumps(result))
