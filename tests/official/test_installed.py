"""The package as users get it, in a folder that has its own utils.py and models.py."""

import json
import shutil
import subprocess

import pytest

from official.utils import own_source
from tests.helpers import ROOT, examples_in, finish, python, write_cifar, write_mnist

PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")

IMPORTS = """
import os, sys
from absl import flags
flags.DEFINE_string("data_dir", None, "The researcher's own.")
import official
assert "tensorflow" not in sys.modules
import official.utils, tensorflow as tf
known, entries = set(flags.FLAGS), os.listdir()
from official.bert import create_pretraining_data, run_classifier, run_pretraining, run_squad
from official.gan import dcgan_main
from official.mnist import mnist_main
from official.qanet import qanet_main
from official.resnet import cifar10_main, digits_main, imagenet_main
import models, utils
assert models.MINE and utils.MINE and "site" in official.__file__
assert (set(flags.FLAGS), os.listdir()) == (known, entries)
tf.config.threading.set_inter_op_parallelism_threads(2)  # fails once a device is in use
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("official", "models", "utils"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    """Installs from a git URL. `.ci/wheel` tests the wheel."""
    folder = tmp_path_factory.mktemp("site")
    finish(python(*PIP, "install", *OFFLINE, "--target", folder, f"git+{source.as_uri()}"))
    return folder


@pytest.fixture
def user(site, tmp_path):
    for name in ("utils.py", "models.py"):
        (tmp_path / name).write_text("MINE = True\n")
    env = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    return lambda *arguments, status=0: finish(python(*arguments, cwd=tmp_path, env=env), status)


@pytest.mark.slow
def test_every_source_and_data_file_is_installed_in_one_package(site):
    for name, content in (own_source.package_files() | own_source.shipped_data()).items():
        assert (site / name).read_bytes() == content
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["official"]


@pytest.mark.slow
def test_the_first_command_reaches_its_threshold_quietly_and_reports(user, tmp_path):
    out, err = user("-m", "official.resnet.digits_main")
    result = json.loads((tmp_path / "runs/digits/result.json").read_text())
    assert (result["stop_reason"], result["eval_examples"]) == ("threshold", 360)
    assert result["metrics"]["accuracy"] >= 0.97
    assert err == "" and "on 360 examples" in out and "\r" not in out
    assert (tmp_path / result["export"]["path"] / "saved_model.pb").exists()
    user("-m", "official", "report", "runs/digits")
    assert "threshold" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_bad_data_is_one_line_and_exit_2(user, tmp_path):
    write_mnist(tmp_path / "data")
    (tmp_path / "data/t10k-images-idx3-ubyte").write_bytes(b"<html>")
    out, err = user("-m", "official.mnist.mnist_main", "--dd=data", "--num_gpus=2", status=2)
    assert (out, err) == ("", "error: data/t10k-images-idx3-ubyte: not an IDX file of images\n")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_imports_have_no_side_effects_and_the_documented_example_runs(user, tmp_path):
    write_cifar(tmp_path / "cifar10", per_file=52)
    out, _ = user("-c", IMPORTS + examples_in("python.md")[0].replace("steps=10", "steps=2"))
    assert "'global_step': 2" in out
    assert list(tmp_path.glob("runs/mine/export/*/saved_model.pb"))


@pytest.mark.slow
def test_upstreams_way_of_writing_a_main_hands_its_flags_to_the_driver(user, tmp_path):
    program = (
        "from absl import app, flags\n"
        "from official.resnet import cifar10_main\n"
        "from official.utils.run import driver\n"
        "driver.run = lambda s, *_: dict(metrics={}, global_step=s.last_step, eval_examples=0)\n"
        "cifar10_main.define_cifar_flags()\n"
        "app.run(lambda _: print(cifar10_main.run_cifar(flags.FLAGS)))\n"
    )
    out, _ = user("-c", program, "--synth", "--rs=8", "--bs=4", "--mts=1")
    assert "'global_step': 1" in out
