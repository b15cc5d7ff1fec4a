"""Fine-tunes BERT to give a text or a pair of texts a class, labels or a number, or to tag words.

    python -m official.bert.run_classifier --task_name mrpc --data_dir GLUE/MRPC \\
        --init_checkpoint google-bert/bert-base-uncased --learning_rate 2e-5 \\
        --do_train --do_eval --do_predict --output_dir runs/mrpc

With `--recipe transfer` or `--task_name custom`, data_dir is your own table or a folder of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import tensorflow as tf
from pydantic import PositiveFloat, PositiveInt

from official.bert import stages
from official.bert.classifier import outputs, task_data, upstream
from official.bert.classifier.heads import Head, Rows
from official.bert.classifier.outputs import serving
from official.bert.classifier.task_settings import Task
from official.bert.classifier.upstream import *  # noqa: F403
from official.bert.optimization import Optimization
from official.bert.pretrained import initial_model
from official.bert.pretrained.variants import TESTED
from official.bert.pretrained.weight_names import NETWORK
from official.bert.serving.raw_text import classifier_reader
from official.bert.settings import SMALL, BertSettings, Prediction
from official.models.bert import Features
from official.utils import (
    EstimatorSpec,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Optimizers,
    Recipe,
    files,
    input_of,
    model,
)
from official.utils.flags.fields import Path, group
from official.utils.training.earlier_runs import OwnData
from official.utils.training.transfer import with_length


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(BertSettings):
    """As Devlin et al. (2019) fine-tune: 3 epochs, with 32 sequences of 128 tokens in a batch."""

    actions: ClassVar[tuple[str, ...]] = (*BertSettings.actions, "do_predict")
    freezing: ClassVar[tuple[str, ...]] = ("fine_tune",)
    recipes = stages.RECIPES

    task = group(Task)
    own_data = group(OwnData)
    transfer = group(stages.TextTransfer)
    prediction = group(Prediction)
    optimization = group(Optimization, learning_rate=5e-5, warmup_proportion=0.1, weight_decay=0.01)
    batch_size: PositiveInt = 32
    train_epochs: PositiveInt | PositiveFloat = 3
    model_dir: Path = "runs/bert_classifier"
    num_train_examples: PositiveInt | None = 3668  # MRPC's, until the data has been read

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        found = {**super().implied(in_model_dir=in_model_dir), **self.transfer.implied(self)}
        return {**found, **self.task.implied(self, found.get("bert_config", self.bert_config))}

    @property
    def head(self) -> Head:
        """The output layer, the loss and the scores that `problem_type` asks for."""
        return Head.of(self)

    @property
    def classifier_head(self) -> tuple[str, tuple[str, ...]]:
        return self.problem_type, self.head.class_names


def networks(params: ClassifierSettings) -> Networks:
    """BERT's encoder and one linear layer, on the [CLS] token or, for a tagger, on every token."""
    return {NETWORK: params.transfer.network(params.head, initial_model.config_of(params))}


def optimizers(params: ClassifierSettings) -> Optimizers:
    """Adam with weight decay. The learning rate rises linearly, and then falls linearly to zero."""
    return {NETWORK: params.optimization.build(params.total_steps)}


def scores(rows: Rows, labels: Any, params: ClassifierSettings) -> dict[str, float]:
    return params.head.scores(rows)


@model(
    networks,
    optimizers,
    settings=ClassifierSettings,
    serving_fn=serving,
    score_fn=scores,
    warm_start_fn=initial_model.warm_start,
)
def model_fn(
    features: Features,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    params: ClassifierSettings,
    networks: Networks,
) -> EstimatorSpec:
    """Applies the head to token sequences. The labels may also come as the feature `label_ids`."""
    labels = features.get("label_ids") if labels is None else labels
    logits = params.head.logits(networks[NETWORK], features, training=mode == ModeKeys.TRAIN)
    return params.head.spec(mode, logits, labels, features)


@input_of(model_fn)
def input_fn(
    is_training: bool,
    data_dir: files.PathLike | None = None,
    batch_size: int | None = None,
    context: InputContext | None = None,
    params: Any = None,
    data: task_data.TaskData | None = None,
) -> tf.data.Dataset:
    """Returns the task's batches, endlessly in training. `data` saves reading the task again."""
    data = data or task_data.load_for_input(params, is_training, data_dir)
    split = data.train if is_training else data.dev
    assert split is not None
    batch_size = batch_size or (params.batch_size if is_training else params.eval_batch_size)
    return split.sequences.batches(is_training, batch_size, params, split.columns, context)


def plan(settings: ClassifierSettings) -> Experiment:
    data = task_data.load(settings)
    params = with_length(settings.with_derived(**data.facts))
    return Experiment.of(
        model_fn.with_data(serving_fn=partial(serving, data=data)),
        input_fn,
        params,
        data,
        trains=data.train is not None,
        evaluates=data.dev is not None,
        dataset_name=data.processor.name,
        **outputs.experiment_fields(data, params, input_fn),
    )


recipe = Recipe(
    ClassifierSettings,
    plan,
    small=SMALL,
    implied=stages.implied,
    model_fn=model_fn,
    text_reader=classifier_reader,
    choices={"--init_checkpoint": TESTED},
)
classifier_model_fn = model_fn
model_fn_builder = upstream.builder_of(model_fn)

if __name__ == "__main__":
    recipe.main()
