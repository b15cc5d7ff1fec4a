"""What every loaded model can do."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from official.utils.errors import InputError
from official.utils.export.saved_model import FEATURE_SIGNATURE
from official.utils.loaded import rows
from official.utils.loaded.rows import Row
from official.utils.run.finished import FinishedModel

_log = logging.getLogger(__name__)


class Item(NamedTuple):
    """One input, once folders and tables have been opened."""

    value: Any
    named: Row
    """How a row shows it: `input`, and `input_pair` for a second text."""
    others: Sequence[tuple[str, str]] = ()
    """The names and the cells of the other columns, if it is from a table."""


class LoadedModel:
    """A trained model, as `official.load` returns it. Several threads may call it at once.

    Each method takes one input or a list of them. An image is a path, a file's bytes, a PIL image
    or a uint8 array. A text is a string, or a tuple of two. A path may also name a folder of
    images, a file of texts, or a table. A text model opens only an `os.PathLike`, never a string.
    """

    labels: Sequence[str] = ()
    """The name of each of the network's outputs, if those are classes."""

    _variables: dict[int, keras.Variable] | None = None
    """Those that the network had at the last call, once the user has it and so may change it."""

    def __init__(self, model: FinishedModel) -> None:
        self._model = model

    @property
    def network(self) -> keras.Model:
        """The Keras model itself. If you train it, `predict` and `embed` use the new weights."""
        self._variables = self._variables or {}
        return self._model.network

    def predict(
        self,
        inputs: Any,
        *,
        top_k: int = 1,
        min_probability: float | None = None,
        embeddings: bool = False,
        columns: Sequence[str] = (),
    ) -> list[Row]:
        """Returns a row for each input: those that `python -m official predict` writes.

        Args:
            inputs: one input or a list of them.
            top_k: how many classes to give, as `label`, `label_2` and so on.
            min_probability: a row whose `probability` is lower gets an empty label. Where a row has
                a list of labels, those that are less probable are left out.
            embeddings: whether each row also gets its `embedding`.
            columns: the column or columns of a table with the texts or paths, if they are unusual.

        An image file that cannot be read is logged, and its row has `error` in place of a label.
        """
        found = []
        for item, outputs in self.results(self._items(inputs, columns), embeddings, top_k):
            row = rows.to_row(item.named, outputs, self.labels, top_k)
            found.append(rows.joined(rows.without_unsure_labels(row, min_probability), item.others))
        return found

    def embed(self, inputs: Any, *, columns: Sequence[str] = ()) -> np.ndarray:
        """Returns a float32 array with a row for each input.

        For an image, that is what the last layer reads. For a text, it is the mean of the last
        hidden states, unless a sentence-transformers model's files say how to pool them.
        """
        self._follow_network()
        vectors = list(self._embeddings(self._items(inputs, columns)))
        return np.array(vectors, np.float32) if vectors else np.zeros((0, 0), np.float32)

    def preprocess(self, inputs: Any, *, columns: Sequence[str] = ()) -> Any:
        """Returns the inputs as one batch for `network`, in NumPy arrays."""
        if not (items := list(self._items(inputs, columns))):
            raise InputError("there are no inputs to preprocess")
        return self._batch(items)

    def items(
        self, inputs: Any, columns: Sequence[str] = (), image_dir: str | None = None
    ) -> Iterable[Item]:
        """The single inputs among those that are given, and in their folders and tables."""
        raise InputError(
            "this model takes neither texts nor files, since its recipe's Serving has no `decode`"
        )

    def _items(self, inputs: Any, columns: Sequence[str]) -> Iterable[Item]:
        return self.items(inputs, [columns] if isinstance(columns, str) else columns)

    def results(
        self, items: Iterable[Item], embeddings: bool, top_k: int = 1
    ) -> Iterator[tuple[Item, Row]]:
        """Each item, with every output of the model for it, or with its `error`."""
        self._follow_network()
        for item, outputs in self._outputs(items, embeddings):
            kept = {k: v for k, v in outputs.items() if embeddings or k != FEATURE_SIGNATURE}
            if not kept:
                raise InputError(
                    "this model has no head to predict with. Call its `embed`, give --embeddings, "
                    "or fine-tune it"
                )
            if top_k > 1 and not kept.keys() & {"probabilities", "error"}:
                _log.warning("top_k has no effect, since this model does not rank classes")
                top_k = 1
            yield item, {name: rows.plain(value) for name, value in kept.items()}

    def _follow_network(self) -> None:
        """A trace follows new values, but not new variables, such as LoRA's or a new head's."""
        if self._variables is not None:
            variables = {id(each): each for each in self.network.variables}
            if variables.keys() != self._variables.keys():
                self._model.forget_traces()
                self._variables = variables

    def _outputs(self, items: Iterable[Item], embeddings: bool) -> Iterator[tuple[Item, Row]]:
        raise NotImplementedError

    def _embeddings(self, items: Iterable[Item]) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def _batch(self, items: Sequence[Item]) -> Any:
        raise NotImplementedError
