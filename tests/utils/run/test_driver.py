import dataclasses
import json
import os
import shutil
import signal

import pytest
import tensorflow as tf

from official.utils import Diverged, InputError, Preempted, Recipe, model
from official.utils.training.weights.checkpoints import Checkpoints
from tests import toy
from tests.helpers import fingerprint


def evaluated_steps(result):
    return [each["global_step"] for each in result["evaluations"]]


def scripted(*scores):
    """A recipe whose evaluations give these accuracies, in turn. A signal stands for itself."""
    remaining = list(scores)

    def score(*_):
        if isinstance(remaining[0], signal.Signals):
            os.kill(os.getpid(), remaining.pop(0))
        return {"accuracy": remaining.pop(0)}

    fn = model(toy.networks, toy.optimizers, settings=toy.ToySettings, score_fn=score)(toy.model_fn)
    return Recipe(toy.ToySettings, lambda each: dataclasses.replace(toy.plan(each), model_fn=fn))


FIVE_EPOCHS = {"train_epochs": 5, "epochs_between_evals": 2, "decay": True, "dropout": 0.2}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, toy.run(folder, **FIVE_EPOCHS)


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def test_a_run_evaluates_on_its_cadence_and_at_its_end(original):
    folder, result = original
    assert evaluated_steps(result) == [8, 16, 20]
    assert (result["stop_reason"], result["global_step"]) == ("completed", 20)
    assert (result["replicas"], result["devices"], result["eval_examples"]) == (1, ["CPU:0"], 50)
    assert result["metrics"]["accuracy"] == result["evaluations"][-1]["accuracy"] > 0.7
    assert result["examples_per_sec"] == pytest.approx(19 * 16 / result["train_seconds"])
    assert json.loads((folder / "result.json").read_text()) == result
    lines = map(json.loads, (folder / "metric.log").read_text().splitlines())
    assert [line["global_step"] for line in lines if line["name"] == "accuracy"] == [8, 16, 20]
    assert json.loads((folder / "benchmark_run.log").read_text())["dataset"] == {"name": "toy"}


def test_a_cap_keeps_the_schedule_and_the_cadence(original, tmp_path, log):
    capped = toy.run(tmp_path, max_train_steps=3, **FIVE_EPOCHS)
    assert (capped["global_step"], capped["eval_examples"]) == (3, 50)
    assert "on 50 examples" in log.text
    result = toy.run(tmp_path, **FIVE_EPOCHS)
    assert evaluated_steps(result) == [3, 8, 16, 20]
    assert result["weights_sha256"] == original[1]["weights_sha256"]
    assert "reshapes" not in log.text


def test_a_finished_run_trains_nothing_and_a_longer_one_warns(original, finished, log):
    before = fingerprint(finished / "checkpoints")
    again = toy.run(finished, **FIVE_EPOCHS)
    assert "already finished" in log.text
    assert again | {"export": None} == original[1] | {"export": None}
    assert fingerprint(finished / "checkpoints") == before
    longer = toy.run(finished, **FIVE_EPOCHS | {"train_epochs": 6})
    assert evaluated_steps(longer) == [8, 16, 20, 24]
    assert "from 20 to 24 steps, which reshapes" in log.text
    assert len(list((finished / "export").iterdir())) == 1


def test_a_longer_run_at_a_constant_rate_does_not_warn(tmp_path, log):
    toy.run(tmp_path, train_epochs=1)
    assert toy.run(tmp_path, train_epochs=2)["global_step"] == 8
    assert "reshapes" not in log.text


def test_evaluations_of_a_lost_checkpoint_are_made_again(original, finished):
    (finished / "checkpoints/ckpt-20.index").write_bytes(b"")
    result = toy.run(finished, **FIVE_EPOCHS)
    assert result["evaluations"] == original[1]["evaluations"]


def test_patience_survives_a_preemption_and_keeps_the_best(tmp_path):
    recipe = scripted(0.6, 0.8, signal.SIGTERM, 0.7, 0.7)
    settings = {"model_dir": tmp_path, "train_epochs": 9, "patience": 2}
    with pytest.raises(Preempted, match="without --clean"):
        recipe.run(settings | {"clean": True})
    assert json.loads((tmp_path / "result.json").read_text())["stop_reason"] == "preempted"
    result = recipe.run(settings)
    assert (result["stop_reason"], evaluated_steps(result)) == ("patience", [4, 8, 12, 16])
    assert Checkpoints(str(tmp_path / "best")).steps() == [8]
    assert tf.saved_model.load(result["export"]["path"]).global_step.numpy() == 8


