import json
import os

import pytest

from official.bert.run_squad import SquadSettings
from official.resnet.digits_main import DigitsSettings
from official.utils import InputError, RunSettings
from official.utils.flags import script_mode
from tests import toy


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda **variables: os.environ.update({k: str(v) for k, v in variables.items()})


def test_variables_fill_in_what_flags_leave_open(job):
    assert script_mode.completed(RunSettings, {}) == {}
    job(SM_MODEL_DIR="/m", SM_NUM_GPUS=4, SM_CHANNEL_TRAINING="/d/training")
    expected = {"model_dir": "/m", "num_gpus": "4", "data_dir": "/d/training"}
    assert script_mode.completed(RunSettings, {}) == expected
    assert "data_dir" not in script_mode.completed(DigitsSettings, {})
    given = {"model_dir": "/c", "num_gpus": 1, "data_dir": "/d/training/inner"}
    assert script_mode.completed(RunSettings, given) == given | {"export_dir": "/m"}
    job(SM_CHANNEL_VALIDATION="/d/validation")
    assert script_mode.completed(RunSettings, {})["data_dir"] == "/d"


def test_a_channel_gives_the_setting_of_its_name(job, tmp_path):
    (tmp_path / "train.json").touch()
    job(SM_CHANNEL_TRAIN_FILE=tmp_path, SM_CHANNEL_INIT_CHECKPOINT="/d/bert")
    assert script_mode.completed(SquadSettings, {}) == {
        "train_file": str(tmp_path / "train.json"),
        "pretrained_model_checkpoint_path": "/d/bert",
    }


def test_hosts_become_tf_config(job):
    job(SM_HOSTS='["algo-2", "algo-1"]', SM_CURRENT_HOST="algo-3")
    with pytest.raises(InputError, match="SM_HOSTS"):
        script_mode.join_hosts()
    job(SM_CURRENT_HOST="algo-2")
    script_mode.join_hosts()
    assert json.loads(os.environ["TF_CONFIG"]) == {
        "cluster": {"worker": ["algo-1:2222", "algo-2:2223"]},
        "task": {"type": "worker", "index": 1},
    }


def test_a_main_leaves_its_error_in_the_failure_file(job, tmp_path):
    job(SM_MODEL_DIR=tmp_path / "model", SM_OUTPUT_DATA_DIR=tmp_path / "data")
    with pytest.raises(SystemExit, match="3"):
        toy.recipe.main(["--poison_step", "2", "--adam", "False"])
    assert (tmp_path / "failure").read_text().startswith("diverged: the loss")
    assert not json.loads((tmp_path / "model/settings.json").read_text())["settings"]["adam"]
