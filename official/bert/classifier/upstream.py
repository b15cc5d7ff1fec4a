"""The names of google-research/bert's run_classifier.py, which ours passes on."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import records, upstream
from official.bert.classifier import task_features, tasks
from official.bert.classifier.custom_task import CustomProcessor
from official.bert.classifier.tasks import (
    ColaProcessor,
    DataProcessor,
    InputExample,
    MnliProcessor,
    MrpcProcessor,
    Sst2Processor,
    XnliProcessor,
)
from official.bert.tokenization import FullTokenizer
from official.models.bert import BertConfig
from official.models.bert.networks import TOKEN_INPUTS
from official.utils import InputContext, files, user_output
from official.utils.training.model_fn import ModelFn

__all__ = [
    "ColaProcessor",
    "CustomProcessor",
    "DataProcessor",
    "InputExample",
    "InputFeatures",
    "MnliProcessor",
    "MrpcProcessor",
    "Sst2Processor",
    "XnliProcessor",
    "convert_examples_to_features",
    "file_based_convert_examples_to_features",
    "file_based_input_fn_builder",
]


def builder_of(model_fn: ModelFn) -> Callable[..., ModelFn]:
    """Returns a `model_fn_builder` that takes `num_labels` too, as the classifier's does."""

    def model_fn_builder(
        bert_config: BertConfig, num_labels: int, *others: Any, **named: Any
    ) -> ModelFn:
        with_labels = model_fn.with_defaults(label_names=[str(n) for n in range(num_labels)])
        return upstream.builder_of(with_labels)(bert_config, *others, **named)

    return model_fn_builder


class InputFeatures(NamedTuple):
    """One example, padded to the sequence length, as google-research/bert holds it."""

    input_ids: list[int]
    input_mask: list[int]
    segment_ids: list[int]
    label_id: int
    is_real_example: bool = True


def convert_examples_to_features(
    examples: Sequence[InputExample],
    label_list: Sequence[str],
    max_seq_length: int,
    tokenizer: Tokenizer | FullTokenizer,
) -> list[InputFeatures]:
    """Tokenizes and pads each example. A missing label becomes 0."""
    return list(_padded(examples, label_list, max_seq_length, tokenizer))


def _padded(
    examples: Sequence[InputExample], labels: Sequence[str], length: int, tokenizer: Any
) -> Iterator[InputFeatures]:
    tokenizer = tokenizer.tokenizer if isinstance(tokenizer, FullTokenizer) else tokenizer
    rows, _ = task_features.convert(examples, tokenizer, length)
    number_of = tasks.label_numbers(labels)
    all_ids = np.split(rows.ids, np.cumsum(rows.lengths)[:-1])
    for example, ids, first in zip(examples, all_ids, rows.first_lengths, strict=True):
        tokens: dict[str, Any] = dict(records.token_features(ids.tolist(), int(first), length))
        label, place = example.label, example.place or example.guid
        yield InputFeatures(**tokens, label_id=0 if label is None else number_of(label, place))


def file_based_convert_examples_to_features(
    examples: Sequence[InputExample],
    label_list: Sequence[str],
    max_seq_length: int,
    tokenizer: Tokenizer | FullTokenizer,
    output_file: files.PathLike,
) -> None:
    """Writes a TFRecord file for `file_based_input_fn_builder`. A missing label is written as 0."""
    output = user_output.Output(
        os.fspath(output_file), user_output.starts_with(r".{4}\0{4}.*input_ids")
    )
    with records.writer(output) as write:
        for each in _padded(examples, label_list, max_seq_length, tokenizer):
            tokens = {name: getattr(each, name) for name in TOKEN_INPUTS}
            write(tokens | {"label_ids": [each.label_id], "is_real_example": [1]})


def file_based_input_fn_builder(
    input_file: files.PathLike, seq_length: int, is_training: bool, drop_remainder: bool
) -> Callable[..., tf.data.Dataset]:
    """Returns an input_fn that batches records by `params["batch_size"]`, endlessly in training."""
    spec = {name: tf.io.FixedLenFeature([seq_length], tf.int64) for name in TOKEN_INPUTS}
    spec["label_ids"] = tf.io.FixedLenFeature([], tf.int64)
    spec["is_real_example"] = tf.io.FixedLenFeature([], tf.int64, default_value=1)

    def input_fn(params: Any, context: InputContext | None = None) -> tf.data.Dataset:
        stored, size = records.Records.open([os.fspath(input_file)], spec), params["batch_size"]
        return stored.batches(is_training, size, context, drop_remainder=drop_remainder)

    return input_fn
