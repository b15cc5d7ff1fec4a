import numpy as np
import pytest
from sklearn import metrics

from official.utils.training.classification import ClassCounts


@pytest.mark.parametrize("shape", [(40,), (40, 5)])
def test_f1_equals_scikit_learns_for_one_label_and_for_several(shape):
    labels, guesses = np.random.default_rng(0).integers(
        4 if len(shape) == 1 else 2, size=(2, *shape)
    )
    counts = ClassCounts.of(labels, guesses, 5)
    assert counts.mean_f1() == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    each = metrics.f1_score(labels, guesses, average=None)
    assert counts.mean_f1(only=2) == pytest.approx(each[2])
    pooled = metrics.f1_score(labels, guesses, average="micro")
    assert counts.pooled().scores()["f1"] == pytest.approx([pooled])


def test_a_class_that_never_occurs_has_no_score_and_counts_as_zero_if_asked_for():
    counts = ClassCounts.of(np.array([0, 0]), np.array([0, 0]), 2)
    assert np.isnan([each[1] for each in counts.scores().values()]).all()
    assert (counts.mean_f1(), counts.mean_f1(only=1)) == (1, 0)
