"""What only a process of its own can show: kills, locks, exit statuses and the terminal."""

import json
import os
import pty
import signal
import termios

import pytest

from benchmarks import survival
from official.utils import InputError
from tests import toy
from tests.helpers import ROOT, finish, python, write_cifar


@pytest.mark.slow
def test_kills_end_in_the_unbroken_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = ["official.resnet.cifar10_main", "--data_dir", str(write_cifar(tmp_path))]
    command += ["--resnet_size=8", "--batch_size=8"]
    command += ["--train_steps=80", "--steps_per_eval=20"]
    unbroken, _ = survival.run_unbroken(command, tmp_path / "unbroken")
    broken, landed, _ = survival.run_with_kills(
        command, tmp_path / "broken", kills=2, seconds=0.5, seed=0, save_steps=3
    )
    assert landed == 2
    for key in ("weights_sha256", "evaluations", "best"):
        assert broken[key] == unbroken[key]


@pytest.mark.slow
def test_a_running_folder_is_locked_and_ctrl_c_preempts_it(tmp_path):
    terminal, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 120))
    flags = ["--train_steps=1000000", "--steps_per_eval=1000000", "--save_checkpoints_steps=50"]
    process = python("-m", "tests.toy", "--md", tmp_path, "--hooks=", *flags, stderr=device)
    try:
        screen = b""
        while b"examples/s" not in screen or not list(tmp_path.glob("checkpoints/*.index")):
            screen += os.read(terminal, 1000)
        assert b"/1000000 |" in screen and b"loss" in screen and b"left" in screen
        with pytest.raises(InputError, match="another process is training"):
            toy.run(tmp_path, clean=True)
        process.send_signal(signal.SIGSTOP)  # so that it does not fill the terminal meanwhile
        assert toy.run(tmp_path, eval_only=True)["eval_examples"] == 50
        assert not (tmp_path / "result.json").exists()
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGINT)
        finish(process, status=75)
    finally:
        process.kill()
        os.close(terminal)
        os.close(device)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["stop_reason"] == "preempted"
    assert (tmp_path / f"checkpoints/ckpt-{result['global_step']}.index").exists()
