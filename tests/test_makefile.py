"""What `make run` would install, with stand-ins for an NVIDIA driver."""

import shutil
import subprocess

import pytest

from tests.helpers import ROOT

MAKE = shutil.which("make")
pytestmark = pytest.mark.skipif(MAKE is None, reason="needs make")


def dry_run(folder, *variables):
    """The folder stands for PATH, for the driver's place and for the virtual environment."""
    places = (f"VENV={folder}", f"NVIDIA_DRIVER={folder}/version")
    command = [MAKE, "--dry-run", "run", *places, *variables]
    env = {"PATH": str(folder)}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("present", "variables", "installs_cuda"),
    [
        ((), (), False),
        (("version",), (), True),
        (("nvidia-smi",), (), True),
        (("version", "nvidia-smi"), ("GPU=0",), False),
        ((), ("GPU=1",), True),
        ((".run", "version"), (), True),  # the driver came after the environment
        ((".run", ".gpu", "version"), (), False),
    ],
)
def test_run_installs_cuda_once_where_a_driver_is(tmp_path, present, variables, installs_cuda):
    for name in present:
        (tmp_path / name).touch(0o755)
    installs, main, _ = dry_run(tmp_path, *variables).stdout.partition("digits_main")
    assert main
    assert ("'.[gpu]'" in installs) == installs_cuda


def test_another_value_of_gpu_is_refused(tmp_path):
    process = dry_run(tmp_path, "GPU=yes")
    assert (process.returncode, process.stdout) == (2, "")
    assert 'GPU must be 0 or 1, not "yes"' in process.stderr
