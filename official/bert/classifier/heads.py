"""The heads of run_classifier. Each says all that is special to one `problem_type`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert.classifier import tagging, task_features, tasks, windows
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained.weight_names import NETWORK, UNSCALED
from official.bert.sequences import Sequences
from official.models.bert import BertClassifier, BertTagger, Features
from official.utils import EstimatorSpec, InputError, ModeKeys, Weighted
from official.utils.data.text import quantities
from official.utils.data.text.text_labels import Labels
from official.utils.training import classification
from official.utils.training.classification import ClassCounts

Rows = Mapping[str, np.ndarray]
"""The predictions for a whole split, by name."""


def stacked(predictions: Iterable[Rows]) -> dict[str, np.ndarray]:
    """Joins the predictions for single examples."""
    rows = list(predictions)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


@dataclass(frozen=True)
class Head:
    """Gives each text one class. The other heads override what they do differently."""

    label_names: tuple[str, ...]
    max_seq_length: int
    positive_label: str | None = None
    truncate: bool = True
    label_scale: tuple[float, float] = UNSCALED

    network: ClassVar[Any] = BertClassifier
    architecture: ClassVar[str] = "BertForSequenceClassification"
    """The name of its class in transformers."""
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1", "matthews")
    """The scores that a run can go by. The first is the default."""
    spec_fn: ClassVar[Any] = staticmethod(classification.classifier_spec)
    has_classes: ClassVar[bool] = True
    has_one_class: ClassVar[bool] = True
    """Whether each example is of exactly one class."""
    tags_words: ClassVar[bool] = False
    """Whether it labels each word, and not the whole text."""
    takes_max: ClassVar[bool] = False
    """Whether a long text's logit is the largest among its windows, and not their mean."""

    @staticmethod
    def of(settings: Any, **changes: Any) -> "Head":
        """The head that the settings ask for, with `changes` in the place of some of them."""
        values = settings.as_dict() | changes
        return HEADS[values["problem_type"]](*(values[each.name] for each in fields(Head)))

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.label_names if self.has_classes else self.label_names[:1]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.label_names if self.has_classes else ()

    @property
    def positive_class(self) -> int | None:
        """The class whose F1 is reported. With None, that is the mean over the classes."""
        if self.positive_label is None:
            return 1 if self.has_one_class and len(self.label_names) == 2 else None
        if self.positive_label not in self.label_names:
            raise InputError(
                f"positive_label {self.positive_label!r} is none of {self.label_names!s:.200}"
            )
        return self.label_names.index(self.positive_label)

    @staticmethod
    def label_parser(labels: Labels, delimiter: str | None) -> Callable[[str, str], str]:
        """Returns a function from a table's cell and its place to an example's `label`."""
        return labels.add

    def encode(
        self, examples: Sequence[InputExample], tokenizer: Tokenizer, labelled: bool
    ) -> tuple[Sequences, dict[str, np.ndarray], int]:
        """Returns the token sequences, their other features, and how many were truncated."""
        columns = {"label_ids": self.targets(examples)} if labelled else {}
        sequences, others, truncated = self.tokenize(examples, tokenizer, task_features.convert)
        return sequences, columns | others, truncated

    def tokenize(
        self, examples: Sequence[InputExample], tokenizer: Tokenizer, convert: Callable[..., Any]
    ) -> tuple[Sequences, dict[str, np.ndarray], int]:
        """Like `encode`, without labels. `convert` is one of task_features' two functions."""
        length = self.max_seq_length if self.truncate else task_features.WHOLE
        rows, truncated = convert(examples, tokenizer, length)
        columns = windows.columns(rows, tokenizer, self.max_seq_length)
        return rows if self.truncate else rows.whole(), columns, truncated

    def logits(self, network: Any, features: Features, training: bool) -> tf.Tensor:
        """The network's outputs. Those of a long text are pooled over its windows."""
        of_window, size = partial(network, training=training), len(self.output_names)
        return windows.pooled(of_window, features, self.max_seq_length, size, self.takes_max)

    def scale_of(self, targets: np.ndarray) -> tuple[float, float]:
        """The `label_scale` for these training targets."""
        return UNSCALED

    def targets(self, examples: Sequence[InputExample]) -> np.ndarray:
        """What the loss compares the outputs with, for each example."""
        number_of = tasks.label_numbers(self.label_names)
        return np.array([number_of(e.label, e.place or e.guid) for e in examples], np.int32)

    def spec(
        self, mode: ModeKeys, logits: tf.Tensor, labels: Any, features: Features
    ) -> EstimatorSpec:
        """The loss and the predictions. In evaluation, those include what `scores` needs."""
        plain: EstimatorSpec = self.spec_fn(mode, logits, labels, network=NETWORK)
        if mode != ModeKeys.EVAL:
            return plain
        for_scores = {"label_ids": plain.records["label"], "cross_entropy": plain.records["loss"]}
        for_scores |= {"dev_set": features["dev_set"]} if "dev_set" in features else {}
        # Evaluation keeps all of these, and no score needs a number for each class of each example.
        guesses = {k: v for k, v in plain.predictions.items() if k != "probabilities"}
        return replace(plain, predictions=guesses | for_scores)

    def scores(self, rows: Rows) -> dict[str, float]:
        """The scores of an evaluation. Of MNLI's two dev sets, the matched has the plain names."""
        is_main = rows.get("dev_set", np.zeros_like(rows["classes"])) == 0
        is_right = rows["classes"] == rows["label_ids"]
        truths, guesses = rows["label_ids"][is_main], rows["classes"][is_main]
        counts = ClassCounts.of(truths, guesses, len(self.label_names))
        found = {
            "accuracy": is_right[is_main].mean(),
            "f1": counts.mean_f1(only=self.positive_class),
            "matthews": counts.matthews(),
        }
        if not is_main.all():
            found["mismatched_accuracy"] = is_right[~is_main].mean()
            found["loss"] = found["cross_entropy"] = rows["cross_entropy"][is_main].mean()
        return found

    def answers(self, rows: Rows) -> tuple[Any, list[tuple[Any, Any]]]:
        """The rows of test_results.tsv, and each example's label with its probability."""
        shares, names = rows["probabilities"], [self.label_names[n] for n in rows["classes"]]
        return shares, list(zip(names, shares.max(-1), strict=True))

    def _as_json(self, numbers: np.ndarray, shares: np.ndarray) -> tuple[str, str]:
        names, rounded = [self.label_names[n] for n in numbers], shares.astype(float).round(6)
        return json.dumps(names, ensure_ascii=False), json.dumps(rounded.tolist())


