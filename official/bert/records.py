"""TFRecord files of padded token sequences, as google-research/bert writes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from official.utils import InputContext, InputError, user_output
from official.utils.data import identity, order
from official.utils.data.datasets.record_index import RecordIndex
from official.utils.data.input_fn import default_context
from official.utils.errors import first_line

Values = Mapping[str, Sequence[float]]
Spec = Mapping[str, tf.io.FixedLenFeature]


def token_features(ids: Sequence[int], first_length: int, length: int) -> dict[str, list[int]]:
    padding = [0] * (length - len(ids))
    return {
        "input_ids": [*ids, *padding],
        "input_mask": [1] * len(ids) + padding,
        "segment_ids": [0] * first_length + [1] * (len(ids) - first_length) + padding,
    }


def serialize(values: Values) -> bytes:
    example = tf.train.Example()
    for name, row in values.items():
        feature = example.features.feature[name]
        (feature.float_list if isinstance(row[0], float) else feature.int64_list).value.extend(row)
    return bytes(example.SerializeToString(deterministic=True))


@contextmanager
def writer(output: user_output.Output) -> Iterator[Callable[[Values | bytes], None]]:
    """Gives a function that writes one record. The file appears only once it is complete."""
    with output.replacing() as temporary, tf.io.TFRecordWriter(temporary) as file:
        yield lambda row: file.write(row if isinstance(row, bytes) else serialize(row))


@dataclass(frozen=True)
class Records:
    size: int
    read: Callable[[tf.Tensor], tf.Tensor]
    """Returns the bytes of the record with this number."""
    spec: Spec
    digest: str = ""
    """A hash of the records' content."""
    blocks: np.ndarray | None = None
    """For remote files, the block that each record is fetched with."""
    checksums: np.ndarray | None = None

    @classmethod
    def open(cls, paths: Sequence[str], spec: Spec, vocab_size: int | None = None) -> "Records":
        """Opens the files, and checks the first and last record of each, or of all if remote."""
        index = RecordIndex(paths)
        ends = index.ends()
        for number in ends if index.blocks is None else (ends[0], ends[-1]):
            try:
                example = tf.train.Example.FromString(index.read(number).numpy())
            except Exception as error:  # TensorFlow's and protobuf's
                raise InputError(f"{index.describe(number)}: {first_line(error)}") from None
            for name, wanted in spec.items():
                feature = example.features.feature[name]
                stored = feature.float_list if wanted.dtype.is_floating else feature.int64_list
                length = wanted.shape[0] if wanted.shape else 1
                if len(stored.value) != length and wanted.default_value is None:
                    flag = "max_predictions_per_seq" if "masked" in name else "max_seq_length"
                    raise InputError(
                        f"{index.describe(number)}: {name} has {len(stored.value)} values, not "
                        f"{length}" + (f"; set {flag} as it was written" if stored.value else "")
                    )
            largest = max(example.features.feature["input_ids"].int64_list.value)
            if vocab_size and largest >= vocab_size:
                raise InputError(
                    f"{index.describe(number)}: has the token id {largest}, but vocab_size is "
                    f"{vocab_size}; it was made with another vocabulary"
                )
        return cls(len(index), index.read, spec, index.digest, index.blocks, index.checksums)

    def side(self, count: int, *, held_out: bool) -> "Records":
        """About `count` records that are held out, or else all the others.

        The checksums choose them, so the order of the files does not matter and copies stay
        together. Remote files give their first records, which take few blocks to fetch.
        """
        lots = self.checksums if self.blocks is None else np.arange(self.size)
        assert lots is not None
        numbers = np.flatnonzero((lots <= np.partition(lots, count - 1)[count - 1]) == held_out)
        chosen, blocks = tf.constant(numbers), None if self.blocks is None else self.blocks[numbers]
        digest = identity.digest(self.digest, count, held_out)
        return Records(
            len(numbers), lambda n: self.read(tf.gather(chosen, n)), self.spec, digest, blocks
        )

    def batches(
        self,
        is_training: bool,
        batch_size: int,
        context: InputContext | None = None,
        *,
        drop_remainder: bool = False,
    ) -> tf.data.Dataset:
        context = context or default_context()
        numbers = order.index_batches(
            self.size - (self.size % batch_size if drop_remainder and not is_training else 0),
            batch_size,
            is_training=is_training,
            num_epochs=None if is_training else 1,
            context=context,
            across_epochs=True,
            blocks=self.blocks,
        )
        serialized = numbers.unbatch().map(
            lambda number, seed: self.read(number), num_parallel_calls=8, deterministic=True
        )
        length = max(1, batch_size // context.num_shards)
        return serialized.batch(length, drop_remainder=is_training).map(self._parse)

    def _parse(self, batch: tf.Tensor) -> dict[str, tf.Tensor]:
        """Parses records, and makes their integers int32, since TPUs have no int64."""
        return {
            name: tf.cast(tensor, tf.int32) if tensor.dtype.is_integer else tensor
            for name, tensor in tf.io.parse_example(batch, self.spec).items()
        }
