"""Measures `--fine_tune` beside timm, and it and `--recipe transfer` beside logistic regression.

    python -m benchmarks.fine_tuning time --data_dir DATA
    python -m benchmarks.fine_tuning small --data_dir DATA [--model NAME]
    python -m benchmarks.fine_tuning transfer --data_dir DATA [--tasks digits texts] [--seeds 0 1 2]
    python -m benchmarks.fine_tuning unfreeze --data_dir DATA [--tasks digits]

DATA holds imagenette/, mnist/ and squad/. `time` takes Imagenette's training folder alone, and
needs the `compare` extra. Each figure is a whole process, with the weights already downloaded.
`small` compares `--fine_tune` with scikit-learn's logistic regression on the run's own features.

`transfer` scores examples that the run never saw. Its baseline is that regression on the frozen
features, fitted to the examples that the run trained on, and then to those it held out as well.
`head` scores `--fine_tune` on the same tasks, and `unfreeze` then trains all of its layers too.
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

from official.bert import run_classifier
from official.resnet import imagenet_main
from official.resnet.imagenet import loading
from official.utils import predict
from official.utils.training import head_fitting
from official.utils.training.weights.trained_run import TrainedRun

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


Labelled = list[tuple[Any, str]]
"""Images or texts, each with its class."""


def digits(data_dir: Path, random: np.random.Generator) -> tuple[Labelled, Labelled]:
    """500 of MNIST's test images, and 1,000 others."""
    pixels = np.fromfile(data_dir / "mnist/t10k-images-idx3-ubyte", np.uint8)[16:]
    labels = np.fromfile(data_dir / "mnist/t10k-labels-idx1-ubyte", np.uint8)[8:]
    images, chosen = pixels.reshape(-1, 28, 28), random.permutation(len(labels))[:1500]
    found = [(Image.fromarray(images[n]), str(labels[n])) for n in chosen]
    return found[:500], found[500:]


def photos(
    sizes: list[int], data_dir: Path, random: np.random.Generator
) -> tuple[Labelled, Labelled]:
    """So many of Imagenette's images for each class, and up to 60 others of each."""
    train, unseen = [], []
    for name, size in zip(sorted(os.listdir(data_dir / "imagenette/train")), sizes, strict=False):
        paths = random.permutation(sorted(map(str, data_dir.glob(f"imagenette/*/{name}/*"))))
        images = [(Image.open(path).convert("RGB"), name) for path in paths[: max(sizes) + 60]]
        for image, _ in images:
            image.thumbnail((160, 160))
        train += images[:size]
        unseen += images[max(sizes) :]
    return train, unseen


def upright(data_dir: Path, random: np.random.Generator) -> tuple[Labelled, Labelled]:
    """Every other photo is upside down."""
    train, unseen = (
        [(im.rotate(180), "down") if n % 2 else (im, "up") for n, (im, _) in enumerate(split)]
        for split in photos([30] * 10, data_dir, random)
    )
    return train, unseen


def texts(data_dir: Path, random: np.random.Generator) -> tuple[Labelled, Labelled]:
    """16 questions about each of eight of SQuAD's articles, and 80 others about each."""
    articles = json.loads((data_dir / "squad/dev-v1.1.json").read_text())["data"]
    train, unseen = [], []
    for article in (articles[n] for n in random.choice(len(articles), 8, replace=False)):
        own = {each["question"] for part in article["paragraphs"] for each in part["qas"]}
        chosen = [(str(text), article["title"]) for text in random.permutation(sorted(own))]
        train += chosen[:16]
        unseen += chosen[16:96]
    return train, unseen


TASKS: dict[str, Callable[[Path, np.random.Generator], tuple[Labelled, Labelled]]] = {
    "digits": digits,
    "imagenette": partial(photos, [30] * 10),
    "upright": upright,
    "uneven": partial(photos, [64, 64, 32, 16, 8, 8]),
    "texts": texts,
}


