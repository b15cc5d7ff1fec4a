"""Reads, checks and tokenizes every split that a run of the classifier will use."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from official.bert import classifier_features, sources, synthetic, tasks
from official.bert.classifier_settings import ClassifierSettings
from official.bert.custom_task import CustomProcessor
from official.bert.sequences import Sequences
from official.bert.tasks import DataProcessor, InputExample
from official.utils import InputError, files
from official.utils.data.input_fn import InputFn
from official.utils.data.packed import Packed
from official.utils.run import run_folder

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    examples: Sequence[InputExample]
    sequences: Sequences
    truncated: int
    columns: dict[str, np.ndarray]

    def input_fn(self, is_training: bool, batch_size: int, params: ClassifierSettings) -> InputFn:
        return partial(
            self.sequences.batches, is_training, batch_size, params=params, columns=self.columns
        )


@dataclass(frozen=True)
class TaskData:
    processor: DataProcessor
    train: Split | None
    dev: Split | None
    """MNLI's two dev sets are one split, whose column `dev_set` tells them apart."""
    tests: list[Split]


def load(settings: ClassifierSettings, tokenizer: Tokenizer) -> TaskData:
    processor = _processor(settings, tokenizer)

    def split(*names: str, labelled: bool = True) -> Split:
        sizes = [0] * len(names)

        def rows() -> Iterator[tuple[str | None, ...]]:
            for part, name in enumerate(names):
                for each in processor.stream(settings.data_dir, name):
                    sizes[part] += 1
                    yield each.guid, each.text_a, each.text_b, each.label, each.place

        examples, title = Packed(rows(), InputExample), " and ".join(names)
        columns = {}
        if labelled:
            columns["label_ids"] = np.array(tasks.label_ids(examples, processor.labels), np.int32)
        if len(names) > 1:
            columns["dev_set"] = np.repeat(np.arange(len(names), dtype=np.int32), sizes)
        length = settings.max_seq_length
        sequences, truncated = classifier_features.convert(examples, tokenizer, length)
        _log.info(
            "%s: %d rows read, %d truncated to %d tokens", title, len(examples), truncated, length
        )
        sequences.warn_of_unknowns(tokenizer, title)
        return Split(examples, sequences, truncated, columns)

    train = None if settings.eval_only else split("train")
    if not processor.labels:
        processor.labels = _labels_of_model(settings) or _labels_of_training(processor, settings)
    dev = split(*processor.dev_splits) if settings.do_eval else None
    names = processor.test_splits if settings.do_predict else ()
    return TaskData(processor, train, dev, [split(name, labelled=False) for name in names])


def _processor(settings: ClassifierSettings, tokenizer: Tokenizer) -> DataProcessor:
    if settings.use_synthetic_data:
        return _SyntheticProcessor(tokenizer, settings.max_seq_length)
    if settings.task_name is None:
        raise InputError(f"give task_name: one of {', '.join(tasks.PROCESSORS)} or custom")
    if settings.task_name == "custom":
        return CustomProcessor(**settings.columns, is_pair=settings.has_text_pairs)
    if settings.task_name == "xnli":
        return tasks.XnliProcessor(settings.xnli_language)
    return tasks.PROCESSORS[settings.task_name]()


def _labels_of_model(settings: ClassifierSettings) -> Sequence[str]:
    if run_folder.RunFolder(settings.model_dir).has_trained():
        return settings.label_names
    return sources.locate(settings.init_checkpoint).label_names if settings.init_checkpoint else ()


def _labels_of_training(processor: DataProcessor, settings: ClassifierSettings) -> Sequence[str]:
    try:
        for _ in processor.stream(settings.data_dir, "train"):
            pass
    except InputError as error:
        raise InputError(
            f"neither a trained model nor the data names the labels: {error}"
        ) from None
    return processor.labels


@dataclass
class _SyntheticProcessor(DataProcessor):
    name = "synthetic text"

    tokenizer: Tokenizer
    length: int

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        count = 1024 if split == "train" else 20
        texts = synthetic.texts(self.tokenizer, 2 * count, 1, self.length // 2, seed=len(split))
        return [
            InputExample(str(n), texts[2 * n], texts[2 * n + 1], self.labels[n % 2])
            for n in range(count)
        ]
