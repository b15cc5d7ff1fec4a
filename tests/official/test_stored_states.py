"""The settings and the whole checkpoint of each family's stored run fit today's model."""

import importlib
import json

import pytest

from official.utils import Estimator
from official.utils.training import checkpoints
from tests.helpers import ROOT

MODEL_FNS = {
    "format_1_compressed": "official.resnet.cifar10_main:cifar10_model_fn",
    "format_1_dcgan": "official.gan.dcgan_main:dcgan_model_fn",
    "format_1_qanet": "official.qanet.qanet_main:qanet_model_fn",
}


@pytest.mark.parametrize("name", MODEL_FNS)
def test_a_stored_state_loads_whole(tmp_path, name):
    folder, (module, function) = ROOT / "tests/stored" / name, MODEL_FNS[name].split(":")
    record, result = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("settings", "result")
    )
    model_fn = getattr(importlib.import_module(module), function)
    state = Estimator(model_fn, tmp_path, params=record["settings"]).state
    state.load(checkpoints.read(checkpoints.locate(str(folder))), name)
    assert state.weights_sha256() == result["weights_sha256"]
