"""One trial of `python -m official tune`: times a recipe's steps in this process.

python -m official.utils.commands.tune_trial MODULE SECONDS RESULT_FILE [its flags]
"""

import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from official.utils import files
from official.utils.data.input_fn import InputFn
from official.utils.errors import InputError
from official.utils.flags import command_line
from official.utils.logs import console
from official.utils.run import driver
from official.utils.run.estimator import Estimator
from official.utils.run.recipe import Recipe, load_recipe

WARM_UP_STEPS = 2


def examples_per_sec(recipe: Recipe[Any], overrides: Mapping[str, Any], seconds: float) -> float:
    """Measures a recipe's training throughput, input included. Nothing is evaluated or written."""
    settings = recipe.resolve(overrides)
    config, _ = driver.set_up(settings)
    experiment = recipe.plan(settings)
    if (input_fn := experiment.train_input_fn) is None:
        raise InputError("there is no training to tune")
    estimator = Estimator(
        experiment.model_fn, settings.model_dir, config, experiment.params.settled()
    )
    return warmed_up(estimator, input_fn)(seconds)


def warmed_up(estimator: Estimator, input_fn: InputFn) -> Callable[[float], float]:
    """Warms up, and returns a function that trains for n seconds and gives examples per second."""
    iterator = None

    def train(count: int) -> int:
        """Takes `count` steps, and returns the number of examples so far."""
        nonlocal iterator
        is_fresh = iterator is None
        iterator = iterator or estimator.feed.training(input_fn, 0)
        if not estimator.train_step.run(iterator, count)[0]:
            if is_fresh:
                raise InputError("the training input holds no batch")
            iterator = None
        return int(estimator.state.examples.numpy())

    def rate(seconds: float) -> float:
        before = after = int(estimator.state.examples.numpy())
        start = time.perf_counter()
        while time.perf_counter() - start < seconds or after == before:
            after = train(estimator.train_step.loop_length)
        return (after - before) / (time.perf_counter() - start)

    for _ in range(WARM_UP_STEPS):
        train(1)
    return rate


def main() -> None:
    module, seconds, result_file, *flags = sys.argv[1:]
    with console.program():
        recipe = load_recipe(module)
        overrides = command_line.overrides_from_arguments(recipe.settings, flags)
        overrides["model_dir"] = os.path.join(os.path.dirname(result_file), "unused")
        files.write_json(result_file, examples_per_sec(recipe, overrides, float(seconds)))


if __name__ == "__main__":
    main()
