"""What default tensor capture costs the MNIST models, whose steps are the shortest.

    python -m benchmarks.capture_cost MNIST_DIR

Two runs take turns in one process, for one save interval each. It takes six minutes.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack

from official.mnist import mnist_main
from official.utils import Estimator
from official.utils.debug import EstimatorHook
from official.utils.run import driver
from official.utils.training.loop import TrainLoop

INTERVAL = 500


def seconds_of_an_interval(loop: TrainLoop) -> float:
    start = time.perf_counter()
    loop.run_until(loop.step + INTERVAL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    data_dir = parser.parse_args().data_dir
    for model, rounds in (("linear", 40), ("cnn", 4)):
        settings = mnist_main.recipe.resolve({"model": model, "data_dir": data_dir, "num_gpus": 0})
        config, _ = driver.set_up(settings)
        experiment = mnist_main.recipe.plan(settings)
        assert experiment.train_input_fn
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            loops = []
            for name, hooks in (("plain", []), ("watched", [EstimatorHook(f"{folder}/trace")])):
                run = Estimator(experiment.model_fn, f"{folder}/{name}", config, experiment.params)
                loops.append(stack.enter_context(run.training(experiment.train_input_fn, hooks)))
                loops[-1].run_until(1)
            pairs = [list(map(seconds_of_an_interval, loops)) for _ in range(rounds)]
        ratios = [plain / watched for plain, watched in pairs]
        print(
            f"{model}, {1000 * pairs[0][0] / INTERVAL:.2f} ms a step: throughput with capture is "
            f"{statistics.median(ratios):.3f} of that without ({min(ratios):.3f} to "
            f"{max(ratios):.3f}, {rounds} rounds)"
        )


if __name__ == "__main__":
    main()
