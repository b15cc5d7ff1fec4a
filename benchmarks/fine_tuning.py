"""Measures a plain `--fine_tune`: its time beside timm's, and its accuracy on small sets.

    python -m benchmarks.fine_tuning time --data_dir IMAGENETTE
    python -m benchmarks.fine_tuning small --data_dir IMAGENETTE [--model NAME]

`time` takes the training folder alone, and needs the `compare` extra. Each figure is a whole
process, with the weights already downloaded. `small` compares with scikit-learn's logistic
regression on the features that the run exports.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sklearn.linear_model import LogisticRegression

from official.resnet import imagenet_main
from official.resnet.imagenet import loading
from official.utils import predict

TARGET = 0.94
SMALL_SETS = {"EVEN": [20] * 10, "SKEW": [60, 30, 8, 4], "TWENTY": [10, 6, 4]}
"""The training images of each class. Each class has 10 validation images."""


def timed(*arguments: object, **environment: str) -> tuple[float, str]:
    start, command = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start, process.stdout


def race(model: str, data_dir: Path, scratch: Path) -> None:
    flags = ["--data_dir", data_dir / "train", "--fine_tune", "--pmcp", model]
    hub = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    fresh = {"XDG_CACHE_HOME": str(scratch / "cache"), "HF_HOME": hub}
    seconds, _ = timed("official.resnet.imagenet_main", *flags, "--md", scratch / "run", **fresh)
    result = json.loads((scratch / "run/result.json").read_text())
    print(f"Ours: {result['metrics']['accuracy']:.1%} in {seconds:.0f} s; {result['time']}")
    data = loading.load(imagenet_main.recipe.resolve({"data_dir": data_dir / "train"}))
    splits: Any = (data.train, data.validation)
    lists = [list(zip(map(s.describe, s.numbers), s.labels.tolist(), strict=True)) for s in splits]
    (scratch / "lists.json").write_text(json.dumps(lists))
    peer = ["benchmarks.peers.timm_fine_tune", model, scratch / "lists.json", "--target", TARGET]
    for name, more in (("timm, fine-tuning", []), ("timm and logistic regression", ["--probe"])):
        theirs, printed = timed(*peer, *more)
        print(f"{name}: {float(printed):.1%} in {theirs:.0f} s, {theirs / seconds:.2f} of our time")


def small(model: str, data_dir: Path, scratch: Path) -> None:
    for name, sizes in SMALL_SETS.items():
        root, classes = scratch / name, sorted(os.listdir(data_dir / "train"))
        for class_id, size in zip(classes, sizes, strict=False):
            for split, count in (("train", size), ("val", 10)):
                (root / split / class_id).mkdir(parents=True)
                for path in sorted((data_dir / split / class_id).iterdir())[:count]:
                    shutil.copy(path, root / split / class_id)
        given = {"data_dir": root, "model_dir": root / "run", "fine_tune": True, "pmcp": model}
        ours = imagenet_main.recipe.run(given)["metrics"]["accuracy"]
        rows = predict(root / "run", [root / "train", root / "val"], embeddings=True)
        features = [row["embedding"] for row in rows]
        labels, cut = [Path(row["input"]).parent.name for row in rows], sum(sizes)
        fitted = LogisticRegression(max_iter=1000).fit(features[:cut], labels[:cut])
        theirs = fitted.score(features[cut:], labels[cut:])
        print(f"{name}, {model}: ours {ours:.1%}, logistic regression {theirs:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "small"])
    parser.add_argument("--data_dir", type=Path, required=True, help="Imagenette's folder.")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (race if options.what == "time" else small)(options.model, options.data_dir, Path(scratch))


if __name__ == "__main__":
    main()
