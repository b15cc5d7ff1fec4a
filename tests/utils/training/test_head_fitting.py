import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from official.utils.training import head_fitting


@pytest.mark.parametrize("classes", [2, 4])
def test_the_fitted_head_is_a_logistic_regression_at_any_scale(classes):
    random = np.random.default_rng(0)
    labels = np.arange(40) % classes
    features = random.normal(size=(40, 6)) + np.eye(6)[labels]
    features = (features - features.mean(0)) / np.sqrt(features.var(0).mean())
    expected = LogisticRegression().fit(features, labels).predict_proba(features)
    kernel, bias = head_fitting.solve(moved := 30 * features + 7, labels, classes + 1, False)
    np.testing.assert_allclose(tf.nn.softmax(moved @ kernel + bias)[:, :-1], expected, atol=2e-3)
    kernel, bias = head_fitting.solve(moved, np.stack([labels == 0, 0 * labels], 1), 2, False)
    first = LogisticRegression().fit(features, labels == 0).predict_proba(features) * [0, 1]
    np.testing.assert_allclose(tf.sigmoid(moved @ kernel + bias), first[:, ::-1], atol=2e-3)


def test_a_sample_for_the_head_keeps_rare_classes():
    labels = np.repeat([0, 1], [50, 3])
    assert np.bincount(labels[head_fitting.sample(labels, 0, 10)]).tolist() == [7, 3]


def test_numbers_get_a_linear_regression():
    features = np.random.default_rng(0).normal(5, 3, (200, 4))
    kernel, bias = head_fitting.solve(features, 2 * features[:, 1] - 7, 1, False)
    np.testing.assert_allclose([*kernel[:, 0], *bias], [0, 2, 0, 0, -7], atol=0.1)


def test_the_temperature_undoes_overconfidence_and_stops_short_of_certainty():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (4000, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert head_fitting.temperature(5 * logits, labels) == pytest.approx(5, rel=0.08)
    several = (logits + random.logistic(size=logits.shape) > 0).astype(np.int8)
    assert head_fitting.temperature(logits / 3, several) == pytest.approx(1 / 3, rel=0.08)
    all_right = np.tile([3.0, 0.0], (8, 1))
    temperature = head_fitting.temperature(all_right, np.zeros(8, int))
    assert softmax(all_right[0] / temperature)[0] == pytest.approx(0.9, abs=1e-3)


def test_a_change_keeps_the_labels_only_if_a_head_can_tell():
    random = np.random.default_rng(0)
    labels = np.arange(100) % 2
    plain, other = random.normal(size=(2, 100, 4)) + 3 * np.eye(4)[labels]
    assert head_fitting.keeps_labels(plain, other, labels, 2)
    assert not head_fitting.keeps_labels(plain, plain[:, [1, 0, 2, 3]], labels, 2)
    assert not head_fitting.keeps_labels(plain[:, 2:], plain[:, 2:], labels, 2)
