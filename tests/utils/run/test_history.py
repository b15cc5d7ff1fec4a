"""Which evaluation is a run's best."""

from types import SimpleNamespace

import pytest

from official.utils import RunSettings
from official.utils.run.records.history import History


@pytest.mark.parametrize(
    ("has_two_stages", "accuracy", "step"), [(True, 0.83, 0), (True, 0.85, 9), (False, 0.83, 9)]
)
def test_all_layers_must_beat_the_head_by_a_standard_error(has_two_stages, accuracy, step):
    """That of 80% on 100 examples is four points."""
    experiment = SimpleNamespace(
        metric="accuracy",
        higher_is_better=True,
        params=RunSettings(),
        has_two_stages=has_two_stages,
    )
    evaluations = [
        {"global_step": at, "accuracy": score, "eval_examples": 100}
        for at, score in ((0, 0.8), (9, accuracy))
    ]
    assert History(experiment, evaluations).best["global_step"] == step