class Trial:
    """One task under one seed. The unseen examples are its data's test split."""

    def __init__(self, task: str, seed: int, options: argparse.Namespace, root: Path) -> None:
        train, self.unseen = TASKS[task](options.data_dir, np.random.default_rng(seed))
        self.name, self.root, self.is_text = f"{task}, seed {seed}", root, task == "texts"
        (root / "data").mkdir()
        self.data = self._write("train", train)[0]
        self.inputs = self._write("test", self.unseen)[1]
        self.recipe: Any = (run_classifier if self.is_text else imagenet_main).recipe
        of_images = {"pmcp": options.model, "image_size": 64}
        self.given = {"seed": seed} | ({"pmcp": options.text_model} if self.is_text else of_images)

    def _write(self, split: str, examples: Labelled) -> tuple[Path, list[str]]:
        """Returns where the split is, and what `predict` takes for each example."""
        place = self.root / "data" / split
        if self.is_text:
            with open(place.with_suffix(".csv"), "w", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *examples])
            return place.with_suffix(".csv"), [text for text, _ in examples]
        paths = [place / own / f"{n}.png" for n, (_, own) in enumerate(examples)]
        for path, (image, _) in zip(paths, examples, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
        return place, list(map(str, paths))

    def _run(self, name: str, **settings: Any) -> str:
        """Trains on the training split alone, and describes what `predict` makes of the rest."""
        self.recipe.run(self.given | {"data_dir": self.data, "md": self.root / name} | settings)
        rows = predict(self.root / name, self.inputs)
        right = np.mean([r["label"] == own for r, (_, own) in zip(rows, self.unseen, strict=True)])
        sure = np.mean([row["probability"] for row in rows])
        return f"{right:.1%} at a mean probability of {sure:.2f}"

    def _regressions(self, given: dict[str, Any]) -> str:
        experiment = self.recipe.plan(self.recipe.resolve(given))
        model_fn, params, stages = experiment.model_fn, experiment.params, experiment.stages
        networks = model_fn.networks_fn(params)
        model_fn.initial_weights(params).load_into(networks)
        test = experiment.test_input_fn()
        test = test.map(lambda batch: (batch, batch["label_ids"])) if self.is_text else test
        train, held_out, unseen = (
            head_fitting.features_of(networks[stages.network], data, count, "", stages.reader)
            for data, count in (
                stages.training(10**6),
                stages.held_out(10**6),
                (test, len(self.unseen)),
            )
        )
        both = [np.concatenate(each) for each in zip(train, held_out, strict=True)]
        models = (LogisticRegression(max_iter=1000).fit(*each) for each in (train, both))
        return " and ".join(f"{each.score(*unseen):.1%}" for each in models)

    def transfer(self) -> None:
        given = self.given | {"recipe": "transfer", "data_dir": self.root / "data"}
        given |= {"model_dir": self.root / "run"}
        theirs, result = self._regressions(given), self.recipe.run(given)
        ours, stage = result["test"]["metrics"]["accuracy"], result["selection"]["stage"]
        held_out = " to ".join(f"{each['accuracy']:.1%}" for each in result["evaluations"])
        mirror = TrainedRun.open(str(self.root / "run")).settings.get("mirror")
        print(
            f"{self.name}: {ours:.1%} by {stage} (held out {held_out}, mirror {mirror}), "
            f"logistic regression {theirs}",
            flush=True,
        )

    def head(self) -> None:
        print(f"{self.name}: fine_tune {self._run('head', fine_tune=True)}", flush=True)

    def unfreeze(self) -> None:
        self.head()
        tuned = {"optimizer": "adamw", "learn_rate": 1e-4, "layer_decay": 0.75, "train_epochs": 5}
        after = self._run("all", pmcp=self.root / "head", lr_schedule="cosine", **tuned)
        print(f"{self.name}: then all layers {after}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "small", "transfer", "head", "unfreeze"])
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--text_model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    if measure := {"time": race, "small": small}.get(options.what):
        with tempfile.TemporaryDirectory() as scratch:
            return measure(options.model, options.data_dir / "imagenette", Path(scratch))
    for seed, task in itertools.product(options.seeds, options.tasks):
        with tempfile.TemporaryDirectory() as scratch:
            getattr(Trial(task, seed, options, Path(scratch)), options.what)()


if __name__ == "__main__":
    main()
