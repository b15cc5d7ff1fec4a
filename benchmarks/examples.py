"""Trains one of the programs in examples/, and prints its score beside a baseline.

    python -m benchmarks.examples char_gpt --data_dir SQUAD
    python -m benchmarks.examples diffusion --data_dir MNIST
    python -m benchmarks.examples moco --data_dir MNIST

Further flags go to the example. Rerunning a command resumes it.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from official.mnist import mnist_main
from official.utils import files
from official.utils.commands import catalog
from official.utils.flags import command_line
from official.utils.logs import console
from official.utils.run.records.model_code import import_given

# isort: split
import tensorflow as tf

EXAMPLES = Path(__file__).parents[1] / "examples"


def bigram_perplexity(train: tuple[np.ndarray, ...], test: tuple[np.ndarray, ...]) -> float:
    """Takes pairs of bytes and the bytes after them. It smooths by what suits `test` best."""
    seen, asked = np.zeros((2, 256, 256))
    for counts, (ids, next_ids) in ((seen, train), (asked, test)):
        np.add.at(counts, (ids[next_ids >= 0], next_ids[next_ids >= 0]), 1)
    smoothed = (seen + added for added in (1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001))
    losses = (-np.log(each / each.sum(1, keepdims=True)) for each in smoothed)
    return min(float(np.exp(np.average(each, weights=asked))) for each in losses)


def char_gpt(example: Any, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Learns the passages of SQuAD's dev set, of which the last articles are held out."""
    articles = json.loads(Path(settings["data_dir"], "dev-v1.1.json").read_bytes())["data"]
    passages = (each["context"] for article in articles for each in article["paragraphs"])
    files.write_with_folders(str(folder / "text/passages.txt"), "\n".join(passages))
    params = example.recipe.resolve(settings | {"data_dir": folder / "text"})
    train, test = example.load(True, params), example.load(False, params)
    return {
        "perplexity": example.recipe.run(params)["metrics"]["perplexity"],
        "bigram_perplexity": bigram_perplexity(train, test),
        "held_out_characters": int(np.sum(test[1] >= 0)),
    }


def predicted(run: Path, features: np.ndarray, name: str, main: str | None = None) -> np.ndarray:
    model = catalog.open_model(str(run), main)
    batches = tf.data.Dataset.from_tensor_slices(features).batch(100)
    return np.stack([row[name] for row in model.predict(batches, batches.element_spec)])


def diffusion(example: Any, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Has a briefly trained MNIST CNN sort 1,000 samples."""
    example.recipe.run(settings)
    brief = {"data_dir": settings["data_dir"], "train_steps": 200, "export": False}
    judge = mnist_main.recipe.run(brief | {"model_dir": folder / "cnn"})
    noise = np.random.default_rng(0).standard_normal((1000, *example.SHAPE), np.float32)
    samples = predicted(settings["model_dir"], noise, "images", example.__file__)
    probabilities = predicted(folder / "cnn", samples, "probabilities")
    return {
        "cnn_accuracy": judge["metrics"]["accuracy"],
        "class_shares": (np.bincount(probabilities.argmax(1), minlength=10) / len(noise)).tolist(),
        "mean_top_probability": float(probabilities.max(1).mean()),
    }


def moco(example: Any, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The baseline keeps the initial weights, but its batch norm's statistics fit the data."""
    still = {"learning_rate": 0, "train_steps": 50, "export": False, "model_dir": folder / "random"}
    trained, random = example.recipe.run(settings), example.recipe.run(settings | still)
    return {
        "probe_accuracy": trained["metrics"]["probe_accuracy"],
        "random_network_probe_accuracy": random["metrics"]["probe_accuracy"],
    }


def main() -> None:
    measures = {each.__name__: each for each in (char_gpt, diffusion, moco)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("example", choices=measures)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/examples"))
    options, flags = parser.parse_known_args()
    with console.program():
        example = import_given(str(EXAMPLES / f"{options.example}.py"))
        folder = options.output_dir / options.example
        settings = {"data_dir": options.data_dir, "model_dir": folder / "run"}
        settings |= command_line.overrides_from_arguments(example.recipe.settings, flags)
        print(files.to_json(measures[options.example](example, settings, folder)))


if __name__ == "__main__":
    main()
