"""What run_classifier adds to utils/training/transfer.py, for that recipe and `fine_tune`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from official.bert import settings as bert_settings
from official.bert.classifier import windows
from official.bert.classifier.task_data import Split, TaskData
from official.bert.pretrained import sources
from official.bert.pretrained.weight_names import NETWORK
from official.bert.settings import BertSettings
from official.models.bert import BertConfig, Features
from official.utils import InputError, Scope, setting
from official.utils.data.input_fn import InputFn
from official.utils.run.experiment import bound_input
from official.utils.training import head_fitting, transfer
from official.utils.training.weights.trained_run import TrainedRun

RECIPES = {transfer.NAME: transfer.RECIPE | {"batch_size": 16}}
_WORDS_IN_A_SENTENCE = 10


@dataclass(frozen=True, kw_only=True)
class TextTransfer(transfer.Transfer):
    """Which layers train, and what the last one reads."""

    fine_tune: bool = setting(False, "Freeze the encoder, and train only the last layer.", "ft")
    pooling: Literal["cls", "mean"] = setting(
        "cls",
        "What the last layer reads: cls, the pooler's output, or mean, the mean over the tokens. "
        "With fit_head, a sentence-transformers model brings its own.",
        scope=Scope.MODEL,
    )

    def validate(self, settings: Any) -> None:
        super().validate(settings)
        settings.require_effect(pooling=(not settings.head.tags_words, "a task without tags"))

    def implied(self, settings: BertSettings) -> dict[str, Any]:
        """The pooling is that which the initial weights were trained with."""
        name = settings.init_checkpoint
        if run := TrainedRun.find(name):
            return {"pooling": run.settings.get("pooling", "cls")}
        if not (name and self.fit_head) or TrainedRun.resumed_by(settings):
            return {}
        modes = sources.locate(name).json("1_Pooling/config.json")
        return {"pooling": "mean"} if modes.get("pooling_mode_mean_tokens") else {}

    def network(self, head: Any, config: BertConfig) -> keras.Model:
        """The network of this head, with these settings' pooling and frozen layers."""
        options = {} if head.tags_words else {"pooling": self.pooling}
        network = head.network(config, len(head.output_names), **options)
        if self.fine_tune:
            head_fitting.freeze_body(network)
        return network


def implied(settings: BertSettings) -> Mapping[str, Any]:
    """`fine_tune` and the recipe need no other flag: they train on the user's task, and evaluate.

    As for images, `fine_tune` fits the head unless the user has tuned its training.
    """
    found: dict[str, Any] = {}
    is_frozen = settings.asks_for("fine_tune") and settings.fine_tune
    if (is_frozen or settings.recipe == transfer.NAME) and not settings.eval_only:
        found = {"task_name": "custom", "do_train": True, "do_eval": True}
        found = {name: value for name, value in found.items() if name not in settings.given}
        if not (settings.init_checkpoint or TrainedRun.resumed_by(settings)):
            raise InputError("fine-tuning needs pretrained weights: give --init_checkpoint")
        if is_frozen and not settings.given & {"learning_rate", "optimizer", "fit_head"}:
            found["fit_head"] = True
            found |= {} if settings.given & transfer.OF_A_LONGER_RUN else {"train_steps": 1}
    return {**bert_settings.implied(settings.with_derived(**found)), **found}


def experiment_fields(data: TaskData, params: BertSettings, input_fn: InputFn) -> dict[str, Any]:
    """The fields of the Experiment that fit and calibrate the head, and score the test split."""

    def as_evaluated(split: Split | None) -> InputFn:
        return bound_input(input_fn, False, params, replace(data, dev=split))

    def examples(split: Split | None, most: int) -> tuple[tf.data.Dataset, int]:
        assert split is not None
        count, head = len(split.sequences), params.head
        classes = split.columns["label_ids"] if head.has_one_class else np.zeros(count)
        most //= _WORDS_IN_A_SENTENCE if head.tags_words else 1
        chosen = head_fitting.sample(classes, params.seed, most)
        masks = tf.data.Dataset.from_tensor_slices(chosen).batch(params.eval_batch)
        batches = tf.data.Dataset.zip(as_evaluated(split)(), masks)
        return batches.filter(lambda _, mask: tf.reduce_any(mask)).map(labelled), chosen.sum()

    def labelled(batch: Features, mask: tf.Tensor) -> tuple[Features, tf.Tensor]:
        batch = {name: each[mask] for name, each in batch.items()}
        labels, (mean, deviation) = batch["label_ids"], params.label_scale
        return batch, labels if params.head.has_classes else (labels - mean) / deviation

    def over_windows(function: Any, batch: Features) -> tf.Tensor:
        return windows.pooled(function, batch, params.max_seq_length, data.bert.config.hidden_size)

    stages = transfer.Stages(
        params=params,
        network=NETWORK,
        training=partial(examples, data.train),
        held_out=partial(examples, data.dev),
        reader=over_windows,
    )
    return {
        "stages": stages,
        "test_input_fn": data.scored_test and as_evaluated(data.scored_test),
        "test_data": data.scored_test and data.scored_test.identify(),
    }
