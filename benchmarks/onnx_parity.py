"""Exports two published models to ONNX, and counts the labels on which they and `predict` agree.

    python -m benchmarks.onnx_parity --images IMAGENETTE/val --sentences GLUE/SST-2/dev.tsv

The ONNX side does what the clients in docs/export.md#onnx do. It needs the extra `onnx`.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from official.utils import predict
from official.utils.data.datasets import folders

IMAGE_MODEL = "timm/resnet18.a1_in1k"
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

Inputs = Iterator[dict[str, Any]]


def pixels(paths: Sequence[str], folder: Path) -> Inputs:
    for path in paths:
        yield {"images": np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))[None]}


def tokens(texts: Sequence[str], folder: Path) -> Inputs:
    for row in map(Tokenizer.from_file(str(folder / "tokenizer.json")).encode, texts):
        yield {
            "input_ids": [row.ids],
            "attention_mask": [row.attention_mask],
            "token_type_ids": [row.type_ids],
        }


def peak_of_export(name: str, path: Path) -> float:
    """Runs the command, and returns its peak memory in GB."""
    command = [sys.executable, "-m", "official", "export", name, "--format=onnx"]
    child = subprocess.Popen([*command, f"--output={path}"], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"the export of {name} failed")
    return usage.ru_maxrss * 1024 / 1e9


def compare(
    name: str, path: Path, examples: Sequence[str], prepare: Callable[..., Inputs]
) -> tuple[int, float]:
    """The number of equal labels, and the largest difference in their probabilities."""
    model = onnxruntime.InferenceSession(path)
    labels = json.loads(model.get_modelmeta().custom_metadata_map["labels"])
    found = [model.run(["probabilities"], each)[0][0] for each in prepare(examples, path.parent)]
    pairs = list(zip(found, predict(name, list(examples)), strict=True))
    same = sum(labels[shares.argmax()] == row["label"] for shares, row in pairs)
    return same, max(abs(shares.max() - row["probability"]) for shares, row in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", required=True, help="A folder of photos.")
    parser.add_argument("--sentences", required=True, help="A .tsv with the column `sentence`.")
    options = parser.parse_args()
    with open(options.sentences, encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        texts = [row["sentence"] for row in rows]
    jobs = {IMAGE_MODEL: (folders.images_in(options.images), pixels), TEXT_MODEL: (texts, tokens)}
    print("| Model | Same label | Largest difference | File | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name, "model.onnx") for name in jobs}
        # A child's peak starts at its parent's, so the exports come before any model is loaded.
        peaks = {name: peak_of_export(name, path) for name, path in paths.items()}
        for name, (examples, prepare) in jobs.items():
            same, difference = compare(name, paths[name], examples, prepare)
            print(
                f"| `{name}` | {same} of {len(examples)} | {difference:.1e} "
                f"| {paths[name].stat().st_size / 1e6:.0f} MB | {peaks[name]:.2f} GB |"
            )


if __name__ == "__main__":
    main()
