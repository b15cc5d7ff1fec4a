"""Describes each kind of BERT model for ONNX, whose client gets its ids from tokenizer.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import tokenization
from official.bert.classifier import windows
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.settings import BertSettings
from official.utils.data.serving import Tokenized

Tensors = Mapping[str, tf.Tensor]


def classifier(bert: ConfigAndTokenizer, params: BertSettings) -> Tokenized:
    """A tagger takes a list of words, and any other head what `encoder` does."""
    head = params.head
    if not head.tags_words:
        return replace(encoder(bert, params), label_names=head.class_names)
    tokenizer = _for_client(bert, max_length=params.max_seq_length)
    return Tokenized(tokenizer, _features, head.label_names, per_token=True)


def encoder(bert: ConfigAndTokenizer, params: BertSettings) -> Tokenized:
    """It takes texts or pairs. A model that reads long texts to their end does so in ONNX too."""
    if params.truncate:
        return Tokenized(_for_client(bert, max_length=params.max_seq_length), _features)
    between = tokenization.marks(tokenizer := _for_client(bert))[1]

    def with_lengths(inputs: Tensors) -> Tensors:
        """The first text ends at the first separator, whether or not a second follows."""
        features = _features(inputs)
        is_separator = tf.cast(features["input_ids"] == between[0], tf.int32)
        first = tf.argmax(is_separator, 1, tf.int32) - 1
        second = tf.maximum(tf.reduce_sum(features["input_mask"], 1) - 2 - first - len(between), 0)
        return {**features, windows.TEXT_LENGTHS: tf.stack([first, second], 1)}

    return Tokenized(tokenizer, with_lengths)


def question_answering(bert: ConfigAndTokenizer, params: BertSettings) -> Tokenized:
    """A long passage overflows into further windows, which are at least doc_stride tokens apart."""
    marks = 2 + len(tokenization.marks(bert.require_tokenizer())[1])
    overlap = max(0, params.max_seq_length - params.max_query_length - marks - params.doc_stride)
    cut = {"max_length": params.max_seq_length, "stride": overlap, "strategy": "only_second"}
    return Tokenized(_for_client(bert, **cut), _features, per_token=True)


def _for_client(bert: ConfigAndTokenizer, **truncation: Any) -> Tokenizer:
    """A copy of the tokenizer that pads a batch to its longest, with the id that training used."""
    tokenizer = Tokenizer.from_str(bert.require_tokenizer().to_str())
    tokenizer.enable_padding(pad_id=0, pad_token=tokenizer.id_to_token(0))
    if truncation:
        tokenizer.enable_truncation(**truncation)
    return tokenizer


def _features(inputs: Tensors) -> Tensors:
    return {
        "input_ids": tf.cast(inputs["input_ids"], tf.int32),
        "input_mask": tf.cast(inputs["attention_mask"], tf.int32),
        "segment_ids": tf.cast(inputs["token_type_ids"], tf.int32),
    }
