"""The closed division from the recipe to the checkers' verdicts."""

import dataclasses
import json
import os
import re
import subprocess
from unittest import mock

import pytest

from official.bert import run_pretraining
from official.resnet.classifier import mlperf_rules
from official.utils import InputError, run_record
from official.utils.errors import ZooError
from official.utils.mlperf import rules, score, system
from official.utils.mlperf.submission import Submission, Verdict
from official.utils.report import page, runs
from tests.helpers import sampled
from tests.mlperf import events, status, values
from tests.utils.mlperf import scripted

EVALUATIONS = {"resnet": 15, "bert": 17}
"""They bring a run to 58 epochs, or to 5.6 million examples, which is the reference's pace."""


pytestmark = pytest.mark.usefixtures("no_export")


def submit(folder, name, *options, evaluations=None, **changes):
    """Runs the command. Each run after the first is a copy with its own seed and duration."""
    first = folder / "result_1.txt"

    def in_this_process(command):
        flags = dict(each[2:].split("=") for each in command[3:] if "=" in each)
        seed, flags["mlperf_org"] = int(flags["seed"]), "A lab/2"
        if seed == 1:
            scripted.run(name, evaluations or EVALUATIONS[name], **flags, **changes)
            return mock.Mock(status=0)
        lines = [
            json.loads(each.removeprefix(rules.MARK)) for each in first.read_text().splitlines()
        ]
        for event in lines:
            event["value"] = seed if event["key"] == "seed" else event["value"]
            event["time_ms"] += 6000 * seed * (event["key"] == "run_stop")
        (folder / f"seed_{seed}").mkdir()
        with open(flags["mlperf_log"], "w") as log:
            log.writelines(f"{rules.MARK}{json.dumps(each)}\n" for each in lines)
        return mock.Mock(status=0)

    with mock.patch.object(score.child_process, "run", in_this_process):
        count = f"--runs={rules.required_runs(name)}"
        score.main([f"--output_dir={folder}", count, *options, scripted.__name__])
    return json.loads((folder / "score.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), sampled([("resnet", 5), ("bert", 10)], "resnet"))
def test_a_closed_submission_passes_every_checker(tmp_path, capsys, name, count):
    (tmp_path / "system.yaml").write_text("cooling: air\nsystem_name: Desk 1.10\n")
    summary = submit(tmp_path, name, f"--system_file={tmp_path}/system.yaml")
    assert list(summary["checks"].values()) == ["pass"] * 5, capsys.readouterr().out
    assert "FOUND NO ERRORS" in (tmp_path / "checks/package_checker.txt").read_text()
    assert f"pass  summarizer   {summary['score']:.3f} minutes" in capsys.readouterr().out
    assert len(list(tmp_path.glob(f"A_lab_2/results/Desk_1.10/{name}/result_*.txt"))) == count
    described = json.loads((tmp_path / "A_lab_2/systems/Desk_1.10.json").read_text())
    assert (described["cooling"], described["division"], len(described)) == ("air", "closed", 33)
    implementations = tmp_path / f"A_lab_2/benchmarks/{name}/implementations"
    assert (implementations / "reference-zoo/official/utils/run/driver.py").exists()
    assert f"--runs={count}" in (implementations / "Desk_1.10/run_and_time.sh").read_text()

    shown = page.render([runs.read_run(str(tmp_path / "seed_1"))])
    expected = ("58 epochs", "56.0 epochs") if name == "resnet" else ("5,570,560 examples",)
    assert all(each in shown for each in (*expected, "Minutes to target"))


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Five logs of ResNet that pass."""
    folder = tmp_path_factory.mktemp("logs")
    scripted.run("resnet", 15, model_dir=folder, mlperf_log=folder / "log.txt", seed=1)
    text = (folder / "log.txt").read_text()
    return [text.replace('"seed", "value": 1', f'"seed", "value": {seed}') for seed in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ('"value": 2.5e-05', '"value": 3e-05', {"package", "compliance", "summarizer"}),
        ('"epoch_num": 58', '"epoch_num": 30', {"package", "convergence"}),
        (r'"seed", "value": \d', '"seed", "value": 1', {"package"}),
        ("no such text", "", {"package", "system"}),
    ],
    ids=["weight decay", "too fast", "seeds", "system"],
)
def test_each_checker_fails_on_its_own_fault(tmp_path, logs, old, new, failing):
    log = tmp_path / "log.txt"
    log.write_text(logs[0])
    logged = {key: event["value"] for key, event in score._last_events(str(log)).items()}
    described = system.describe(logged, {"devices": ["CPU:0"], "replicas": 1})
    if "system" in failing:
        del described["cooling"]
    submission = Submission(tmp_path, "resnet", described)
    submission.write([re.sub(old, new, each).encode() for each in logs], ["tests.toy"], range(5))
    verdicts = submission.check(score.minutes_to_train(str(log)))
    assert {each.tool for each in verdicts if each.status == "FAIL"} == failing


@pytest.mark.slow
def test_faster_convergence_scales_the_score(tmp_path):
    summary = submit(
        tmp_path, "bert", evaluations=16, batch_size=6144
    )  # a little faster than the reference
    assert list(summary["checks"].values()) == ["pass"] * 5
    unscaled = score.score(summary["minutes"])
    assert summary["scaling"] > 1 and summary["score"] == unscaled * summary["scaling"]
    with (
        mock.patch.object(Submission, "check", return_value=[Verdict("package", "FAIL", "")]),
        pytest.raises(ZooError, match="fails a check"),
    ):
        submit(tmp_path, "bert")
    assert not list(tmp_path.rglob("scaling.json"))
    (tmp_path / "seed_2/mlperf_source.json").unlink()  # as an earlier release left it
    assert submit(tmp_path, "bert")["checks"] == {}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("resnet", {"batch_size": 3264, "momentum": 0.5}, "momentum is 0.5, not 0.9"),
        ("resnet", {"batch_size": 256, "warmup_epochs": 2.5}, r"warms up for 2\.\d+ epochs"),
        ("resnet", {"weight_decay": 3e-4}, "lars_opt_weight_decay is 0.0003, which fails"),
        ("resnet", {"weight_decay": 0}, "lars_opt_weight_decay is 0.0, which fails"),
        ("resnet", {"batch_size": 256, "learn_rate": 0.1234}, "sgd_opt_base_learning_rate is"),
        ("resnet", {"end_learning_rate": 0.01}, "end_learning_rate is 0.01"),
        ("resnet", {"resnet_size": 18}, "resnet_size is 18, not 50"),
        ("resnet", {"mix_up": True}, "mix_up is True"),
        ("resnet", {"epochs_between_evals": 1}, "epochs_between_evals is 1, not 4"),
        ("resnet", {"batch_size": 70_000}, "batch_size is over 67840"),
        ("resnet", {"use_synthetic_data": True}, "the data is synthetic"),
        ("resnet", {"across_epochs": False}, "across_epochs is False"),
        ("resnet", {"pixel_std": (58, 57, 57)}, "pixel_std is"),
        ("resnet", {"stop_threshold": 0.5}, "stop_threshold is under the target"),
        ("bert", {"steps_per_eval": 1}, "not at every 20 steps"),
        ("bert", {"optimizer": "adamw"}, "optimizer is adamw"),
        ("bert", {"max_eval_steps": 3}, "max_eval_steps is 3"),
    ],
    ids=str,
)
def test_a_broken_rule_is_refused_before_the_run(tmp_path, name, changes, message):
    with pytest.raises(InputError, match=f"{message}.*--mlperf_division open"):
        scripted.run(name, 1, model_dir=tmp_path, mlperf_log=tmp_path / "log.txt", **changes)
    assert not list(tmp_path.iterdir())


def test_a_rule_that_breaks_during_the_run_is_never_a_success(tmp_path):
    log = tmp_path / "log.txt"
    scripted.run("resnet", 1, eval_examples=49_999, model_dir=tmp_path, mlperf_log=log)
    assert (status(log), values(log, "eval_accuracy")) == ("aborted", [0.76])
    assert "49999 examples" in events(log, "run_stop")[0]["metadata"]["deviations"][0]
    scripted.run("bert", 1, max_train_steps=7, model_dir=tmp_path / "early", mlperf_log=log)
    assert "off the cadence" in events(log, "run_stop")[0]["metadata"]["deviations"][0]
    assert status(log) == "aborted"


def test_a_closed_run_drops_its_data_from_the_page_cache(tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)
    (tmp_path / "data/train/a").write_text("a")
    folders = {"data_dir": tmp_path / "data", "model_dir": tmp_path / "run"}
    with mock.patch("os.posix_fadvise", create=True) as advise:
        scripted.run("resnet", 1, mlperf_log=tmp_path / "log.txt", **folders)
    assert (advise.call_count, values(tmp_path / "log.txt", "cache_clear")) == (1, [True])


@pytest.mark.parametrize("name", rules.RULESETS)
def test_the_recipe_logs_each_reference_point_and_keeps_the_rules(name):
    for batch_size, point in rules.reference_points(name).items():
        params = scripted.settings_of(name, batch_size=batch_size)
        benchmark = scripted.FAMILIES[name][1].benchmark(params)
        logged = {
            key.removeprefix("lars_").replace("opt_lamb_epsilon", "opt_epsilon"): value
            for key, value in benchmark.hyperparameters(1).items()
        }
        expected = dict(point.hyperparameters)
        expected.pop("gradient_accumulation_steps", None)  # which changes none of BERT's results
        if batch_size % expected.get("model_bn_span", 1):
            del expected["model_bn_span"]
        logged["optimizer"] = logged["opt_name"]
        assert {key: logged[key] for key in expected} == expected
        assert benchmark.deviations == []


def test_given_values_and_the_replicas_count_beside_a_reference_point():
    params = scripted.settings_of("resnet", batch_size=3264, num_gpus=2, learn_rate=9)
    assert (params.learn_rate, params.gradient_accumulation_steps) == (9, 8)
    assert (params.warmup_epochs, params.decay_end_step, params.total_steps) == (
        2,
        14_523,
        42 * 393,
    )
    assert scripted.settings_of("resnet", batch_size=8192).decay_end_step == 5 * 157 + 6095


def test_a_run_that_has_started_keeps_its_hyperparameters(tmp_path):
    own = {"model_dir": tmp_path, "batch_size": 3264}
    scripted.run("resnet", None, **own, max_train_steps=1)
    record = run_record.read(str(tmp_path))  # as if an earlier release had had another table
    earlier = {
        "recipe": "official.resnet.imagenet_main",
        "settings": record.settings | {"learn_rate": 5},
    }
    dataclasses.replace(record, **earlier).write(str(tmp_path))
    assert scripted.settings_of("resnet", **own).learn_rate == 5
    assert scripted.settings_of("resnet", **own, clean=True).learn_rate == 10.5


def test_a_batch_without_a_reference_point_gets_the_list(log):
    params = scripted.settings_of("resnet", batch_size=512)
    assert "at a batch of 512" in log.text and "batches of 1632, 3264, 4096" in log.text
    assert not params.enable_lars and mlperf_rules.benchmark(params).deviations == []


def test_bert_evaluates_by_its_batch_and_may_start_part_way_up_its_warm_up():
    cadences = [scripted.settings_of("bert", batch_size=n).steps_per_eval for n in (256, 8192)]
    assert cadences == [586, 28]  # 150,000 and 225,000 examples
    optimizer = run_pretraining.optimizers(scripted.settings_of("bert", batch_size=8192))["bert"]
    rates = []
    for step in (0, 210, 211):
        optimizer.iterations.assign(step)
        rates.append(float(optimizer.learning_rate) / 0.00288293)
    assert rates == pytest.approx([76 / 287, 286 / 287, 1 - 211 / 600])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colling: air", "'colling' is not a field"),
        ("division: closed", "give --mlperf_division"),
        ("number_of_nodes: two", "must be a whole number"),
    ],
)
def test_a_bad_system_file_is_named_before_any_run(tmp_path, text, message):
    (tmp_path / "system.yaml").write_text(text)
    with pytest.raises(InputError, match=f"system.yaml: .*{message}"):
        score.main([f"--system_file={tmp_path}/system.yaml", "no.such.main"])


def test_a_system_has_the_files_that_the_rules_list_and_its_scripts_run_in_the_code(tmp_path):
    system = {"submitter": "lab", "system_name": "desk"}
    Submission(tmp_path, "resnet", system).write([], ["tests.toy", "--data_dir=a b"], [4, 5])
    folder = tmp_path / "lab/benchmarks/resnet/implementations/desk"
    scripts = ["setup.sh", "init_datasets.sh", "run_and_time.sh"]
    assert {*os.listdir(folder)} == {"desk_reference-zoo.json", "README.md", *scripts}
    assert json.loads((folder / "desk_reference-zoo.json").read_text())["seeds"] == [4, 5]
    (stand_in := tmp_path / "python").write_text('#!/bin/sh\nls requirements.txt; echo "$#: $*"')
    stand_in.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    setup, _, run = (
        subprocess.check_output(["sh", folder / each], env=env, text=True) for each in scripts
    )
    assert setup == "requirements.txt\n5: -m pip install -r requirements.txt\n"
    assert run.endswith("7: -m official mlperf --runs=2 --first_seed=4 tests.toy --data_dir=a b\n")
