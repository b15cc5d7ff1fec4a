"""Two real worker processes, on loopback."""

import json
import signal
import socket

import numpy as np
import pytest

from official.utils.debug import create_trial, modes
from official.utils.training.weights import checkpoints
from tests import toy
from tests.helpers import finish, python

pytestmark = pytest.mark.slow

SETTINGS = {"batch_norm": True, "sync_batch_norm": True, "clip": 0.5, "decay": True}
SETTINGS |= {"train_steps": 150, "steps_per_eval": 50, "learning_rate": 0.01}
SETTINGS |= {"save_checkpoints_steps": 20, "log_step_count_steps": 10}


def free_port_pair():
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
            return port


def start(folder, settings=None, *, slurm=False, main=("-m", "tests.toy")):
    port = free_port_pair()
    workers = [f"127.0.0.1:{port + index}" for index in range(2)]

    def environment(index):
        if slurm:
            variables = {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "PROCID": index}
            variables["STEP_NODELIST"] = "127.0.0.1"
            return {f"SLURM_{name}": str(value) for name, value in variables.items()}
        task = {"type": "worker", "index": index}
        return {"TF_CONFIG": json.dumps({"cluster": {"worker": workers}, "task": task})}

    capture = {"debug_dir": folder / "trace", "debug_save_interval": 70, "debug_rules": "all"}
    settings = (settings or SETTINGS | capture) | {"slurm_port": port}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    folders = (folder, folder / "unshared")  # as on hosts with no file system in common
    return [python(*main, "--md", folders[i], *flags, env=environment(i)) for i in (0, 1)]


def wait_for_step(process, step):
    assert any(line.startswith(f"step {step}/") for line in process.stdout), process.stderr.read()


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def largest_difference(*folders):
    one, two = (checkpoints.read(checkpoints.locate(str(each))) for each in folders)
    return max(np.abs(one[name] - two[name]).max() for name in one)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    return folder, [finish(process) for process in start(folder)]


def test_two_workers_match_one_process(unbroken, tmp_path):
    alone, together = toy.run(tmp_path, **SETTINGS), result_of(unbroken[0])
    assert (together["replicas"], together["eval_examples"]) == (2, 50)
    assert together["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)
    assert largest_difference(tmp_path, unbroken[0]) < 1e-5


def test_two_workers_match_one_process_with_every_option_and_an_input_that_ends(tmp_path):
    """A hook on the chief asks to stop at step 9, and the workers next agree at step 10."""
    settings = toy.EVERY_OPTION | {"one_epoch": True, "train_steps": 30, "steps_per_eval": 30}
    settings |= {"embedded": True}
    (hook := tmp_path / "stopping.py").write_text(
        "class AtNine:\n every_n_steps = 9\n def after_step(self, report): return True"
    )
    watching = {"hooks": f"{hook}:AtNine", "profile_steps": "3,7"}  # both cut the chief's loops
    workers = start(tmp_path / "two", settings | watching)
    toy.run(tmp_path / "one", **settings, max_train_steps=10, export=False)
    for process in workers:
        finish(process)
    stopped = result_of(tmp_path / "two")
    assert (stopped["stop_reason"], stopped["global_step"]) == ("hook", 10)
    assert list((tmp_path / "two").glob("plugins/profile/*"))
    assert not (tmp_path / "two" / "unshared").exists()
    assert largest_difference(tmp_path / "one", tmp_path / "two") < 1e-5


def test_only_the_chief_speaks_and_writes(unbroken):
    folder, (chief, other) = unbroken
    assert "on 50 examples" in chief[0]
    assert all(line.startswith("warning: waiting for") for line in "".join(other).splitlines())
    assert not (folder / "unshared").exists()
    assert len(list(folder.glob("events.out.*"))) == 1
    assert (folder / "metric.log").read_text().count('"accuracy"') == 3


def test_captured_gradients_are_those_of_all_workers(unbroken, tmp_path):
    toy.run(tmp_path, **SETTINGS, mts=1, debug_dir=tmp_path / "trace", debug_collections="all")
    name = "gradients/net/sequential/dense/kernel"
    alone, together = (create_trial(each / "trace") for each in (tmp_path, unbroken[0]))
    assert together.steps(modes.TRAIN) == [0, 70, 140]
    np.testing.assert_allclose(*(t.tensor(name).value(0) for t in (alone, together)), atol=1e-6)


def test_a_signal_and_then_a_kill_end_in_the_unbroken_weights(unbroken, tmp_path):
    chief, other = start(tmp_path)
    wait_for_step(chief, 10)
    other.send_signal(signal.SIGTERM)
    messages = [finish(process, status=75)[1] for process in (chief, other)]
    stopped = result_of(tmp_path)
    assert stopped["stop_reason"] == "preempted"
    assert all(f"preempted at step {stopped['global_step']};" in each for each in messages)

    chief, other = start(tmp_path)
    wait_for_step(chief, stopped["global_step"] + 30)
    other.kill()
    finish(other, status=-signal.SIGKILL)
    assert "restart them all" in finish(chief, status=1)[1]

    outputs = [finish(process) for process in start(tmp_path, slurm=True)]
    assert "Resuming" in outputs[0][0]
    for key in ("weights_sha256", "evaluations", "replicas"):
        assert result_of(tmp_path)[key] == result_of(unbroken[0])[key]
    traces = (create_trial(each / "trace") for each in (tmp_path, unbroken[0]))
    resumed, whole = (each.tensor("losses/loss").values(modes.TRAIN) for each in traces)
    assert resumed == whole


AS_GPUS = """
import json, os
from official.utils.training.devices.cluster import Cluster
from official.utils.training.step import step_runner
from tests import toy
Cluster.devices = ["GPU:0"]
step_runner._SECONDS_A_LOOP = 100 * json.loads(os.environ["TF_CONFIG"])["task"]["index"]
toy.recipe.main()
"""


@pytest.mark.exhaustive
def test_workers_loop_by_default_on_gpus_however_their_clocks_differ(tmp_path):
    settings = {"train_steps": 45, "steps_per_eval": 45, "export": False}
    workers = start(tmp_path / "two", settings, main=("-c", AS_GPUS))
    toy.run(tmp_path / "one", **settings)
    for process in workers:
        finish(process)
    assert largest_difference(tmp_path / "one", tmp_path / "two") < 1e-5
