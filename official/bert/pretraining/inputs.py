"""Opens the records that run_pretraining reads, or makes synthetic ones."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import tensorflow as tf
from pydantic import PositiveInt

from official.bert import synthetic
from official.bert.pretrained import initial_model
from official.bert.pretraining.masking import ExampleMaker, ExampleSettings
from official.bert.records import Records, Spec, serialize
from official.bert.serving.export import TOKEN_INPUTS
from official.bert.settings import BertSettings
from official.models.bert import Features
from official.utils import DataIdentity, InputError, files, setting
from official.utils.data.text.buckets import bucket_length
from official.utils.flags.fields import Group, Paths, free

_log = logging.getLogger(__name__)

S = TypeVar("S", bound=BertSettings)


@dataclass(frozen=True, kw_only=True)
class RecordFiles(Group):
    """The files that the records come from."""

    help_topic: ClassVar[str] = "Pretraining records"
    refused: ClassVar[dict[str, str]] = {"data_dir": "give input_file"}

    input_file: Paths = free((), "Train on these record files or patterns, separated by commas.")
    eval_file: Paths = free(
        (), "Evaluate on these held-out record files. Unset: 100 batches of input_file."
    )
    max_predictions_per_seq: PositiveInt = setting(
        20, "The most masked tokens in a sequence. Give the number that wrote the records."
    )

    def patterns(self, is_training: bool) -> tuple[str, ...]:
        return self.input_file if is_training else self.eval_file or self.input_file


def load(is_training: bool, params: BertSettings) -> Records:
    vocab_size = initial_model.config_of(params).vocab_size
    if params.use_synthetic_data:
        return _synthetic(vocab_size, params, num_documents=256 if is_training else 8)
    if not (patterns := params.record_files.patterns(is_training)):
        raise InputError("give input_file")
    records = Records.open(files.expand(patterns), _spec(params), vocab_size)
    _log.info("%s: %d records", ", ".join(patterns), records.size)
    return records


def with_sizes(params: S, train: Records | None, dev: Records | None) -> S:
    """Completes the settings with the lengths of an epoch and of an evaluation."""
    if dev and params.input_file and not params.eval_file:
        _log.warning("evaluating on input_file; give eval_file for a held-out score")
        params = params.with_derived(max_eval_steps=params.max_eval_steps or 100)
    return params.with_derived(num_train_examples=train.size) if train else params


def identities(params: BertSettings, train: Records | None, dev: Records | None) -> dict[str, Any]:
    """The fields of an Experiment that tell these records from others."""
    fields: dict[str, Any] = {"eval_examples": dev.size if dev else None}
    for name, records, is_training in (("train_data", train, True), ("eval_data", dev, False)):
        origin = params.data_origin(", ".join(params.record_files.patterns(is_training)))
        fields[name] = records and DataIdentity.of(origin, records.size, records.digest)
    return fields


def trimmed(features: Features, params: BertSettings) -> Features:
    """Cuts a batch's padding down to the shortest bucket that holds its sequences."""
    ends = features["input_mask"] * tf.range(1, params.max_seq_length + 1)
    length = bucket_length(ends, params.max_seq_length, params.length_buckets)
    return {**features, **{name: features[name][:, :length] for name in TOKEN_INPUTS}}


def _synthetic(vocab_size: int, params: BertSettings, num_documents: int) -> Records:
    tokenizer, length = synthetic.tokenizer(vocab_size), params.max_seq_length
    lengths = params.values_of(("max_seq_length", "max_predictions_per_seq"))
    maker = ExampleMaker(tokenizer, ExampleSettings.create(lengths))
    texts = synthetic.texts(tokenizer, 4 * num_documents, 1, length // 2, seed=num_documents)
    sentences = [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]
    documents = [sentences[start : start + 4] for start in range(0, len(sentences), 4)]
    examples = (example for each in documents for example in maker.examples(each, documents))
    made = tf.constant(list(map(serialize, examples)))
    return Records(len(made), lambda number: tf.gather(made, number), _spec(params))


def _spec(params: BertSettings) -> Spec:
    spec = dict.fromkeys(TOKEN_INPUTS, tf.io.FixedLenFeature([params.max_seq_length], tf.int64))
    masked = [params.max_predictions_per_seq]
    return spec | {
        "masked_lm_positions": tf.io.FixedLenFeature(masked, tf.int64),
        "masked_lm_ids": tf.io.FixedLenFeature(masked, tf.int64),
        "masked_lm_weights": tf.io.FixedLenFeature(masked, tf.float32),
        "next_sentence_labels": tf.io.FixedLenFeature([1], tf.int64),
    }
