import configparser
import json
import os
import time
from pathlib import Path

import psutil
import pytest

from official.utils.benchmark import Task, command, generate_cfg, read_task, run_task, task_file
from official.utils.errors import InputError, ZooError
from official.utils.flags import command_line
from official.utils.run.recipe import load_recipe
from tests.helpers import ROOT

SPEED = {
    "patterns": r"['Speed: (\d+\.\d+|\d+) samples/sec']",
    "metrics": "['speed']",
    "compute_method": "['average']",
    "command_to_execute": "echo Speed: $(cat rate) samples/sec",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rate").write_text("100")


def write(**changes):
    lines = [f"{key} = {value}" for key, value in (SPEED | changes).items() if value is not None]
    Path("tasks.cfg").write_text("\n".join(["[other]", "x = 1", "[job]", *lines]))
    return "tasks.cfg"


def run(*flags, **changes):
    command.main(["--task-file", write(**changes), "--task-name", "job", *flags])
    return json.loads(Path("dlbenchmark_result.json").read_text())


def test_every_compute_method_and_the_keys(monkeypatch):
    monkeypatch.setenv("DEEPLEARNING_WORKERS_COUNT", "2")
    expected = {"average": 4, "last": 3, "p50": 2.5, "p90": 7.9, "total": 8, "average_aggregate": 8}
    result = run(
        *("--framework", "tf", "--metrics-suffix", "daily"),
        patterns=[r"Speed: \d+"] * 6 + [r"loss=(\S+)", r"rate (\S+)"],
        metrics=[*expected, "loss", "rate"],
        compute_method=[*expected, "last", "last"],
        command_to_execute="printf 'Speed: %s ' 1 2 10; echo Speed: 3 loss=-1e-3 rate 1,024.5 >&2",
    )
    for name, value in (expected | {"loss": -0.001, "rate": 1024.5}).items():
        assert result.pop(f"tf.job.{name}.daily") == pytest.approx(value)
    names = ("cpu_memory_usage", "uptime_in_seconds", "wall_seconds")
    assert sorted(result) == [f"tf.job.{name}.daily" for name in names]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"command_to_execute": "echo Speed: 1 samples/sec; exit 3"}, "exited with 3"),
        ({"command_to_execute": "true"}, "pattern of speed.* has no match"),
        ({"patterns": "['S.*']", "command_to_execute": "echo S 1 2"}, "exactly one number"),
        ({"metrics": "['a', 'b']"}, "1 patterns, 2 metrics, 1 compute_method"),
        ({"metrics": "open('ran', 'w')"}, "metrics must be a list of quoted strings"),
        ({"compute_method": "['mean']"}, "'mean' is not one of"),
        ({"compute_method": "['average_aggregate']"}, "DEEPLEARNING_WORKERS_COUNT must be set"),
        ({"patterns": "['(']"}, "not a regular expression"),
        ({"patterns": "['(a)(b)']"}, "several groups"),
        ({"command_to_execute": None}, "command_to_execute is missing"),
        (dict.fromkeys(["patterns", "metrics", "compute_method"]), "left no result.json"),
    ],
)
def test_a_fault_names_the_task_and_leaves_the_earlier_result(changes, message):
    earlier = run()
    with pytest.raises(ZooError, match=f"task job: .*{message}"):
        run(**changes)
    assert json.loads(Path("dlbenchmark_result.json").read_text()) == earlier
    assert not Path("ran").exists()


def test_a_file_saved_on_windows_reads_the_same():
    clean = read_task(write(), "job")
    Path("tasks.cfg").write_text(Path("tasks.cfg").read_text(), "utf-8-sig", newline="\r\n")
    assert read_task("tasks.cfg", "job") == clean
    with pytest.raises(InputError, match="did you mean 'job'"):
        read_task("tasks.cfg", "jobs")


OURS = "python -m official.resnet.cifar10_main"


@pytest.mark.parametrize(
    ("before", "spec", "after"),
    [
        ("t --gpus 16 --epochs 20", {"num_gpus": 4, "epochs": 3}, "t --gpus 4 --epochs 3"),
        ("t --gpus 8 --x 5%", {"num_gpus": 0, "epochs": -1, "other": 1}, "t --x 5%"),
        ("t --kvstore device", {"kvstore": "a; b", "dtype": "x"}, "t --kvstore 'a; b'"),
        ("sh -c 't --dtype float32'", {"dtype": "float16"}, "sh -c 't --dtype float16'"),
        (f"{OURS} --dd $(pwd)/d;x", {"dtype": "y"}, f"{OURS} --dd $(pwd)/d --dtype y;x"),
        (f'sh -c "{OURS} -a" "x"', {"dtype": "y"}, f'sh -c "{OURS} -a --dtype y" "x"'),
        ("t --gpus $((2 * 4)) -a", {"num_gpus": 1}, "t --gpus 1 -a"),
        (f"{OURS} --ng=1", {"num_gpus": 0}, f"{OURS} --ng=0"),
        (f"{OURS} --te 9", {"epochs": 2}, f"{OURS} --te 2 --train_steps None"),
        (f"{OURS} --dd 'a|b' 2>&1", {"num_gpus": 2}, f"{OURS} --dd 'a|b' --num_gpus 2 2>&1"),
    ],
)
def test_generate_cfg(before, spec, after):
    generate_cfg(write(command_to_execute=before), "out.cfg", task_name="job", **spec)
    written = configparser.ConfigParser()
    written.read("out.cfg")
    assert written.sections() == ["job"] and written["job"]["command_to_execute"] == after
    assert read_task("out.cfg", "job").num_gpus == spec.get("num_gpus", 0)


