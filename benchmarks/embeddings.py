"""Times the training of a large embedding table, beside a plain step with a gradient tape.

    python -m benchmarks.embeddings --rows 1000000

Both run in this process, in turns, with the same optimizer and the same input. Ours is
`Estimator.training`, with its default of one step in each call into TensorFlow.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from official.utils import Estimator, EstimatorSpec, RunConfig, model

# isort: split
import keras
import tensorflow as tf

_WIDTH, _BATCH, _SECONDS = 16, 32, 1.5


def network(rows: int) -> keras.Model:
    layers = [keras.layers.Embedding(rows, _WIDTH), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((), dtype="int64"), *layers])


def batches(rows: int) -> tf.data.Dataset:
    ids = tf.random.stateless_uniform([1024, _BATCH], [0, 0], 0, rows, tf.int64)
    return tf.data.Dataset.from_tensor_slices((ids, tf.ones(ids.shape))).repeat()


def errors(table: keras.Model, ids: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.square(table(ids)[:, 0] - labels)


def plain_steps(rows: int, name: str) -> Callable[[int], None]:
    table, optimizer, data = network(rows), keras.optimizers.get(name), iter(batches(rows))
    optimizer.build(table.trainable_variables)

    @tf.function(autograph=False)
    def step(ids: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(errors(table, ids, labels))
        optimizer.apply(tape.gradient(loss, table.trainable_variables))

    def run(count: int) -> None:
        for batch in itertools.islice(data, count):
            step(*batch)

    return run


def seconds_a_step(run: Callable[[int], object], count: int) -> float:
    start = time.perf_counter()
    run(count)
    return (time.perf_counter() - start) / count


def compare(rows: int, name: str, rounds: int, per_loop: int) -> str:
    @model(lambda _: {"table": network(rows)}, lambda _: {"table": keras.optimizers.get(name)})
    def model_fn(ids: Any, labels: Any, mode: Any, _: Any, networks: Any) -> EstimatorSpec:
        return EstimatorSpec(mode, losses={"table": errors(networks["table"], ids, labels)})

    plain = plain_steps(rows, name)
    with tempfile.TemporaryDirectory() as folder:
        estimator = Estimator(model_fn, folder, RunConfig.create({"iterations_per_loop": per_loop}))
        with estimator.training(lambda: batches(rows)) as loop:

            def our_seconds(count: int) -> float:
                """Without the checkpoint at its end, which the plain step does not write."""
                before = loop.saver.seconds
                seconds = seconds_a_step(lambda n: loop.run_until(loop.step + n), count)
                return seconds - (loop.saver.seconds - before) / count

            plain(3), our_seconds(3)
            count = max(5, int(_SECONDS / seconds_a_step(plain, 5)))
            times = [(seconds_a_step(plain, count), our_seconds(count)) for _ in range(rounds)]
    ratios = [theirs / ours for theirs, ours in times]
    theirs, ours = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {name} | {theirs:.2f} ms | {ours:.2f} ms | {spread} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="The rows of the table.")
    parser.add_argument("--rounds", type=int, default=5, help="How often each side is timed.")
    parser.add_argument(
        "--optimizers", nargs="+", default=["sgd", "adagrad", "adam"], help="Keras's, by name."
    )
    parser.add_argument(
        "--iterations_per_loop", type=int, default=1, help="Our steps in each call into TensorFlow."
    )
    options = parser.parse_args()
    print("| Optimizer | Plain step | Ours | Our speed over its |\n|---|---|---|---|")
    for name in options.optimizers:
        print(compare(options.rows, name, options.rounds, options.iterations_per_loop), flush=True)


if __name__ == "__main__":
    main()
