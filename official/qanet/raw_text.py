"""Takes raw questions through a finished QANet, for `predict`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from official.qanet.examples import Examples
from official.qanet.sources import VOCABULARY_FILE
from official.qanet.vocabulary import Vocabulary
from official.utils import InputError, files
from official.utils.data.squad import Question
from official.utils.run.finished import FinishedModel


class Reader:
    """Gives the answer as `label`, with its first character in the passage and the one after it."""

    columns: Sequence[str] = ("question", "context")
    label_names: Sequence[str] = ()

    def __init__(self, model: FinishedModel) -> None:
        self._model = model
        self._vocabulary = Vocabulary.read(files.join(model.params.model_dir, VOCABULARY_FILE))

    def __call__(
        self, rows: Sequence[tuple[str, ...]], embeddings: bool
    ) -> Iterator[dict[str, Any]]:
        if embeddings:
            raise InputError("QANet gives no embeddings")
        questions = [Question(str(number), row[0], row[1]) for number, row in enumerate(rows)]
        examples = Examples(questions, self._vocabulary, self._model.params, is_training=False)
        found = list(self._model.predict(examples.input_fn()))
        spans = {name: np.array([row[name] for row in found]) for name in found[0]}
        for question, index, start, end in examples.best(spans | {"row": np.arange(len(found))}):
            answer, share = question.passage[start:end], spans["probability"][index]
            yield {"label": answer, "probability": share, "start": start, "end": end}
