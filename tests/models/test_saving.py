"""Every network of ours saves as a .keras file, and loads with its outputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.models import bert, dcgan, mnist, qanet
from official.models.fast_net import fast_net
from official.models.resnet import Architecture, ResNet
from official.resnet.compression.quantization import quantized
from official.utils.training.model_fn import precision
from tests.bert import config, features

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
TOKENS = features()
MASKED = TOKENS | {"masked_lm_positions": np.ones((3, 1), np.int32)}
WORDS = {f"{part}_words": np.array([[2, 3, 0]]) for part in ("context", "question")}
BERT, GAN = bert.BertConfig(**config()), dcgan.colour_architecture(8, 4)


def resnet(**options):
    return ResNet(Architecture(blocks=(1,), width=4, filters={"a": 1}), num_classes=3, **options)


@keras.saving.register_keras_serializable()
def own_block(layers, x, width, stride, name):
    return layers.add(layers.conv(x, width, 1, stride, name), x)


def frozen():
    with precision("bf16"):
        (network := resnet(data_format="channels_first")).freeze_body()
    return network


def small_qanet():
    sizes = {"word_dim": 4, "char_dim": 0, "hidden_size": 8, "num_heads": 2, "model_blocks": 1}
    return qanet.QANet(qanet.QANetConfig(vocabulary_size=5, embedding_convs=1, **sizes))


NETWORKS = {
    "resnet": (resnet, IMAGES),
    "own block": (lambda: resnet(block=own_block), IMAGES),
    "frozen in bf16": (frozen, IMAGES),
    "quantized": (lambda: quantized(resnet(), 4), IMAGES),
    "fast": (lambda: fast_net([4], 2, num_classes=3, bn_momentum=0.5), IMAGES),
    "mnist": (mnist.linear, np.ones((1, 28, 28, 1), np.float32)),
    "generator": (lambda: dcgan.generator(GAN, 3), IMAGES[:, 0, 0]),
    "discriminator": (lambda: dcgan.discriminator(GAN, spectral_norm=True), IMAGES),
    "encoder": (lambda: bert.BertEncoder(BERT, pooler=False), TOKENS),
    "classifier": (lambda: bert.BertClassifier(BERT, 3), TOKENS),
    "spans": (lambda: bert.BertSpanLabeler(BERT), TOKENS),
    "pretrainer": (lambda: bert.BertPretrainer(BERT), MASKED),
    "qanet": (small_qanet, WORDS),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_loads_as_it_was_saved(tmp_path, name):
    build, inputs = NETWORKS[name]
    network, random = build(), np.random.default_rng(1)
    network.set_weights([random.uniform(0.1, 0.3, each.shape) for each in network.weights])
    network.save(tmp_path / "network.keras")
    loaded = keras.saving.load_model(tmp_path / "network.keras")
    tf.nest.map_structure(np.testing.assert_array_equal, loaded(inputs), network(inputs))
    np.testing.assert_equal(loaded.get_weights(), network.get_weights())
    assert len(loaded.trainable_weights) == len(network.trainable_weights)
