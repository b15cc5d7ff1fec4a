"""`--hooks mlflow,wandb` with the real libraries: a SQLite file, and W&B offline."""

import importlib.util
import json

import pytest

from tests.helpers import finish, python

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("mlflow", "wandb"))),
    reason="needs the extras; see `make test-extras`",
)

PROGRAM = """
import json, os, pathlib, signal, sys
from official.utils import Hook, Preempted
from tests import toy
import mlflow

class Preempt(Hook):
    every_n_steps = 6
    def after_step(self, report):
        os.kill(os.getpid(), signal.SIGTERM)

root = pathlib.Path(sys.argv[1])
settings = {"model_dir": root / "run", "hooks": "mlflow,wandb", "export": False}
settings |= {"train_steps": 8, "save_summary_steps": 2}
try:
    toy.recipe.run(settings, hooks=[Preempt()])
except Preempted:
    statuses = [mlflow.last_active_run().info.status]
result = toy.recipe.run(settings | {"train_steps": 12})
toy.recipe.run(toy.ToySettings.from_run(root / "run", eval_only=True))  # which sends nothing

client = mlflow.MlflowClient()
(run,) = client.search_runs(["0"])
curves = {
    name: [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)]
    for name in run.data.metrics
}
found = {"result": result, "statuses": [*statuses, run.info.status], "curves": curves}
(root / "found.json").write_text(json.dumps(found | run.data.to_dictionary()))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trackers")
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{root}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    env |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    env |= {f"WANDB_{name}DIR": str(root) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    finish(python("-c", PROGRAM, root, env=env))
    return root


def test_a_resumed_run_continues_its_mlflow_run(root):
    found = json.loads((root / "found.json").read_text())
    result, curves = found["result"], found["curves"]
    assert found["statuses"] == ["KILLED", "FINISHED"]
    assert (found["params"]["train_steps"], found["params"]["learning_rate"]) == ("8", "0.1")
    assert found["tags"]["resumed_with.train_steps"] == "12"
    assert found["tags"]["stop_reason"] == "completed"
    assert sorted(step for step, _ in curves["train/loss"]) == [2, 4, 6, 8, 10, 12]
    scores = [[each["global_step"], each["accuracy"]] for each in result["evaluations"]]
    assert sorted(curves["eval/accuracy"]) == scores
    assert found["metrics"]["result/accuracy"] == result["metrics"]["accuracy"]


def test_a_resumed_run_keeps_its_wandb_id(root):
    run_id = json.loads((root / "run/trackers.json").read_text())["wandb"]
    first, second = sorted(root.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{run_id}.wandb"
    for text in (b"learning_rate", b"train/loss", b"eval/accuracy", b"preempted"):
        assert text in first.read_bytes()
    assert b"result/accuracy" in second.read_bytes() and b"completed" in second.read_bytes()
