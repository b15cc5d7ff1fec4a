"""Token sequences, stored without padding and batched with as little of it as the buckets allow."""

import array
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf
from tokenizers import Encoding, Tokenizer

from official.bert import tokenization
from official.bert.settings import BertSettings
from official.utils import InputContext
from official.utils.data import order
from official.utils.data.packed import Numbers
from official.utils.data.text.buckets import bucket_length

_log = logging.getLogger(__name__)

_CHARACTERS_AT_ONCE = 2**16  # The tokenizer takes some 50 bytes for each.
_MOST_UNKNOWN = 0.05


@dataclass(frozen=True)
class Sequences:
    ids: np.ndarray
    """All sequences, one after another, as uint16 unless an id needs int32."""
    lengths: np.ndarray
    first_lengths: np.ndarray
    """The length of each first segment, with its [CLS] and [SEP]."""
    is_whole: bool = field(default=False, kw_only=True)
    """Whether no text was truncated. The longest then decides the padding, not max_seq_length."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, pairs: Iterable[tuple[list[int], list[int]]]) -> "Sequences":
        """Joins each pair as [CLS] first [SEP] second [SEP]. The second may be empty."""
        start, between, end = tokenization.marks(tokenizer)
        ids, lengths, first_lengths = Numbers(), array.array("i"), array.array("i")
        for first, second in pairs:
            row = [start, *first, *between, *second, end] if second else [start, *first, end]
            ids.extend(row)
            lengths.append(len(row))
            first_lengths.append(len(row) - len(second) - bool(second))
        return cls(ids.finished(), np.asarray(lengths), np.asarray(first_lengths))

    def arrays(self) -> dict[str, np.ndarray]:
        """What a cache stores, by the names of the fields."""
        return {"ids": self.ids, "lengths": self.lengths, "first_lengths": self.first_lengths}

    def whole(self) -> "Sequences":
        return replace(self, is_whole=True)

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def _id_tensor(self) -> tf.Tensor:
        """One copy serves every dataset, and from then on `ids` is a view of it."""
        with tf.init_scope(), tf.device("CPU:0"):
            tensor = tf.constant(self.ids)
        object.__setattr__(self, "ids", np.asarray(memoryview(tensor)))
        return tensor

    def first(self, count: int, params: BertSettings) -> dict[str, np.ndarray]:
        """The first sequences as a client would send them."""
        batch = next(iter(self.batches(False, min(count, len(self)), params, {})))
        return {name: tensor.numpy() for name, tensor in batch.items()}

    def batches(
        self,
        is_training: bool,
        batch_size: int,
        params: BertSettings,
        columns: Mapping[str, np.ndarray],
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        """Batches of the model's three inputs, and of `columns`. For training they never end.

        A column has a value for each sequence, or one for each token, which is padded with -1.
        Buckets decide only the padding: a batch has the same examples with or without them.
        """
        ids = self._id_tensor
        lengths, first_lengths = tf.constant(self.lengths), tf.constant(self.first_lengths)
        starts = tf.cumsum(tf.cast(lengths, tf.int64), exclusive=True)
        values = {name: tf.constant(column) for name, column in columns.items()}
        of_tokens = {name: values.pop(name) for name in columns if len(columns[name]) > len(self)}
        longest = int(self.lengths.max(initial=1)) if self.is_whole else params.max_seq_length
        buckets = params.length_buckets
        buckets *= -(-longest // params.max_seq_length) if buckets > 1 else 1

        def features(numbers: tf.Tensor, seeds: tf.Tensor) -> dict[str, tf.Tensor]:
            own = tf.gather(lengths, numbers)
            places = tf.range(bucket_length(own, longest, buckets))
            mask = tf.cast(places < own[:, None], tf.int32)
            at = tf.gather(starts, numbers)[:, None] + tf.cast(places * mask, tf.int64)
            is_second = places >= tf.gather(first_lengths, numbers)[:, None]
            batch = {name: tf.gather(column, numbers) for name, column in values.items()}
            batch |= {
                name: (tf.gather(each, at) + 1) * mask - 1 for name, each in of_tokens.items()
            }
            return batch | {
                "input_ids": tf.cast(tf.gather(ids, at), tf.int32) * mask,
                "input_mask": mask,
                "segment_ids": tf.cast(is_second, tf.int32) * mask,
            }

        options = tf.data.Options()
        # Rewriting the dataset's graph would copy all the ids, and finds nothing to improve.
        options.experimental_optimization.apply_default_optimizations = False
        indices = order.index_batches(
            len(self),
            batch_size,
            is_training=is_training,
            num_epochs=None if is_training else 1,
            context=context,
            across_epochs=True,
        )
        return indices.map(features).with_options(options)

    def warn_of_unknowns(self, tokenizer: Tokenizer, name: str) -> None:
        unknown = np.count_nonzero(self.ids == tokenization.unknown_id(tokenizer))
        warn_of_unknowns(unknown / max(1, len(self.ids) - 2 * len(self)), name)


def warn_of_unknowns(share: float, name: str) -> None:
    if share > _MOST_UNKNOWN:
        _log.warning(
            "%.0f%% of the tokens of %s are unknown: the vocabulary may be for another language "
            "or casing",
            *(100 * share, name),
        )


def encode(
    tokenizer: Tokenizer, texts: Sequence[str], *, offsets: bool = True
) -> Iterator[Encoding]:
    """Tokenizes on all cores, and adds no special tokens. It is faster without `offsets`."""
    encode_batch = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= _CHARACTERS_AT_ONCE or end == len(texts):
            yield from encode_batch(texts[start:end], add_special_tokens=False)
            start, size = end, 0


def truncated_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths of two texts after truncating them to `room` tokens in all.

    The longer text loses one token at a time; in a tie, the second does.
    """
    kept = min(second, max(room - first, room // 2))
    return min(first, room - kept), kept
