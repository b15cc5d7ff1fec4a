"""Run folders that each released format wrote must keep opening. Add one; never renew one."""

import json
import shutil

import pytest

from official.utils import InputError
from official.utils.report import runs
from official.utils.run_record import FORMAT_VERSION
from tests import toy
from tests.helpers import ROOT

SETTINGS = {"batch_norm": True, "dropout": 0.2, "adam": True, "ema_decay": 0.9, "train_epochs": 2}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_evaluates_reports_and_resumes(tmp_path, version):
    folder = shutil.copytree(ROOT / f"tests/stored/format_{version}", tmp_path / "run")
    stored = json.loads((folder / "result.json").read_text())
    assert runs.read_run(str(folder)).evaluation["accuracy"] == {4: stored["metrics"]["accuracy"]}
    evaluated = toy.run(folder, eval_only=True)
    assert evaluated["weights_sha256"] == stored["weights_sha256"]
    assert evaluated["metrics"] == pytest.approx(stored["metrics"], abs=1e-5)
    resumed, unbroken = toy.run(folder, **SETTINGS), toy.run(tmp_path / "unbroken", **SETTINGS)
    assert resumed["metrics"] == pytest.approx(unbroken["metrics"], abs=1e-4)


def test_a_setting_that_is_newer_than_a_run_counts_as_having_had_its_default(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "run")
    record = json.loads((folder / "settings.json").read_text())
    del record["settings"]["clip"]
    (folder / "settings.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="other settings: clip is 1.0, was None. Use"):
        toy.run(folder, **SETTINGS, clip=1)
