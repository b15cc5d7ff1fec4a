"""A small GPT that learns to write one character at a time.

    python examples/char_gpt.py --data_dir DIR

It reads the .txt files in DIR, or without one the language reference that comes with Python. As
in enwik8, a character is a byte of UTF-8. The last tenth of the text is held out. Each evaluation
gives the perplexity of every held-out character, and prints a sample.
The network is GPT-2's (Radford et al., 2019).
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from official.utils import DataIdentity, EstimatorSpec, Experiment, InputContext, InputError
from official.utils import ModeKeys, Networks, Optimizers, Outcome, Recipe, RunSettings, Scope
from official.utils import Weighted, model, setting
from official.utils.data.order import index_batches

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from pydantic import PositiveFloat, PositiveInt

CHARACTERS = 256
PADDING = -1


@dataclass(frozen=True, kw_only=True)
class GptSettings(RunSettings):
    depth: PositiveInt = setting(2, "The number of blocks.", scope=Scope.MODEL)
    heads: PositiveInt = setting(4, "The number of attention heads.", scope=Scope.MODEL)
    head_size: PositiveInt = setting(24, "The width of each head.", scope=Scope.MODEL)
    window: PositiveInt = setting(64, "How many characters the network sees.", scope=Scope.MODEL)
    learning_rate: PositiveFloat = setting(4e-3, "AdamW's highest rate.")
    model_dir: str = "runs/char_gpt"
    batch_size: int = 16


def networks(params: GptSettings) -> Networks:
    width = params.heads * params.head_size
    ids = keras.Input((None,), dtype="int64")
    positions = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = layers.Embedding(CHARACTERS, width)(ids) + layers.Embedding(params.window, width)(positions)
    for _ in range(params.depth):
        attention = layers.MultiHeadAttention(params.heads, params.head_size, use_bias=False)
        normed = layers.LayerNormalization()(x)
        x += attention(normed, normed, use_causal_mask=True)
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(hidden)
    logits = layers.Dense(CHARACTERS, dtype="float32")(layers.LayerNormalization()(x))
    return {"gpt": keras.Model(ids, logits)}


def optimizers(params: GptSettings) -> Optimizers:
    warmup = params.total_steps // 20
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, params.total_steps - warmup, warmup_target=params.learning_rate, warmup_steps=warmup
    )
    return {"gpt": keras.optimizers.AdamW(rate, beta_2=0.99, global_clipnorm=1.0)}


@model(networks, optimizers, settings=GptSettings)
def model_fn(
    ids: tf.Tensor, next_ids: tf.Tensor, mode: ModeKeys, params: GptSettings, networks: Networks
) -> EstimatorSpec:
    logits = networks["gpt"](ids, training=mode == ModeKeys.TRAIN)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, {"logits": logits})
    is_text = tf.cast(next_ids != PADDING, tf.float32)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(next_ids, 0), logits)
    # `then` applies to the mean over the whole set. A mean of perplexities would be too high.
    metrics = {"perplexity": Weighted(losses, is_text, then=tf.exp)}
    return EstimatorSpec(mode, losses={"gpt": Weighted(losses, is_text)}, metrics=metrics)


def load(is_training: bool, params: GptSettings) -> tuple[np.ndarray, np.ndarray]:
    """Returns the text in windows, and the character that follows each of theirs."""
    text = "".join(topics.values()).encode()
    if params.data_dir:
        text = b"\n".join(path.read_bytes() for path in sorted(Path(params.data_dir).glob("*.txt")))
    if len(text) < 10 * params.window:
        raise InputError(f"{params.data_dir} needs .txt files of {10 * params.window} bytes in all")
    ids, border = np.frombuffer(text, np.uint8).astype(np.int64), len(text) * 9 // 10
    ids = ids[:border] if is_training else ids[border - 1 :]  # the first is read, but not scored
    missing = (0, -(len(ids) - 1) % params.window)
    inputs, targets = np.pad(ids[:-1], missing), np.pad(ids[1:], missing, constant_values=PADDING)
    return inputs.reshape(-1, params.window), targets.reshape(-1, params.window)


def input_fn(
    is_training: bool,
    batch_size: int,
    params: GptSettings,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
) -> tf.data.Dataset:
    ids, next_ids = map(tf.constant, load(is_training, params))
    batches = index_batches(
        len(ids), batch_size, is_training=is_training, num_epochs=num_epochs, context=context
    )
    return batches.map(lambda rows, seeds: (tf.gather(ids, rows), tf.gather(next_ids, rows)))


def sample(params: GptSettings, outcome: Outcome, length: int = 200) -> str:
    """Draws one character after another, with the same random numbers at each evaluation."""
    gpt = tf.function(outcome.networks["gpt"], input_signature=[tf.TensorSpec([1, None], tf.int64)])
    ids = list(b"\n")
    for place in range(length):
        logits = gpt([ids[-params.window :]])[:, -1]
        ids.append(int(tf.random.stateless_categorical(logits, 1, (params.seed, place))[0, 0]))
    return bytes(ids[1:]).decode(errors="replace")


def plan(settings: GptSettings) -> Experiment:
    train, test = load(True, settings), load(False, settings)
    origin = settings.data_dir or "Python's language reference"
    return Experiment.of(
        model_fn,
        input_fn,
        settings.replace(num_train_examples=len(train[0])),
        dataset_name="text",
        metric="perplexity",
        higher_is_better=False,
        eval_examples=len(test[0]),
        train_data=DataIdentity.of(origin, len(train[0]), train),
        eval_data=DataIdentity.of(origin, len(test[0]), test),
        texts={"sample": partial(sample, settings)},
    )


small = {"depth": 1, "heads": 2, "head_size": 4, "batch_size": 32, "train_steps": 20}
recipe = Recipe(GptSettings, plan, small=small, model_fn=model_fn)

if __name__ == "__main__":
    recipe.main()
