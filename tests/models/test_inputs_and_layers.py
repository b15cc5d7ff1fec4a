"""Networks honour or refuse what they are given, and show the outputs of their inner layers."""

from collections import UserDict

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.models import bert, dcgan, mnist
from official.models.resnet import Architecture, ResNet
from official.models.vit import vision_transformer
from official.resnet import cifar10_main
from tests.bert import config, features
from tests.models.test_saving import WORDS, small_qanet

BERT, TOKENS = bert.BertConfig(**config(layers=2)), features()
THEIRS = dict(zip(("input_ids", "attention_mask", "token_type_ids"), TOKENS.values(), strict=True))
TINY = Architecture(blocks=(1, 1), width=4, large_images=True)


def images(count, size, channels=3):
    return np.random.default_rng(0).normal(size=(count, size, size, channels)).astype(np.float32)


def small_vit():
    return vision_transformer(3, 8, 4, hidden_size=6, num_hidden_layers=2)


@pytest.mark.parametrize(
    "build",
    [bert.BertEncoder, bert.BertSpanLabeler, lambda sizes: bert.BertClassifier(sizes, 2, "mean")],
)
def test_bert_takes_the_names_and_the_mapping_of_transformers(build):
    network = build(BERT)
    tf.nest.map_structure(np.testing.assert_array_equal, network(UserDict(THEIRS)), network(TOKENS))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (TOKENS | {"position_ids": TOKENS["input_ids"]}, "got .*position_ids"),
        (TOKENS | THEIRS, "two names of one input"),
        (TOKENS | {"input_mask": TOKENS["input_mask"][:1]}, "input_mask has the shape"),
        (TOKENS["input_ids"], "takes a dict.*got ndarray"),
    ],
)
def test_bert_refuses_what_it_would_ignore(inputs, message):
    with pytest.raises(ValueError, match=message):
        bert.BertTagger(BERT, 2)(inputs)


def test_the_other_networks_refuse_other_keys_sizes_and_channels():
    gan = dcgan.colour_architecture(8, 4)
    for network, wrong in (
        (small_qanet(), WORDS | {"context_mask": WORDS["context_words"]}),
        (small_qanet(), {"context_words": WORDS["context_words"]}),
        (ResNet(TINY, num_classes=2), images(1, 8, channels=6)),
        (small_vit(), images(1, 8, channels=6)),
        (dcgan.discriminator(gan), images(1, 16)),
        (dcgan.generator(gan, 3), np.ones((1, 6), np.float32)),
        (mnist.linear(), images(1, 14, channels=4)),
    ):
        with pytest.raises(ValueError):
            network(wrong)


def test_the_cifar_model_fn_gives_a_row_for_each_image_of_any_size():
    spec = cifar10_main.model_fn(images(1, 64), None, "infer", {"resnet_size": 8})
    flat = cifar10_main.model_fn(np.ones((2, 3072), np.float32), None, "infer", {}, spec.networks)
    assert [each.predictions["classes"].shape for each in (spec, flat)] == [(1,), (2,)]


def test_a_vit_takes_any_size_also_if_its_trace_does_not_know_it():
    network = small_vit()
    traced = tf.function(network).get_concrete_function(tf.TensorSpec([None, None, None, 3]))
    for batch in (images(1, 16), images(4, 4), images(2, 8), images(1, 16)[:, :4]):
        expected = network(batch)
        assert expected.shape == (len(batch), 3)
        np.testing.assert_allclose(traced(batch), expected, atol=1e-5)


def test_the_last_feature_map_or_hidden_state_is_what_the_head_reads():
    resnet, vit, encoder = ResNet(TINY, num_classes=2), small_vit(), bert.BertEncoder(BERT)
    maps = resnet.feature_maps(batch := images(2, 16))
    assert [each.shape[1:] for each in maps] == [(8, 8, 4), (4, 4, 4), (2, 2, 8)]
    logits = resnet.get_layer("dense")(np.mean(maps[-1], (1, 2)))
    np.testing.assert_allclose(logits, resnet(batch), atol=1e-5)
    states = vit.hidden_states(batch)
    assert [each.shape for each in states] == [(2, 17, 6)] * 3
    np.testing.assert_allclose(vit.head(vit.norm(states[-1][:, 0])), vit(batch), atol=1e-5)
    _, _, last = encoder.hidden_states(THEIRS)
    np.testing.assert_array_equal(last, encoder(TOKENS)["sequence_output"])


@pytest.mark.parametrize(
    ("build", "method", "inputs"),
    [
        (lambda: ResNet(TINY, num_classes=2), "feature_maps", images(3, 16)),
        (small_vit, "hidden_states", images(3, 8)),
        (lambda: bert.BertClassifier(BERT, 2), "hidden_states", TOKENS),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:When providing `inputs`")
def test_fit_trains_a_network_through_its_inner_layers(build, method, inputs):
    network = build()
    names, first = [each.path for each in network.weights], network.weights[0].numpy()
    given = tf.nest.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype.name), inputs)
    inner = keras.layers.Flatten()(getattr(network, method)(given)[1])
    model = keras.Model(given, keras.layers.Dense(1)(inner))
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(inputs, np.ones(3), verbose=0)
    assert not np.array_equal(network.weights[0], first)
    assert [each.path for each in network.weights] == names