def test_a_flags_value_never_runs():
    echo, value = "echo Speed: 1 samples/sec --dtype float32 --kvstore device", "$(touch ran)"
    run("--dtype", value, "--kvstore", "`touch ran`", command_to_execute=echo)
    assert value in Path("job.log").read_text()
    with pytest.raises(InputError, match="task job: .*inside the command's quotes"):
        run("--dtype", value, command_to_execute=f'sh -c "{echo}"')
    assert not Path("ran").exists()


def test_a_baseline_fails_only_beyond_the_noise(capsys):
    counting = "echo Speed: $(cat rate) samples/sec; echo $(($(cat rate) + 10)) > rate"
    result = run("--repeat", "3", command_to_execute=counting)
    assert (result["job.speed"], result["job.speed_spread"]) == (110, 20)
    speed = {key: value for key, value in result.items() if "speed" in key}
    Path("old.json").write_text(json.dumps(speed))
    for rate in (91, 500):
        Path("rate").write_text(str(rate))
        run("--baseline", "old.json")
    Path("rate").write_text("89")
    with pytest.raises(ZooError, match="task job: worse than old.json in speed"):
        run("--baseline", "old.json")
    assert "FAIL  speed is 89, was 110; the noise is 20" in capsys.readouterr().out
    run("--baseline", "old.json", "--tolerance", "0.2")
    run("--baseline", "old.json", lower_is_better=["speed"])
    with pytest.raises(InputError, match="no key like tf.job.METRIC"):
        run("--baseline", "old.json", "--framework", "tf")
    with pytest.raises(InputError, match="would replace"):
        run("--baseline", "dlbenchmark_result.json")


def test_the_time_limit_ends_the_whole_group():
    with pytest.raises(ZooError, match="task job: .*time limit of 0.5 s"):
        run("--time-limit", "0.5", command_to_execute="sleep 300 & echo $! > pid; wait")
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_memory_is_that_of_the_tree_and_of_the_gpus(tmp_path, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\nprintf '0, a, 9000\\n1, b, 100\\n2, c, 300'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "c,1,0")
    hog = "python -c \"import time; b = b'x' * 2**27; time.sleep(2)\""
    result = run("--num-gpus", "2", command_to_execute=f"{hog} & {hog}; echo Speed: 1 samples/sec")
    assert 256 < result["job.cpu_memory_usage"] < 356
    assert [result[f"job.gpu_memory_usage_{n}"] for n in ("mean", "std", "max")] == [200, 0, 200]
    assert result["job.uptime_in_seconds"] == pytest.approx(
        time.time() - psutil.boot_time(), abs=60
    )


def test_a_task_gets_the_users_environment_and_an_empty_folder(monkeypatch):
    monkeypatch.setattr("official._DEFAULTED_VARIABLES", {"TF_ENABLE_ONEDNN_OPTS": "1"})
    result = """'{"examples_per_sec": 5, "metrics": {"f1": 0.5}}'"""
    checks = 'test -z "$TF_ENABLE_ONEDNN_OPTS$(ls "$BENCHMARK_DIR")"'
    task = Task("own", f'{checks} && echo {result} > "$BENCHMARK_DIR/result.json"')
    for _ in range(2):
        assert run_task(task, "own.log").metrics.items() >= {("examples_per_sec", 5), ("f1", 0.5)}


def test_every_recipe_has_a_built_in_task_with_valid_flags():
    modules = set()
    for name in task_file._parsed(task_file.BUILT_IN).sections():
        for spec in ({}, {"num_gpus": 0, "epochs": 2, "dtype": "float32"}):
            _, _, module, *flags = read_task(task_file.BUILT_IN, name, **spec).command.split()
            settings = load_recipe(module).settings
            settings.create(command_line.overrides_from_arguments(settings, flags))
        modules.add(ROOT / f"{module.replace('.', '/')}.py")
    assert modules == {p for p in ROOT.glob("official/*/*.py") if "\nrecipe = " in p.read_text()}


@pytest.mark.slow
def test_a_built_in_task_reads_result_json(monkeypatch, real_data):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = ["--data-dir", str(real_data("mnist")), "--output", "out/mnist.json"]
    command.main(["--task-name", "mnist", *flags, "--", "--model", "linear", "--mts", "200"])
    result = json.loads(Path("out/mnist.json").read_text())
    assert result["mnist.accuracy"] > 0.7 and result["mnist.examples_per_sec"] > 0
    assert sorted(os.listdir("out")) == ["mnist.json", "mnist.log"] and not Path("runs").exists()
