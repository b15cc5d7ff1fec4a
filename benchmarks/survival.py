"""Kills a run again and again, and compares its end with that of an unbroken run.

    python -m benchmarks.survival --kills 20 official.resnet.cifar10_main --data_dir DIR \\
        --resnet_size 8 --batch_size 32 --train_steps 3000 --steps_per_eval 1000

With `--accidents` it instead gives the run a hang-up, a closed pipe and a full disk under its logs,
and with `--vanishing FILE` takes that file of its data away for a while. None may lose a step.

It also reports the unbroken run's memory as it trains, and what checkpoints cost it.
"""

import argparse
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil


def start(command: Sequence[str], folder: Path, *flags: str) -> subprocess.Popen[str]:
    arguments = [sys.executable, "-m", *command, "--model_dir", str(folder), *flags]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)


def result_of(process: subprocess.Popen[str], folder: Path) -> dict[str, Any]:
    process.communicate()
    if process.returncode:
        raise SystemExit(f"the run exited with {process.returncode}")
    return dict(json.loads((folder / "result.json").read_text()))


def run_unbroken(command: Sequence[str], folder: Path) -> tuple[dict[str, Any], dict[int, int]]:
    """The result, and the resident bytes at each step that printed progress."""
    process, memory = start(command, folder), {}
    for line in process.stdout or ():
        if match := re.match(r"step (\d+)/", line):
            memory[int(match[1])] = psutil.Process(process.pid).memory_info().rss
    return result_of(process, folder), memory


def run_with_kills(
    command: Sequence[str], folder: Path, *, kills: int, seconds: float, seed: int, save_steps: int
) -> tuple[dict[str, Any], int, int]:
    """The result, how many kills hit a live process, and how many of those cut a save short.

    Each kill comes up to `seconds` after a first step. Every other one then waits for a save.
    """
    moments, landed, in_save = random.Random(seed), 0, 0
    flags = (f"--save_checkpoints_steps={save_steps}", "--log_step_count_steps=1")
    for number in range(kills):
        stale = _half_written(folder)
        process = start(command, folder, *flags)
        any(line.startswith("step ") for line in process.stdout or ())
        time.sleep(moments.uniform(0, seconds))
        while number % 2 and process.poll() is None and not _half_written(folder) - stale:
            time.sleep(0.0001)
        landed += process.poll() is None
        process.kill()
        process.communicate()
        in_save += bool(_half_written(folder) - stale)
    return result_of(start(command, folder, *flags), folder), landed, in_save


def run_with_accidents(
    command: Sequence[str], folder: Path, vanishing: Path | None
) -> dict[str, Any]:
    """Each accident comes after a first step. Returns the result of the run that they befall."""
    flags = ("--log_step_count_steps=1", "--save_checkpoints_secs=1e9")

    def stopped_by(name: str, accident: Callable[[subprocess.Popen[str]], object]) -> None:
        process = start(command, folder, *flags)
        steps = (
            int(m[1]) for line in process.stdout or () if (m := re.match(r"step (\d+)/", line))
        )
        first = next(steps)
        accident(process)
        last = max(steps, default=first)
        saved = max(int(each.stem[5:]) for each in folder.glob("checkpoints/ckpt-*.index"))
        print(f"{name}: exit {process.wait()} after step {last}, with a checkpoint of step {saved}")
        if saved < last or not process.returncode:
            raise SystemExit(
                "Steps were LOST." if saved < last else "The run was too short for it."
            )

    stopped_by("SIGHUP", lambda process: process.send_signal(signal.SIGHUP))
    if vanishing:
        hidden = vanishing.with_name(f".{vanishing.name}.away")
        try:
            stopped_by("A vanished file", lambda process: vanishing.rename(hidden))
        finally:
            if hidden.exists():
                hidden.rename(vanishing)
    logs = folder.with_name("full")
    logs.mkdir()
    (logs / "metric.log").symlink_to("/dev/full")
    process = start(command, folder, *flags, f"--benchmark_log_dir={logs}")
    assert process.stdout
    next(line for line in process.stdout if line.startswith("step "))
    process.stdout.close()
    print(f"A closed pipe and a full disk under the logs: exit {process.wait()}")
    process.stdout = None
    return result_of(process, folder)


def _half_written(folder: Path) -> set[Path]:
    return set(folder.glob("checkpoints/*.tempstate*"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=8, help="the longest wait after a step")
    parser.add_argument("--save_steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="seeds the moments of the kills")
    parser.add_argument("--accidents", action="store_true", help="other accidents than kills")
    parser.add_argument("--vanishing", type=Path, help="a training file that is read at each epoch")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a main and its flags")
    options = vars(parser.parse_args())
    command, accidents, vanishing = map(options.pop, ("command", "accidents", "vanishing"))
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, memory = run_unbroken(command, Path(scratch, "unbroken"))
        print("Resident MB by step:", {step: round(size / 1e6) for step, size in memory.items()})
        saving, training = unbroken["checkpoint_seconds"], unbroken["train_seconds"]
        print(f"Checkpoints: {saving:.2f} s of {training:.1f} s ({saving / training:.2%})")
        print("Unbroken:", unbroken["weights_sha256"], unbroken["metrics"], flush=True)
        if accidents or vanishing:
            broken = run_with_accidents(command, Path(scratch, "broken"), vanishing)
        else:
            broken, landed, in_save = run_with_kills(command, Path(scratch, "broken"), **options)
            print(f"After {landed} kills, {in_save} of them in a save:", broken["weights_sha256"])
    if any(broken[key] != unbroken[key] for key in ("weights_sha256", "evaluations")):
        raise SystemExit("The two runs DIFFER.")
    print("The weights and every evaluation are identical.")


if __name__ == "__main__":
    main()
