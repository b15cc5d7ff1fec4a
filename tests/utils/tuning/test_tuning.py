"""The measurements are scripted here. benchmarks/input_tuning.py has real ones."""

import itertools
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
import yaml

from official.utils import InputError
from official.utils.commands import tune as command
from official.utils.commands import tune_trial as trial
from official.utils.data.input_fn import takes_context
from official.utils.data.order import index_batches
from official.utils.tuning import contest, optimize_input_fn, pipeline
from tests import toy


@pytest.fixture
def every_change_wins(monkeypatch):
    monkeypatch.setattr(contest, "beats", lambda challenger, holder: True)
    monkeypatch.setattr(pipeline, "_MEASUREMENTS", 10_000)


def listed(dataset, count=12):
    return [
        np.concatenate([x.ravel() for x in tf.nest.flatten(batch)]).tolist()
        for batch in dataset.take(count).as_numpy_iterator()
    ]


def test_a_gain_must_beat_the_noise():
    def beats(challenger, holder):
        return contest.beats(iter(challenger).__next__, iter(holder).__next__)

    assert beats([110, 112, 109], [100, 103, 99])
    assert not beats([110, 112, 104], [100, 103, 99])
    assert not beats([102], [100])  # and is dropped after one round


def test_a_tuned_input_gives_the_same_batches_and_keeps_its_context(tmp_path, every_change_wins):
    tuned = optimize_input_fn(toy.train_input)
    assert tuned.knobs.parallel_maps and tuned.knobs.prefetch and not tuned.knobs.cache
    assert takes_context(tuned) and tuned().options().autotune.enabled
    plain = toy.estimator(tmp_path / "a", seed=3).train(toy.train_input, steps=5)
    other = toy.estimator(tmp_path / "b", seed=3).train(tuned, steps=2).train(tuned, steps=3)
    np.testing.assert_array_equal(toy.weights(plain), toy.weights(other))


def test_only_what_repeats_and_fits_is_cached(every_change_wins):
    calls = itertools.count()

    def counted(number):
        return number + tf.numpy_function(lambda: np.int64(0 * next(calls)), [], tf.int64)

    def fixed(size=8):
        return tf.data.Dataset.range(size).map(counted).batch(2)

    tuned = optimize_input_fn(fixed)
    before = next(calls)
    assert listed(tuned()) == [[0, 1], [2, 3], [4, 5], [6, 7]] and next(calls) == before + 1
    assert listed(tuned(size=2)) == [[0, 1]]
    assert not optimize_input_fn(fixed, cache_bytes=30).knobs.cache

    def hidden_context():
        return index_batches(40, 4, is_training=True, num_epochs=1)

    assert not optimize_input_fn(hidden_context).knobs.cache

    def shuffled():
        return tf.data.Dataset.range(100).shuffle(100).batch(10)

    tf.random.set_seed(1)
    expected = listed(shuffled())
    tf.random.set_seed(1)
    tuned = optimize_input_fn(shuffled)
    assert not tuned.knobs.cache and listed(tuned()) == expected


def test_an_argument_is_tuned_unless_it_changes_the_batches(every_change_wins):
    def numbers(leaks, num_parallel_calls=0):
        return tf.data.Dataset.counter(leaks * num_parallel_calls).batch(2)

    assert optimize_input_fn(partial(numbers, False)).knobs.parallelism
    assert not optimize_input_fn(partial(numbers, True)).knobs.parallelism


def test_nothing_is_kept_without_a_gain(monkeypatch):
    monkeypatch.setattr(pipeline, "steady_rate", lambda *args, **kwargs: 100.0)
    assert optimize_input_fn(toy.eval_input).knobs == pipeline.Knobs()
    with pytest.raises(InputError, match="holds no batch"):
        optimize_input_fn(lambda: toy.eval_input().take(0))


def test_tune_writes_what_won_for_config_file(tmp_path, monkeypatch, capsys):
    tried, timed_for = [], []

    def measure(self, changes):
        tried.append(changes)
        timed_for.append(self._seconds)
        if changes.get("xla"):
            raise InputError("xla failed")
        return 100 + 50 * ("iterations_per_loop" in changes) + len(changes)

    monkeypatch.setattr(command.Trials, "_measure", measure)
    own, output = tmp_path / "own.yaml", tmp_path / "tuned.yaml"
    own.write_text("dropout: 0.25")
    command.main(["--output", str(output), "tests.toy", "--config_file", str(own), "--inter=1"])
    assert yaml.safe_load(output.read_text()) == {"dropout": 0.25, "iterations_per_loop": 10}
    assert "After:  151.0 examples/s, 1.51x" in capsys.readouterr().out
    assert not any("inter_op_parallelism_threads" in each for each in tried)
    with pytest.raises(InputError, match="own.yaml exists, and is not of the kind"):
        command.main(["--output", str(own), "tests.toy"])
    tried.clear()
    command.main(["--output", str(output), "--budget", "1e-9", "--trial_seconds", "2", "tests.toy"])
    assert timed_for[-1] == 2
    assert tried == [{}] and "The budget ended" in capsys.readouterr().out


@pytest.mark.slow
def test_a_trial_trains_in_its_own_process_and_writes_no_run(tmp_path):
    trials = command.Trials("tests.toy", ["--model_dir", str(tmp_path / "run")], 0.05)
    assert trials.run({}) > 0 and not (tmp_path / "run").exists()
    overrides = {"model_dir": tmp_path / "run", "iterations_per_loop": 3}
    assert trial.examples_per_sec(toy.recipe, overrides, 0.01) > 0
