import dataclasses
import gc
import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from official.utils.training.devices.strategy import use_logical_cpus

# isort: split
import tensorflow as tf  # after `official`, which sets its environment

from official.models.resnet import ResNet
from official.utils import Estimator
from official.utils.data import cache
from official.utils.kernels import library

# Tests compile many small programs, and run each only a few times. Those that start a process of
# their own get the usual optimisations there. Idle threads would spin on the other worker's core.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
use_logical_cpus(4)
tf.config.set_soft_device_placement(True)  # the default, unless the first op is in a tf.function
gc.freeze()  # as a main does; tracing is slower for each object that the collector visits
gc.set_threshold(100_000)
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and os.environ.get("ZOO_HUB") != "1":
        pytest.skip("downloads a model from the Hugging Face hub; set ZOO_HUB=1")
    if item.get_closest_marker("slow") and os.environ.get("ZOO_SLOW") != "1":
        pytest.skip("is slow; set ZOO_SLOW=1")
    if item.get_closest_marker("exhaustive") and os.environ.get("ZOO_EXHAUSTIVE") != "1":
        pytest.skip("is a further case of what CI tests; set ZOO_EXHAUSTIVE=1")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Our cache starts with only the compiled kernels; the hub's stays where it is."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    os.environ.setdefault("HF_HOME", str(default))
    library.load()
    built = [each for each in cache.folder().glob("kernels-*") if each.suffix != ".lock"]
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    cache.folder().mkdir()
    for path in built:
        (cache.folder() / path.name).symlink_to(path)


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, logger="official")
    return caplog


@pytest.fixture
def one_block(monkeypatch):
    """Every ResNet has a single block, since tracing takes time for each layer."""
    build = ResNet.__init__

    def shallow(self, architecture, **options):
        build(self, dataclasses.replace(architecture, blocks=(1,)), **options)

    monkeypatch.setattr(ResNet, "__init__", shallow)


@pytest.fixture
def no_export(monkeypatch):
    """For tests of whole runs that do not look at the SavedModel, which takes seconds."""
    monkeypatch.setattr(Estimator, "export_saved_model", lambda *_: "")


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        path = Path(os.environ.get("ZOO_DATA", ""), name)
        if "ZOO_DATA" not in os.environ or not path.is_dir():
            pytest.skip(f"needs the real data in $ZOO_DATA/{name}")
        return path

    return find
