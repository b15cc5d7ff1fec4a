"""Reads, checks and tokenizes every split that a run of the classifier will use."""

import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from official.bert import classifier_features, sources, synthetic, tagging, tasks
from official.bert.classifier_settings import ClassifierSettings
from official.bert.custom_task import CustomProcessor
from official.bert.sequences import Sequences
from official.bert.tasks import DataProcessor, InputExample
from official.utils import InputError, files, run_record
from official.utils.data import holdout, text_labels
from official.utils.data.input_fn import InputFn
from official.utils.data.packed import Packed
from official.utils.training.trained_run import TrainedRun

_log = logging.getLogger(__name__)

_LARGE_TARGET = 20


@dataclass(frozen=True)
class Split:
    examples: Sequence[InputExample]
    sequences: Sequences
    truncated: int
    columns: dict[str, np.ndarray]

    def text(self, index: int) -> tuple[str, str]:
        """Where an example is, and its texts."""
        each = self.examples[index]
        return each.place, " | ".join(filter(None, (each.text_a, each.text_b)))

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
    files: Mapping[str, str] = field(default_factory=dict)
    """For the run folder: which rows were held out, if the data had no dev file."""


def load(settings: ClassifierSettings, tokenizer: Tokenizer) -> TaskData:
    processor, data_dir = _processor(settings, tokenizer), settings.data_dir
    custom = processor if isinstance(processor, CustomProcessor) else None
    has_dev = not custom or custom.path_of(data_dir, "dev")
    if settings.validation_fraction and has_dev:
        raise InputError(f"validation_fraction has no effect, since {data_dir} has a dev file")
    if custom and settings.do_predict and not (settings.eval_only or files.is_dir(data_dir or "")):
        raise InputError("do_predict needs a test file; after training, `predict` takes any table")

    def read(name: str) -> Sequence[InputExample]:
        return _packed(processor.stream(data_dir, name))

    def split(title: str, *parts: Sequence[InputExample], labelled: bool = True) -> Split:
        return _split(title, parts, processor, tokenizer, settings.max_seq_length, labelled)

    seen, record = None if settings.eval_only else read("train"), {}
    if custom and seen and "problem_type" not in settings.given:
        _require_classes(custom, settings)
    if not processor.labels:
        processor.labels = _labels_of_model(settings) or _labels_of_training(processor, settings)
    unseen = [read(name) for name in processor.dev_splits] if settings.do_eval and has_dev else []
    earlier = holdout.Sides() if has_dev else _earlier_sides(settings)
    if custom and not has_dev and (settings.do_eval or seen):
        custom.has_fixed_labels = True
        whole = seen or read("train")
        division = _divide(whole, custom, earlier, settings)
        held, record = division.is_held_out, division.to_files()
        seen = seen and (_packed(itertools.compress(whole, ~held)) if held.any() else whole)
        unseen = [_packed(itertools.compress(whole, held))] if settings.do_eval else []
        del whole, division, earlier  # which are large, and tokenizing needs the room
    train = split("train", seen) if seen else None
    dev = split(" and ".join(processor.dev_splits), *unseen) if unseen else None
    names = processor.test_splits if settings.do_predict else ()
    tests = [split(name, read(name), labelled=False) for name in names]
    return TaskData(processor, train, dev, tests, record)


def _packed(examples: Iterable[InputExample]) -> Sequence[InputExample]:
    return Packed(((e.guid, e.text_a, e.text_b, e.label, e.place) for e in examples), InputExample)


def _split(
    title: str,
    parts: Sequence[Sequence[InputExample]],
    processor: DataProcessor,
    tokenizer: Tokenizer,
    length: int,
    labelled: bool,
) -> Split:
    examples = _packed(itertools.chain(*parts)) if parts[1:] else parts[0]
    if processor.problem_type == "tagging":
        truncated, (sequences, columns) = (
            0,
            tagging.convert(examples, tokenizer, processor.labels, length),
        )
    else:
        columns = {"label_ids": _targets(examples, processor)} if labelled else {}
        sequences, truncated = classifier_features.convert(examples, tokenizer, length)
    if parts[1:]:
        columns["dev_set"] = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, parts)))
    _log.info(
        "%s: %d rows read, %d truncated to %d tokens", title, len(examples), truncated, length
    )
    sequences.warn_of_unknowns(tokenizer, title)
    return Split(examples, sequences, truncated, columns)


def _targets(examples: Sequence[InputExample], processor: DataProcessor) -> np.ndarray:
    """For each example its class's number, its value, or a row of 0 and 1."""
    if processor.problem_type == "classification":
        return np.array(tasks.label_ids(examples, processor.labels), np.int32)
    if processor.problem_type == "regression":
        values = np.array([text_labels.number(str(e.label), e.place) for e in examples], np.float32)
        if np.abs(values).mean() > _LARGE_TARGET:
            _log.warning(
                "labels of about %.3g are learned slowly; scale them", np.abs(values).mean()
            )
        return values
    rows = np.zeros((len(examples), len(processor.labels)), np.int8)
    for row, each in zip(rows, examples, strict=True):
        own = [replace(each, label=label) for label in json.loads(each.label or "[]")]
        row[tasks.label_ids(own, processor.labels)] = 1
    return rows


