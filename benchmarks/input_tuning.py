"""What optimize_input_fn gains on six inputs, alone and in training. Run it on an idle machine.

    python -m benchmarks.input_tuning DATA

DATA holds imagenette/train, cifar10, mnist, glue/MRPC and squad.

It also checks that tuning leaves 50 batches unchanged.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official.resnet import cifar10_main
from official.utils import Estimator, Experiment, InputContext, ModeKeys, RunSettings
from official.utils.commands.tune_trial import warmed_up
from official.utils.data.input_fn import InputFn, wanted
from official.utils.run import driver
from official.utils.run.recipe import load_recipe
from official.utils.training.devices.feed import as_fed
from official.utils.tuning import optimize_input_fn
from official.utils.tuning.pipeline import steady_rate

TINY_BERT = {"init_checkpoint": "google/bert_uncased_L-2_H-128_A-2", "do_train": True}
COMPARED_BATCHES = 50


def naive_jpeg(data: Path) -> Experiment:
    """As one writes it first, with one file at a time. ResNet-8 trains on it."""
    paths = sorted(data.glob("imagenette/train/*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]

    def load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return tf.image.resize(image, (32, 32), antialias=True) / 255, label

    def input_fn() -> tf.data.Dataset:
        files = tf.data.Dataset.from_tensor_slices((list(map(str, paths)), labels))
        return files.shuffle(len(paths), seed=0).map(load).batch(32, True).repeat()

    experiment = planned("resnet.cifar10_main", resnet_size=8, batch_size=32, synth=True)
    return replace(experiment, model_fn=cifar10_main.cifar10_model_fn, train_input_fn=input_fn)


def planned(main: str, **settings: Any) -> Experiment:
    recipe = load_recipe(f"official.{main}")
    return recipe.plan(recipe.resolve(settings))


def experiments(data: Path) -> dict[str, Callable[[], Experiment]]:
    squad = data / "squad"
    return {
        "Naive JPEG": partial(naive_jpeg, data),
        "ResNet-20": partial(planned, "resnet.cifar10_main", resnet_size=20, dd=data / "cifar10"),
        "DCGAN": partial(planned, "gan.dcgan_main", dataset="mnist", dd=data / "mnist", bs=64),
        "BERT-Tiny, MRPC": partial(
            planned, "bert.run_classifier", task_name="mrpc", dd=data / "glue/MRPC", **TINY_BERT
        ),
        "BERT-Tiny, SQuAD": partial(
            planned, "bert.run_squad", train_file=squad / "dev-v1.1.json", **TINY_BERT
        ),
        "QANet, small": partial(planned, "qanet.qanet_main", recipe="small", data_path=squad),
    }


def row(experiment: Experiment, seconds: float, rounds: int) -> list[str]:
    plain, params = experiment.train_input_fn, experiment.params
    assert plain
    tuned = optimize_input_fn(plain, seconds=seconds, params=params)

    def opened(input_fn: InputFn) -> tf.data.Dataset:
        offers = {"context": InputContext(), "mode": ModeKeys.TRAIN, "params": params}
        return as_fed(input_fn(**wanted(input_fn, **offers)))

    def ratio(rate_of: Callable[[InputFn], Callable[[float], float]], window: float) -> str:
        new, old = rate_of(tuned), rate_of(plain)
        turns = ([each(window) for each in (new, old, old, new)] for _ in range(rounds))
        ratios = [(a + d) / (b + c) for a, b, c, d in turns]  # which cancels a drift
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    for pair in zip(*(opened(each).take(COMPARED_BATCHES) for each in (plain, tuned)), strict=True):
        tf.nest.map_structure(np.testing.assert_array_equal, *pair)
    with tempfile.TemporaryDirectory() as folder:
        estimator = Estimator(experiment.model_fn, folder, params=params)
        return [
            str(tuned.knobs),
            ratio(lambda each: partial(steady_rate, opened(each)), 0.2),
            ratio(partial(warmed_up, estimator), 0.7),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=10, help="the tuner's budget")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    driver.set_up(RunSettings.create({"num_gpus": 0}))
    print("| Input | Kept | Input alone | In training |\n|---|---|---|---|")
    for name, plan in experiments(options.data).items():
        print(
            "|", " | ".join([name, *row(plan(), options.seconds, options.rounds)]), "|", flush=True
        )


if __name__ == "__main__":
    main()
