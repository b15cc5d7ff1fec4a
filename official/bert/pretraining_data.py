"""Batches of pretraining records."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from official.bert import synthetic
from official.bert.export import TOKEN_INPUTS
from official.bert.pretraining_examples import ExampleMaker, ExampleSettings
from official.bert.pretraining_settings import PretrainingSettings
from official.bert.records import Records, Spec, serialize
from official.models.bert import BertConfig, Features
from official.utils import InputContext, files
from official.utils.data.buckets import bucket_length

INPUTS = (*TOKEN_INPUTS, "masked_lm_positions")


@dataclass(frozen=True)
class PretrainingData:
    records: Records
    params: PretrainingSettings

    def batches(
        self, is_training: bool, batch_size: int, context: InputContext | None = None
    ) -> tf.data.Dataset:
        return self.records.batches(is_training, batch_size, context).map(self._trimmed)

    def first(self, count: int) -> dict[str, np.ndarray]:
        return {name: each.numpy() for name, each in next(iter(self.batches(False, count))).items()}

    def _trimmed(self, features: Features) -> Features:
        longest = self.params.max_seq_length
        ends = features["input_mask"] * tf.range(1, longest + 1)
        length = bucket_length(ends, longest, self.params.length_buckets)
        return {**features, **{name: features[name][:, :length] for name in TOKEN_INPUTS}}


def load(
    patterns: Sequence[str], config: BertConfig, params: PretrainingSettings
) -> PretrainingData:
    records = Records.open(files.expand(patterns), _spec(params), config.vocab_size)
    return PretrainingData(records, params)


def make_synthetic(config: BertConfig, params: PretrainingSettings, count: int) -> PretrainingData:
    tokenizer, length = synthetic.tokenizer(config.vocab_size), params.max_seq_length
    lengths = {"max_seq_length": length, "max_predictions_per_seq": params.max_predictions_per_seq}
    maker = ExampleMaker(tokenizer, ExampleSettings.create(lengths))
    texts = synthetic.texts(tokenizer, 4 * count, 1, length // 2, seed=count)
    sentences = [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]
    documents = [sentences[start : start + 4] for start in range(0, len(sentences), 4)]
    made = tf.constant(
        [serialize(e) for each in documents for e in maker.examples(each, documents)]
    )
    return PretrainingData(Records(len(made), lambda n: tf.gather(made, n), _spec(params)), params)


def _spec(params: PretrainingSettings) -> Spec:
    spec = dict.fromkeys(TOKEN_INPUTS, tf.io.FixedLenFeature([params.max_seq_length], tf.int64))
    masked = [params.max_predictions_per_seq]
    return spec | {
        "masked_lm_positions": tf.io.FixedLenFeature(masked, tf.int64),
        "masked_lm_ids": tf.io.FixedLenFeature(masked, tf.int64),
        "masked_lm_weights": tf.io.FixedLenFeature(masked, tf.float32),
        "next_sentence_labels": tf.io.FixedLenFeature([1], tf.int64),
    }
