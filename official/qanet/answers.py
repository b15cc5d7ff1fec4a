"""Turns QANet's logits into answers: for the scores, for predictions.json and for `predict`."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from official import _internals
from official.qanet.examples import Examples, Spans
from official.qanet.vocabulary import VOCABULARY_FILE, Vocabulary
from official.utils import Outcome, files
from official.utils.data import squad
from official.utils.run.finished import FinishedModel, TextReader, Texts

_log = logging.getLogger(__name__)

PREDICTIONS = "predictions.json"
_DATASETS_BETWEEN_CLEARS = 32  # TensorFlow keeps the kernels of each


def best_span(starts: tf.Tensor, ends: tf.Tensor, longest: int) -> dict[str, tf.Tensor]:
    """The span of at most `longest` tokens whose two logits have the highest sum."""
    padded = tf.pad(ends, [[0, 0], [0, longest - 1]], constant_values=-np.inf)
    lasts = tf.range(tf.shape(ends)[1])[:, None] + tf.range(longest)
    scores = tf.reshape(
        starts[..., None] + tf.gather(padded, lasts, axis=1), [tf.shape(ends)[0], -1]
    )
    best = tf.argmax(scores, 1)  # int64, since a GPU leaves arithmetic on int32 to the host
    first = best // longest
    start, end = (tf.cast(each, tf.int32) for each in (first, first + best % longest))
    return {"start": start, "end": end, "score": tf.reduce_max(scores, 1)}


def scores(read_dev: Callable[[], Examples], spans: Spans) -> dict[str, float]:
    """Returns F1 and exact match. `em` is tensorflow/tpu's name for `exact_match`."""
    if "row" not in spans or not (dev := read_dev()).has_rows_of(spans):
        _log.warning("F1 and exact match are left out: this is not the dev set that params name")
        return {}
    texts = dev.answers(spans)
    found = squad.score_questions([each for each in dev.questions if each.id in texts], texts)
    return found | {"em": found["exact_match"], "eval_examples": len(texts)}


def outputs(dev: Examples, predict_path: str | None) -> dict[str, Any]:
    """The fields of an Experiment that ends by writing predictions.json, and any copy of it."""

    def texts(outcome: Outcome) -> dict[str, str]:
        spans = outcome.predictions
        if spans is None or len(spans["row"]) < len(dev):  # no evaluation has covered every row
            spans = _as_spans(outcome.predict(dev.input_fn))
        return {PREDICTIONS: files.to_json(dev.answers(spans), indent=2) + "\n"}

    copies = {PREDICTIONS: predict_path} if predict_path else {}
    return {"outputs": texts, "output_names": [PREDICTIONS], "copies": copies}


class Reader(TextReader):
    """Answers raw questions for `predict`. `start` and `end` count characters of the passage."""

    columns = ("question", "context")

    def __init__(self, model: FinishedModel) -> None:
        super().__init__(model)
        assert model.run is not None
        self._vocabulary = Vocabulary.read(model.run.file(VOCABULARY_FILE))
        self._calls = itertools.count(1)

    def outputs(self, rows: Texts) -> Iterator[dict[str, Any]]:
        questions = [squad.Question(str(number), row[0], row[1]) for number, row in enumerate(rows)]
        examples = Examples(questions, self._vocabulary, self.model.params, is_training=False)
        if next(self._calls) % _DATASETS_BETWEEN_CLEARS == 0:
            _internals.clear_kernel_cache()
        batches = examples.input_fn()
        spans = _as_spans(self.model.predict(batches, batches.element_spec))
        for question, index, start, end in examples.best(spans):
            answer, share = question.passage[start:end], spans["probability"][index]
            yield {"label": answer, "probability": share, "start": start, "end": end}


def _as_spans(predictions: Iterable[dict[str, np.ndarray]]) -> Spans:
    """Stacks the predictions for all rows, which must be in order."""
    rows = list(predictions)
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return columns | {"row": np.arange(len(rows))}
