"""The manual's examples run as they are printed."""

from tests import toy
from tests.helpers import examples_in


def test_capture(tmp_path, capsys):
    names = {"estimator": toy.estimator(tmp_path / "run"), "input_fn": toy.train_input}
    exec(*examples_in("debugging.md"), names | {"trace_dir": tmp_path / "trace"})
    assert capsys.readouterr().out.count("gradients/net/") == 3


def test_tuning(tmp_path):
    estimator = toy.estimator(tmp_path)
    names = {"estimator": estimator, "input_fn": toy.train_input, "budget": 0.1}
    exec(*examples_in("tuning.md"), names)
    assert estimator.state.step == 2