def test_a_reached_threshold_stays_reached_until_it_is_raised(tmp_path):
    recipe = scripted(0.6, 0.8, 0.9)
    settings = {"model_dir": tmp_path, "train_epochs": 9, "stop_threshold": 0.8}
    for _ in range(2):
        result = recipe.run(settings)
        assert (result["stop_reason"], result["global_step"]) == ("threshold", 8)
    assert recipe.run(settings | {"stop_threshold": 0.85})["global_step"] == 12


def test_divergence_is_recorded(tmp_path):
    with pytest.raises(Diverged):
        toy.run(tmp_path, train_epochs=3, poison_step=6)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["stop_reason"], result["global_step"]) == ("diverged", 6)
    assert Checkpoints(str(tmp_path / "checkpoints")).steps() == [4]
    evaluated = toy.run(tmp_path, eval_only=True, max_eval_steps=1)
    assert (evaluated["stop_reason"], evaluated["global_step"]) == ("diverged", 4)
    assert (evaluated["evaluations"], evaluated["eval_examples"]) == (result["evaluations"], 16)
    assert evaluated["eval_only"]["max_eval_steps"] == 1


def test_eval_only_takes_its_settings_from_the_folder_and_changes_no_checkpoint(tmp_path):
    trained = toy.run(tmp_path, classes=4, batch_norm=True)
    before = fingerprint(tmp_path / "checkpoints") | fingerprint(tmp_path / "best")
    result = toy.run(tmp_path, eval_only=True, num_gpus=2, batch_size=8, export_dir=tmp_path / "to")
    assert result["metrics"] == pytest.approx(trained["metrics"], abs=1e-6)
    assert result["examples_per_sec"] == trained["examples_per_sec"]
    assert fingerprint(tmp_path / "checkpoints") | fingerprint(tmp_path / "best") == before
    assert result["export"]["path"].startswith(str(tmp_path / "to"))
    assert tf.saved_model.load(result["export"]["path"]).global_step.numpy() == 4
    assert toy.run(tmp_path, eval_only=True, max_eval_steps=2)["eval_examples"] == 32
    with pytest.raises(InputError, match="classes is 5, was 4"):
        toy.run(tmp_path, eval_only=True, classes=5)


def test_eval_only_needs_a_checkpoint_or_pretrained_weights(original, tmp_path):
    with pytest.raises(InputError, match="needs a checkpoint"):
        toy.run(tmp_path / "none", eval_only=True)
    assert not (tmp_path / "none").exists()
    result = toy.run(tmp_path, eval_only=True, pretrained_model_checkpoint_path=original[0])
    assert result["metrics"] == original[1]["metrics"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"classes": 4, "seed": 1}, "seed is 1, was 0; classes is 4, was 3"),
        ({"batch_size": 15, "num_gpus": 2, "clean": True}, "try --batch_size=14"),
        ({"gradient_accumulation_steps": 3, "clean": True}, "try --batch_size=15"),
        ({"batch_size": 128, "clean": True}, "more than the 64 training examples"),
        ({"pmcp": "other"}, "pretrained_model_checkpoint_path is other, was None"),
        ({"pmcp": "other", "eval_only": True}, "is other, was None"),
        ({"export_dir": "nothing://bucket", "clean": True}, "cannot open nothing:// paths"),
        ({"hooks": "NoSuchHook", "clean": True}, "unknown name 'NoSuchHook'"),
        ({"pmcp": "nowhere", "clean": True}, "nowhere is neither"),
        ({"export_dir": f"{__file__}/inside", "clean": True}, "is a file"),
        ({"num_gpus": 2, "allow_soft_placement": False, "clean": True}, "no GPU"),
    ],
    ids=str,
)
def test_bad_input_leaves_an_existing_run_untouched(finished, overrides, message):
    before = fingerprint(finished)
    with pytest.raises(InputError, match=message):
        toy.run(finished, **FIVE_EPOCHS | overrides)
    assert fingerprint(finished) == before


