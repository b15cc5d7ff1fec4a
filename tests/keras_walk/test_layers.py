"""Every layer of Keras trains, resumes and exports as it does under `fit`."""

import inspect
import random
from functools import partial

import keras
import pytest

from official.utils import InputError
from tests.keras_walk import comparison, layers

_IN_A_MODEL = 36
_SHUFFLED = random.Random(0).sample(sorted(layers.LAYERS), len(layers.LAYERS))
_QUICK = ["Normalization", "StringLookup", "Embedding", *_SHUFFLED[:3]]
_REST = [name for name in _SHUFFLED if name not in _QUICK]
GROUPS = [_REST[at : at + _IN_A_MODEL] for at in range(0, len(_REST), _IN_A_MODEL)]


def differences(folder, cases, **options):
    build = partial(comparison.side_by_side, cases)
    afresh = partial(build, adapt=False)
    data = comparison.batches(cases)
    return comparison.differences(folder, build, data, cases, build_afresh=afresh, **options)


def test_every_layer_and_option_has_a_case():
    kinds = {name: each for name, each in vars(keras.layers).items() if inspect.isclass(each)}
    known = {*layers.LAYERS, *layers.NOT_FOR_TENSORFLOW, *layers.ABSTRACT}
    unknown = {each for each in kinds.values() if issubclass(each, keras.Layer)}
    assert not unknown - {kinds[name] for name in known}

    options = {*inspect.signature(keras.Layer.__init__).parameters}
    options |= {f"add_weight_{e}" for e in inspect.signature(keras.Layer.add_weight).parameters}
    options -= {"self", "kwargs", "add_weight_self", "add_weight_args"}
    assert not options - {*layers.OPTIONS, *layers.ON_ONE_REPLICA}


@pytest.mark.parametrize(
    "names",
    [_QUICK, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in GROUPS)],
    ids=lambda names: names[0],
)
def test_layers_agree_with_fit(tmp_path, names):
    assert differences(tmp_path, {name: layers.LAYERS[name] for name in names}) == {}


@pytest.mark.slow
def test_the_options_of_layers_agree_with_fit(tmp_path):
    assert differences(tmp_path, layers.OPTIONS) == {}


@pytest.mark.slow
def test_what_needs_a_whole_batch_agrees_on_one_replica(tmp_path):
    build = partial(comparison.side_by_side, layers.ON_ONE_REPLICA, batch_size=4)
    data = comparison.batches(layers.ON_ONE_REPLICA).rebatch(4, drop_remainder=True)
    assert comparison.differences(tmp_path, build, data, layers.ON_ONE_REPLICA, replicas=1) == {}


@pytest.mark.parametrize("name", layers.ON_ONE_REPLICA)
def test_what_needs_a_whole_batch_is_refused_on_parts(tmp_path, name):
    build = partial(comparison.side_by_side, {name: layers.ON_ONE_REPLICA[name]}, batch_size=4)
    for options in ({"replicas": 2}, {"gradient_accumulation_steps": 2}):
        with pytest.raises(InputError, match=f"the layer .*{name.removeprefix('add_weight_')}"):
            comparison.estimator(tmp_path, build, **options)


@pytest.mark.exhaustive
def test_random_layers_resume_exactly(tmp_path):
    """RandAugment only chooses among the others, and takes as long to trace as all of them."""
    cases = {name: each for name, each in layers.RANDOM.items() if name != "RandAugment"}
    build, data = (
        partial(comparison.side_by_side, cases),
        comparison.batches(cases).take(1).repeat(),
    )
    estimator = comparison.estimator(tmp_path, build, save_checkpoints_steps=1)
    unbroken = estimator.train(lambda: data, steps=2).state.weights_sha256()
    for path in (tmp_path / "checkpoints").glob("ckpt-2.*"):
        path.unlink()
    assert estimator.train(lambda: data, max_steps=2).state.weights_sha256() == unbroken