class Regression(Head):
    """Gives each text a number. The network's own output is standardised by `label_scale`."""

    metrics = ("pearson", "spearman")
    spec_fn = staticmethod(classification.regression_spec)
    has_classes = has_one_class = False

    @staticmethod
    def label_parser(labels: Labels, delimiter: str | None) -> Callable[[str, str], str]:
        return lambda cell, place: repr(labels.numbers.number(cell, place))

    def targets(self, examples: Sequence[InputExample]) -> np.ndarray:
        number = quantities.Column().number
        return np.array([number(str(e.label), e.place) for e in examples], np.float32)

    def scale_of(self, targets: np.ndarray) -> tuple[float, float]:
        return float(targets.mean(dtype=np.float64)), float(targets.std(dtype=np.float64)) or 1.0

    def spec(
        self, mode: ModeKeys, logits: tf.Tensor, labels: Any, features: Features
    ) -> EstimatorSpec:
        """All is in the labels' units, except the loss that training minimises."""
        mean, deviation = self.label_scale
        spec = super().spec(mode, logits * deviation + mean, labels, features)
        if mode != ModeKeys.TRAIN:
            return spec
        return replace(spec, losses={NETWORK: spec.records["loss"] / deviation**2})

    def scores(self, rows: Rows) -> dict[str, float]:
        """A correlation with values that are all equal counts as zero."""
        from scipy import stats  # slow to import

        values, truths = (rows[name].astype(np.float64) for name in ("values", "label_ids"))
        is_constant = not (np.ptp(values) and np.ptp(truths))
        return {
            "pearson": 0.0 if is_constant else stats.pearsonr(values, truths).statistic,
            "spearman": 0.0 if is_constant else stats.spearmanr(values, truths).statistic,
            "rmse": np.sqrt(np.mean((values - truths) ** 2)),
        }

    def answers(self, rows: Rows) -> tuple[Any, list[tuple[Any, Any]]]:
        return rows["values"][:, None], [(value, "") for value in rows["values"]]


