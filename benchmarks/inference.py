"""Times `predict` and a loaded model beside timm and transformers. Run it on an idle machine.

    python -m benchmarks.inference --photos IMAGENETTE/train
    ONEDNN_MAX_CPU_ISA=AVX2 python -m benchmarks.inference ...    # as without AVX-512

The photos are in class folders. It needs the `compare` extra, here or in --peer_python, and exits
with 1 if a target is missed. A first round, which is not timed, fills every cache.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import answers

ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("TF_", "PYTHONDONTWRITEBYTECODE"))
}
"""That of a user, whose packages have their bytecode, and who sets nothing for TensorFlow."""
MOST_DIFFERENCE = 1e-4


class Finished(NamedTuple):
    seconds: float
    last_line: str


def run(*command: object, offline: bool = True) -> Finished:
    start, environment = time.perf_counter(), ENVIRONMENT | {"HF_HUB_OFFLINE": str(int(offline))}
    done = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return Finished(time.perf_counter() - start, done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--photos", type=Path, required=True, help="1,000 or so JPEG files.")
    parser.add_argument("--peer_python", default=sys.executable)
    options = parser.parse_args()
    photos = sorted(path for path in options.photos.glob("*/*") if path.is_file())
    predict = (sys.executable, "-m", "official", "predict", answers.IMAGE_MODEL)
    peer = (options.peer_python, "-m", "benchmarks.peers.torch_inference")
    # By its path, since the package `benchmarks` turns oneDNN on, and a user's program does not.
    loaded = ((sys.executable, "-P", answers.__file__, photos[0]), (*peer, "loaded", photos[0]))
    alone = ((*predict, photos[0]), (*peer, "photos", photos[0]))

    for command in (*loaded, *alone):
        run(*command, offline=False)
    rounds = [[run(*command).seconds for command in alone] for _ in range(3)]
    ours, theirs = (json.loads(run(*command).last_line) for command in loaded)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "labels.csv")
        many = run(*predict, options.photos, "--output", table)
        labels = [row["label"] for row in csv.DictReader(table.read_text().splitlines())]
    peers_many = run(*peer, "photos", options.photos)
    peers_labels = [f"#{number + 1}" for number in json.loads(peers_many.last_line)]

    results = {  # ours, the peer's, and the least ratio
        "One photo, whole process, s": (*map(statistics.median, zip(*rounds, strict=True)), 0.6),
        f"{len(photos):,} photos, whole process, s": (many.seconds, peers_many.seconds, 1.1),
        "One image, loaded, ms": (ours["image"], theirs["image"], 1.0),
        "One text, loaded, ms": (ours["text"], theirs["text"], 1.0),
    }
    print("| Job | Ours | Peer | Our speed over its | Target |\n|---|---|---|---|---|")
    for job, (own, other, least) in results.items():
        print(f"| {job} | {own:.1f} | {other:.1f} | {other / own:.2f} | {least} |")
    same = sum(a == b for a, b in zip(labels, peers_labels, strict=True))
    difference = np.abs(np.subtract(ours["embeddings"], theirs["embeddings"])).max()
    print(f"\n{same} of {len(labels)} labels are timm's.")
    print(f"Embeddings are within {difference:.1e} of sentence-transformers'.")
    is_fast = all(other / own >= least for own, other, least in results.values())
    raise SystemExit(int(not (is_fast and difference <= MOST_DIFFERENCE)))


if __name__ == "__main__":
    main()