def test_clean_removes_only_what_a_run_wrote(finished):
    names = ("notes.txt", "checkpoints/notes.txt", "export/mine/model.pb", "data/x.bin")
    for path in (finished / name for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    result = toy.run(finished, clean=True, classes=4)
    assert evaluated_steps(result) == [4]
    assert [(finished / name).read_text() for name in names] == ["mine"] * 4
    assert Checkpoints(str(finished / "checkpoints")).steps() == [4]
    assert len(list(finished.rglob("events.out.*"))) == 2
    assert (finished / "metric.log").read_text().count('"accuracy"') == 1


@pytest.mark.parametrize("name", ["settings.json", "result.json"])
def test_somebody_elses_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"theme": "dark"}')
    with pytest.raises(InputError, match=f"{name} .* use another folder"):
        toy.run(tmp_path, clean=True)
    assert (tmp_path / name).read_text() == '{"theme": "dark"}'


def test_somebody_elses_checkpoints_and_logs_survive_a_clean(tmp_path):
    tf.train.Checkpoint(weight=tf.Variable(1.0)).save(tmp_path / "theirs/checkpoints/ckpt")
    before = fingerprint(tmp_path)
    with pytest.raises(InputError, match="ckpt-1 belongs to no run"):
        toy.run(tmp_path / "theirs", clean=True)
    assert fingerprint(tmp_path) == before
    (tmp_path / "events.out.tfevents.1.theirs").write_text("theirs")
    toy.run(tmp_path, clean=True)
    assert (tmp_path / "events.out.tfevents.1.theirs").exists()


def test_the_estimator_respects_a_mains_folder(finished):
    with pytest.raises(InputError, match="dropout is 0.0, was 0.2"):
        toy.estimator(finished, decay=True).train(toy.train_input, steps=1)
    of_training = {k: v for k, v in FIVE_EPOCHS.items() if k != "epochs_between_evals"}
    toy.estimator(finished, **of_training).train(toy.train_input, steps=1)
    assert not (finished / "result.json").exists()


def test_a_folder_of_a_later_format_is_refused(finished):
    (finished / "settings.json").write_text('{"format_version": 99, "settings": {}}')
    with pytest.raises(InputError, match="format 99"):
        toy.run(finished)


@pytest.mark.slow
def test_a_remote_folder_trains_resumes_and_cleans():
    folder = "ram://bucket/run"
    toy.run(folder, train_epochs=1)
    assert evaluated_steps(toy.run(folder, train_epochs=2)) == [4, 8]
    assert evaluated_steps(toy.run(folder, clean=True)) == [4]
    assert tf.io.gfile.exists(f"{folder}/result.json") and not os.path.exists("ram:")


def test_an_input_that_ends_is_started_again(tmp_path):
    def plan(settings):
        return dataclasses.replace(toy.plan(settings), train_input_fn=lambda: toy.eval_input())

    result = Recipe(toy.ToySettings, plan).run({"model_dir": tmp_path, "train_steps": 11})
    assert result["global_step"] == 11


def test_logging_flags(tmp_path, log):
    toy.run(
        tmp_path / "run",
        train_steps=100,
        steps_per_eval=100,
        log_step_count_steps=40,
        hooks="loggingtensorhook ExamplesPerSecondHook,ProfilerHook,LoggingMetricHook",
        benchmark_log_dir=tmp_path / "logs",
        benchmark_test_id="nightly",
        benchmark_logger_type="BaseBenchmarkLogger",
    )
    metrics = (tmp_path / "logs/metric.log").read_text()
    assert metrics == (tmp_path / "run/metric.log").read_text()
    assert "current_examples_per_sec" in metrics and "train_accuracy" in metrics
    assert json.loads((tmp_path / "logs/benchmark_run.log").read_text())["test_id"] == "nightly"
    assert list((tmp_path / "run/plugins/profile").rglob("*.xplane.pb"))
    for expected in ("Benchmark metric", "step 80/100: loss", "examples/s", "train_accuracy = "):
        assert expected in log.text


def test_a_folder_of_tf_estimator_is_never_taken_for_an_empty_one(tmp_path):
    (old := tmp_path / "old").mkdir()
    tf.raw_ops.SaveV2(
        prefix=f"{old}/model.ckpt-3",
        tensor_names=["global_step"],
        shape_and_slices=[""],
        tensors=[3],
    )
    before = sorted(old.iterdir())
    for attempt in (lambda: toy.run(old), lambda: toy.estimator(old).evaluate(toy.eval_input)):
        with pytest.raises(InputError, match="holds tf.estimator's checkpoint model.ckpt-3"):
            attempt()
    assert sorted(old.iterdir()) == before
    with pytest.raises(InputError, match="model.ckpt-3 was written by tf.estimator.*names="):
        toy.estimator(tmp_path / "new", warm_start=old).initialize()