class MultiLabel(Head):
    """Gives each text any number of labels. An example's `label` is a JSON list of them."""

    metrics = ("f1", "macro_f1", "accuracy")
    spec_fn = staticmethod(classification.multi_label_spec)
    has_one_class, takes_max = False, True

    @staticmethod
    def label_parser(labels: Labels, delimiter: str | None) -> Callable[[str, str], str]:
        return lambda cell, place: json.dumps(sorted(labels.add_several(cell, delimiter, place)))

    def targets(self, examples: Sequence[InputExample]) -> np.ndarray:
        number_of = tasks.label_numbers(self.label_names)
        rows = np.zeros((len(examples), len(self.label_names)), np.int8)
        for row, each in zip(rows, examples, strict=True):
            row[[number_of(label, each.place) for label in json.loads(each.label or "[]")]] = 1
        return rows

    def scores(self, rows: Rows) -> dict[str, float]:
        """The mean of the labels' F1 scores. The spec's own `f1` pools all labels."""
        counts = ClassCounts.of(rows["label_ids"], rows["present"], len(self.label_names))
        return {"macro_f1": counts.mean_f1()}

    def answers(self, rows: Rows) -> tuple[Any, list[tuple[Any, Any]]]:
        both = zip(map(np.flatnonzero, rows["present"]), rows["probabilities"], strict=True)
        return rows["probabilities"], [self._as_json(on, shares[on]) for on, shares in both]


class Tagging(Head):
    """Gives each word a tag."""

    network, architecture = BertTagger, "BertForTokenClassification"
    metrics = ("f1", "accuracy")
    has_one_class, tags_words = False, True

    def encode(
        self, examples: Sequence[InputExample], tokenizer: Tokenizer, labelled: bool
    ) -> tuple[Sequences, dict[str, np.ndarray], int]:
        rows, columns = tagging.convert(examples, tokenizer, self.label_names, self.max_seq_length)
        return rows if self.truncate else rows.whole(), columns, 0

    def spec(
        self, mode: ModeKeys, logits: tf.Tensor, labels: Any, features: Features
    ) -> EstimatorSpec:
        """Predictions are padded to max_seq_length, so that those of all batches can be joined."""

        def padded(values: tf.Tensor, filler: int = 0) -> tf.Tensor:
            missing = tf.maximum(0, self.max_seq_length - tf.shape(logits)[1])
            paddings = [[0, 0], [0, missing], [0, 0]][: values.shape.rank]
            return tf.pad(values, paddings, constant_values=filler)

        classes = tf.argmax(logits, axis=-1)
        predictions = {"classes": padded(classes)}
        predictions |= {name: features[name] for name in ("sentence", "row") if name in features}
        if labels is not None:
            labels = tf.cast(labels, tf.int64)
            predictions["label_ids"] = padded(labels, tagging.NO_TAG)
        if mode == ModeKeys.PREDICT:
            predictions["probabilities"] = padded(tf.nn.softmax(logits))
            return EstimatorSpec(mode, predictions, logits=logits)
        is_word = tf.cast(labels != tagging.NO_TAG, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
        metrics = {"accuracy": Weighted(tf.equal(classes, labels), is_word)}
        loss = {NETWORK: Weighted(losses, is_word)}
        return EstimatorSpec(mode, predictions, loss, metrics, logits=logits)

    def scores(self, rows: Rows) -> dict[str, float]:
        return tagging.Comparison(rows, self.label_names).scores()

    def answers(self, rows: Rows) -> tuple[Any, list[tuple[Any, Any]]]:
        sentences = tagging.by_sentence(rows, "probabilities").values()
        return (), [self._as_json(shares.argmax(-1), shares.max(-1)) for (shares,) in sentences]


HEADS: dict[str, type[Head]] = {
    "classification": Head,
    "regression": Regression,
    "multi_label": MultiLabel,
    "tagging": Tagging,
}
"""By `problem_type`."""
