"""Opens the records that run_pretraining reads, or makes synthetic ones."""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import tensorflow as tf
from pydantic import NonNegativeInt, PositiveInt

from official.bert import synthetic
from official.bert.pretrained import initial_model
from official.bert.pretraining.masking import ExampleMaker, ExampleSettings
from official.bert.records import Records, Spec, serialize
from official.bert.settings import BertSettings
from official.models.bert.networks import TOKEN_INPUTS, Features
from official.utils import DataIdentity, InputError, files, setting
from official.utils.data.text.buckets import bucket_length
from official.utils.flags.fields import Group, Paths, free
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

_HELD_OUT_RECORDS = 1000
_MOST_HELD_OUT = 0.05

S = TypeVar("S", bound=BertSettings)


@dataclass(frozen=True, kw_only=True)
class RecordFiles(Group):
    """The files that the records come from."""

    help_topic: ClassVar[str] = "Pretraining records"
    refused: ClassVar[dict[str, str]] = {"data_dir": "give input_file"}

    input_file: Paths = free((), "Train on these record files or patterns, separated by commas.")
    eval_file: Paths = free(
        (), "Evaluate on these record files. Unset: on the held_out_records of input_file."
    )
    held_out_records: NonNegativeInt = setting(
        0,
        "Never train on this many records of input_file, or on a twentieth if that is fewer. "
        "Unset: 1,000, unless there is an eval_file.",
    )
    max_predictions_per_seq: PositiveInt = setting(
        20, "The most masked tokens in a sequence. Give the number that wrote the records."
    )

    def implied(self, settings: BertSettings) -> dict[str, Any]:
        """Training holds records out even if it does not evaluate, since a later command may."""
        if self.eval_file or settings.use_synthetic_data:
            return {}
        if not settings.eval_only:
            return {"held_out_records": _HELD_OUT_RECORDS}
        run = TrainedRun.find(settings.init_checkpoint)
        return {"held_out_records": run.settings.get("held_out_records", 0)} if run else {}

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
    if params.held_out_records and (is_training or not params.eval_file):
        count = min(params.held_out_records, math.ceil(_MOST_HELD_OUT * records.size))
        records = records.side(count, held_out=not is_training)
        if not records.size:
            raise InputError("input_file has too few records to hold some out; give eval_file")
        _log.info("%d of them are %s", records.size, "trained on" if is_training else "held out")
    return records


def with_sizes(params: S, train: Records | None, dev: Records | None) -> S:
    """Completes the settings with the lengths of an epoch and of an evaluation."""
    if dev and params.input_file and not (params.eval_file or params.held_out_records):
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
