import json
from datetime import datetime

import numpy as np
import pytest

from official.utils import RunSettings, StepReport
from official.utils.logs import hooks, hooks_helper, logger
from official.utils.logs.metric_hook import LoggingMetricHook
from official.utils.training.hooks import Hooks, Pace, RunInfo


def metrics(folder):
    return [json.loads(line) for line in (folder / "metric.log").read_text().splitlines()]


def drive(hook, steps):
    """Each step takes a second longer than the one before, for 10 examples."""
    running = Hooks([hook])
    running.notify("begin", RunInfo("", 0, {}, 1))
    for step in range(1, steps + 1):
        pace = Pace(10 * step, step * (step + 1) / 2)
        report = StepReport(step, {"loss": 1 / step, "accuracy": 0.5}, lambda pace=pace: pace)
        running.after_step(report)
    running.notify("end", report)


def test_a_metric_line(tmp_path):
    logger.BenchmarkLogger(tmp_path / "new").log_metric("top", 1, "%", 1e4, {"b": 2, "a": "x"})
    (line,) = metrics(tmp_path / "new")
    assert datetime.strptime(line.pop("timestamp"), "%Y-%m-%dT%H:%M:%S.%fZ")
    extras = [{"name": "a", "value": "x"}, {"name": "b", "value": 2}]
    assert line == {
        "name": "top",
        "value": 1.0,
        "unit": "%",
        "global_step": 10000,
        "extras": extras,
    }


def test_an_evaluation_gives_a_line_for_each_sorted_key(tmp_path):
    results = {"loss": float("nan"), "global_step": np.int64(7), "accuracy": np.float32(0.5)}
    logger.BenchmarkLogger(tmp_path).log_estimator_evaluation_result(results)
    found = [(each["name"], each["value"], each["global_step"]) for each in metrics(tmp_path)]
    assert found == [("accuracy", 0.5, 7), ("loss", None, 7)]


def test_what_is_no_number_only_warns(tmp_path, log):
    file_logger = logger.BenchmarkFileLogger(tmp_path)
    file_logger.log_metric("name", "text")
    file_logger.log_evaluation_result("{'loss': 1}")
    assert not list(tmp_path.iterdir()) and len(log.records) == 2


def test_run_info(tmp_path):
    with logger.benchmark_context(RunSettings(model_dir=tmp_path)):
        logger.get_benchmark_logger().log_run_info("net", "data", {"a": 1, "b": 0.5, "c": None})
    assert type(logger.get_benchmark_logger()) is logger.BaseBenchmarkLogger
    run = json.loads((tmp_path / "benchmark_run.log").read_text())
    assert run["run_parameters"] == [
        {"name": "a", "long_value": 1},
        {"name": "b", "float_value": 0.5},
        {"name": "c", "string_value": "None"},
    ]
    assert "TF_ENABLE_ONEDNN_OPTS" in [
        each["name"] for each in run["tensorflow_environment_variables"]
    ]
    assert run["machine_config"]["memory_total"] > 0 and run["model_name"] == "net"


def test_the_metric_hook_logs_on_its_cadence_and_at_the_end(tmp_path):
    drive(LoggingMetricHook({"tag": "loss"}, log_dir=tmp_path, every_n_iter=2, at_end=True), 5)
    found = [(each["name"], each["global_step"], each["value"]) for each in metrics(tmp_path)]
    assert found == [("tag", 2, 0.5), ("tag", 4, 0.25), ("tag", 5, 0.2)]


def test_the_metric_hook_by_the_clock(tmp_path):
    drive(LoggingMetricHook(["train_accuracy"], log_dir=tmp_path, every_n_secs=600), 5)
    assert [(each["name"], each["global_step"]) for each in metrics(tmp_path)] == [
        ("train_accuracy", 1)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_iter": 0},
        {"every_n_iter": 1, "every_n_secs": 1},
        {},
        {"every_n_iter": 1, "metric_logger": None},
        {"every_n_iter": 1, "log_dir": "both"},
    ],
)
def test_the_metric_hook_refuses_an_unclear_request(options):
    with pytest.raises(ValueError, match="exactly one"):
        LoggingMetricHook(["loss"], **{"metric_logger": logger.BaseBenchmarkLogger()} | options)


def test_a_value_that_does_not_exist_is_named():
    with pytest.raises(ValueError, match="'los'; a step has"):
        drive(hooks.LoggingTensorHook(["los"], every_n_iter=1), 1)


def test_examples_per_second_leaves_out_the_warm_steps(tmp_path):
    (hook,) = hooks_helper.get_train_hooks(
        ["examplespersecondhook"], every_n_steps=4, warm_steps=2, benchmark_log_dir=tmp_path
    )
    drive(hook, 8)
    values = [each["value"] for each in metrics(tmp_path)]
    assert values == pytest.approx([20 / 7, 20 / 7, 60 / 33, 40 / 26])


def test_hooks_by_name():
    made = hooks_helper.get_train_hooks(list(hooks_helper.HOOKS), batch_size=8)
    assert [type(hook).__name__ for hook in made] == list(hooks_helper.HOOKS)
    with pytest.raises(ValueError, match="StepCounterHook"):
        hooks_helper.get_train_hooks(["StepCounterHook"])