def _earlier_sides(settings: ClassifierSettings) -> holdout.Sides:
    source = settings.init_checkpoint and run_record.folder_of(settings.init_checkpoint)
    return holdout.recorded(settings.model_dir if _is_resumed(settings) else None, source)


def _divide(
    examples: Sequence[InputExample],
    processor: DataProcessor,
    earlier: holdout.Sides,
    settings: ClassifierSettings,
) -> holdout.Division:
    """Training holds out a share of each class. Evaluation alone takes what was not trained on.

    Training that will not be evaluated holds out nothing new, and records that.
    """
    data_dir = settings.data_dir or ""
    keys = np.fromiter((holdout.key_of(e.text_a, e.text_b) for e in examples), np.int64)
    source = settings.model_dir if _is_resumed(settings) else settings.init_checkpoint or ""
    stored = run_record.settings_of(source)
    is_training_data = stored.get("data_dir") == data_dir or files.is_dir(data_dir)
    is_unknown = is_training_data if settings.eval_only else _is_resumed(settings)
    if settings.do_eval and not earlier and is_unknown:
        raise InputError(f"{data_dir} has no dev file, and the model held out none of its rows")
    if settings.eval_only:
        division = holdout.unseen(keys, earlier)
    else:
        has_classes = processor.problem_type == "classification"
        groups = [str(each.label) if has_classes else "" for each in examples]
        fraction = settings.validation_fraction or holdout.FRACTION * settings.do_eval
        division = holdout.divide(keys, groups, fraction, settings.split_seed, earlier)
    if held := division.is_held_out.sum():
        _log.info("%s has no dev file, so %d rows are held out", data_dir, held)
        theirs = () if settings.eval_only else stored.get("label_names", ())
        holdout.warn_if_unrecorded(run_record.folder_of(source), theirs, processor.labels)
    elif settings.do_eval:
        raise InputError(
            f"{data_dir} has no rows that the model has not trained on; add a dev file"
        )
    return division


def _processor(settings: ClassifierSettings, tokenizer: Tokenizer) -> DataProcessor:
    if settings.use_synthetic_data:
        return _SyntheticProcessor(tokenizer, settings.max_seq_length, settings.problem_type)
    if settings.task_name is None:
        raise InputError(f"give task_name: one of {', '.join(tasks.PROCESSORS)} or custom")
    if settings.task_name == "custom":
        custom = CustomProcessor(
            **settings.columns,
            is_pair=settings.has_text_pairs,
            label_delimiter=settings.label_delimiter,
        )
        custom.problem_type = _problem_type(custom, settings)
        return custom
    language = [settings.xnli_language] if settings.task_name == "xnli" else []
    processor = tasks.PROCESSORS[settings.task_name](*language)
    if settings.asks_for("problem_type") and settings.problem_type != processor.problem_type:
        raise InputError(f"{processor.name} is {processor.problem_type}; leave problem_type out")
    return processor


def _is_resumed(settings: ClassifierSettings) -> bool:
    return bool(TrainedRun.resumed_by(settings))


def _problem_type(custom: CustomProcessor, settings: ClassifierSettings) -> str:
    """The user's, or that of a model which is resumed or only applied, or else the data's."""
    if "problem_type" in settings.given:
        return settings.problem_type
    if _is_resumed(settings):
        stored = run_record.settings_of(settings.model_dir)
        return str(stored.get("problem_type", "classification"))
    if settings.eval_only and settings.init_checkpoint:
        return sources.locate(settings.init_checkpoint).problem_type
    if settings.label_delimiter:
        return "multi_label"
    found = custom.find_problem_type(settings.data_dir, "train")
    if found != "classification":
        _log.info("Going by its labels, this task is %s; --problem_type says otherwise", found)
    return found


def _require_classes(custom: CustomProcessor, settings: ClassifierSettings) -> None:
    """Numbers and lists may come only after the rows that the kind of task was taken from."""
    if custom.problem_type == "classification" and not _is_resumed(settings):
        kind = text_labels.kind_of(custom.labels, settings.data_dir or "")
        if kind != "classification":
            raise InputError(f"{settings.data_dir}: later labels suit {kind}; give --problem_type")


def _labels_of_model(settings: ClassifierSettings) -> Sequence[str]:
    if TrainedRun.resumed_by(settings):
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
    problem_type: str = "classification"

    def __post_init__(self) -> None:
        self.labels = {"regression": ("value",), "tagging": ("O", "B")}.get(
            self.problem_type, self.labels
        )

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        count = 1024 if split == "train" else 20
        texts = synthetic.texts(self.tokenizer, 2 * count, 1, self.length // 2, seed=len(split))
        if self.problem_type == "tagging":
            sentences = (text.split() for text in texts[:count])
            tagged = ((each, (self.labels[len(word) % 2] for word in each)) for each in sentences)
            return [InputExample("", "\n".join(a), None, "\n".join(b)) for a, b in tagged]
        form = '["{}"]' if self.problem_type == "multi_label" else "{}"
        return [
            InputExample(str(n), texts[2 * n], texts[2 * n + 1], form.format(n % 2))
            for n in range(count)
        ]
