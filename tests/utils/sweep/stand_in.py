"""A main with the toy's settings that writes a run folder at once, and never loads TensorFlow.

Its accuracy is the learning rate plus a tenth of the seed. Files in the sweep's folder steer it.
"""

import argparse
import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser()
    for name, kind in (("seed", int), ("model_dir", Path), ("learning_rate", float)):
        parser.add_argument(f"--{name}", type=kind, default=0)
    flags, others = parser.parse_known_args()
    folder, root = flags.model_dir, flags.model_dir.parent.parent

    def note(event):
        with open(root / "events", "a") as events:
            print(event, folder.relative_to(root), os.getpid(), os.getppid(), file=events)

    def save_slowly(*_):
        time.sleep(1.2)  # longer than another copy takes to try the run again
        sys.exit(75)

    signal.signal(signal.SIGTERM, save_slowly)
    try:
        fcntl.flock(os.open(folder / ".lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("twice")
        raise
    note("start")
    while (root / f"hold_{flags.seed}").exists():
        time.sleep(0.02)
    order = root / f"{folder.parent.name}_{flags.seed}"
    if (fate := order.read_text() if order.exists() else "completed") == "crash":
        sys.exit("out of memory")
    metrics = {"accuracy": flags.learning_rate + flags.seed / 10, "loss": 1.0}
    metrics |= {"loss": None} if fate == "no loss" else {}
    settings = {"seed": flags.seed, "learning_rate": flags.learning_rate}
    record = {"format_version": 2, "recipe": "stand_in", "version": "0", "dataset": "none"}
    result = {"stop_reason": fate, "metrics": metrics, "flags": others, "devices": []}
    result["evaluations"] = [{"global_step": step} | metrics for step in range(2 + flags.seed)]
    result["environment"] = {k: v for k, v in os.environ.items() if k.startswith(("TF_", "SLURM"))}
    (folder / "settings.json").write_text(json.dumps(record | {"settings": settings}))
    (folder / "result.json").write_text(json.dumps(result))
    sys.exit(3 if fate == "diverged" else 0)


if __name__ == "__main__":
    main()
else:
    from tests.toy import recipe  # noqa: F401
