"""Reads, checks and tokenizes the splits of run_classifier's task."""

import functools
import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from official.bert import synthetic
from official.bert.classifier import task_features, tasks, windows, words
from official.bert.classifier.custom_task import LABELLED_TEST, CustomProcessor
from official.bert.classifier.heads import HEADS, Head
from official.bert.classifier.task_settings import COLUMNS
from official.bert.classifier.tasks import DataProcessor, InputExample
from official.bert.pretrained import sources
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.sequences import Sequences
from official.bert.settings import BertSettings
from official.utils import DataIdentity, InputError, files
from official.utils.data import holdout, summary
from official.utils.data.input_fn import running_params
from official.utils.data.overlap import Overlap
from official.utils.data.packed import Packed
from official.utils.data.text import text_labels
from official.utils.training import transfer
from official.utils.training.earlier_runs import EarlierRuns

_log = logging.getLogger(__name__)

Examples = Sequence[InputExample]


@dataclass(frozen=True)
class Split:
    examples: Examples
    sequences: Sequences
    columns: dict[str, np.ndarray]
    """The features beside the tokens, such as `label_ids`."""
    truncated: int
    origin: str

    def text(self, index: int) -> tuple[str, str]:
        """Where an example is, and its texts."""
        each = self.examples[index]
        return each.place, " | ".join(filter(None, (each.text_a, each.text_b)))

    def identify(self) -> DataIdentity:
        rows = self.sequences
        return DataIdentity.of(self.origin, len(rows), rows.ids, rows.lengths, self.columns)


@dataclass(frozen=True)
class TaskData:
    processor: DataProcessor
    bert: ConfigAndTokenizer
    train: Split | None
    dev: Split | None
    """MNLI's two dev sets are one split, whose column `dev_set` tells them apart."""
    tests: list[Split]
    facts: Mapping[str, Any]
    """The settings that follow from the data, such as `label_names`."""
    files: Mapping[str, str]
    """For the run folder: the config, the vocabulary, and which rows were held out."""
    overlap: Overlap | None = None
    scored_test: Split | None = None
    """For the transfer recipe: the user's test file, if that has labels."""


def load(settings: BertSettings) -> TaskData:
    """Returns the splits that do_train, do_eval and do_predict ask for."""
    return _load(settings, not settings.eval_only, settings.do_eval, settings.do_predict, True)


def load_for_input(params: BertSettings, is_training: bool, data_dir: Any) -> TaskData:
    """Returns one split. An Estimator whose model does not fit that data is refused."""
    settings = params.with_derived(data_dir=data_dir or params.data_dir)
    resumes = "model_dir" in params.given | params.origin.fixed
    data = _load(settings, is_training, not is_training, False, resumes)

    running = running_params()
    if isinstance(running, type(params)):  # an Estimator of this model is calling
        fitting = running.with_derived(**data.facts)
        if _design(fitting) != _design(running):
            lacking = {name: fitting[name] for name in data.facts if fitting[name] != running[name]}
            raise InputError(
                f"an Estimator builds its model before it reads data, so add {lacking} to its "
                "params, or use recipe.run, which works them out"
            )
    return data


def _design(params: BertSettings) -> tuple[Any, ...]:
    """What the data decides of the model, its export and its schedule."""
    return params.classifier_head, params.task.takes_pairs, params.total_steps


def _load(
    settings: BertSettings, trains: bool, evaluates: bool, predicts: bool, resumes: bool
) -> TaskData:
    bert = ConfigAndTokenizer.of(settings, resuming=resumes)
    tokenizer, earlier = bert.require_tokenizer(), EarlierRuns(settings, "label_names", resumes)
    processor, data_dir = _processor(settings, tokenizer, earlier), settings.data_dir
    has_dev = processor.has_dev(data_dir) and not earlier.overrules_validation_split()
    if settings.validation_fraction and has_dev:
        raise InputError(f"validation_fraction has no effect, since {data_dir} has a dev file")
    if predicts and trains and not (has_dev or files.is_dir(data_dir or "")):
        raise InputError("do_predict needs a test file; after training, `predict` takes any table")

    read = functools.cache(lambda name: _packed(processor.stream(data_dir, name)))
    if not processor.labels:
        processor.labels = _labels(processor, read, settings, earlier)
    tags_words = HEADS[processor.problem_type].tags_words
    seen = task_features.WHOLE if tags_words or not settings.truncate else settings.max_seq_length
    looks = functools.partial(task_features.looks, tokenizer=tokenizer, length=seen)
    record: dict[str, str] = {}
    if has_dev or not (trains or evaluates):
        train = read("train") if trains else ()
        dev = [read(name) for name in processor.dev_splits] if evaluates else []
    else:
        train, held_out, record = _hold_out(
            read("train"), looks, processor, settings, earlier, evaluates
        )
        dev = [held_out] if evaluates else []
    tests = {name: read(name) for name in processor.test_splits if predicts}
    read.cache_clear()  # the undivided examples are large, and tokenizing needs the room
    labels = tuple(processor.labels)
    head = Head.of(settings, problem_type=processor.problem_type, label_names=labels)
    if head.tags_words and (trains or not earlier.resumed):
        record |= words.to_files(_whole_words([train, *dev, *tests.values()], earlier))

    def split(title: str, parts: Sequence[Examples], labelled: bool = True) -> Split:
        examples = _packed(itertools.chain(*parts)) if parts[1:] else parts[0]
        sequences, columns, truncated = head.encode(examples, tokenizer, labelled)
        if parts[1:]:
            columns["dev_set"] = np.arange(len(parts), dtype=np.int32).repeat([*map(len, parts)])
        length = settings.max_seq_length
        too_long = truncated or np.count_nonzero(sequences.lengths > length)
        fate = "truncated to" if head.truncate else "cut into windows of up to"
        _log.info("%s: %d rows read, %d %s %d tokens", title, len(examples), too_long, fate, length)
        if title == "train":
            sequences, columns = windows.apart(sequences, columns, tokenizer, length)
        sequences.warn_of_unknowns(tokenizer, title)
        origin = settings.data_origin(data_dir) + ", held out" * (parts is dev and not has_dev)
        return Split(examples, sequences, columns, truncated, origin)

    if trains:
        _summarize(train, processor)
    training = split("train", [train]) if trains else None
    facts: dict[str, Any] = {
        "label_names": head.label_names,
        "problem_type": processor.problem_type,
        "has_text_pairs": processor.is_pair if isinstance(processor, CustomProcessor) else None,
    }
    if training and settings.task_name == "custom" and not earlier.resumed:
        facts["label_scale"] = head.scale_of(training.columns["label_ids"])
    overlap = None
    if trains and dev and not settings.use_synthetic_data:
        is_repeat = np.isin(np.concatenate([*map(looks, dev)]), looks(train))
        overlap = Overlap(is_repeat, "sentence" if tags_words else "example")
    scored_test = None
    is_transfer = trains and settings.recipe == transfer.NAME
    if is_transfer and isinstance(processor, CustomProcessor) and processor.has_test(data_dir):
        try:
            scored_test = split("test", [_packed(processor.stream(data_dir, LABELLED_TEST))])
        except InputError as error:
            _log.info("The test file is not scored: %s", error)
    return TaskData(
        processor,
        bert,
        training,
        split(" and ".join(processor.dev_splits), dev) if dev else None,
        [split(name, [examples], labelled=False) for name, examples in tests.items()],
        facts | ({"num_train_examples": len(training.sequences)} if training else {}),
        bert.to_files() | record,
        overlap,
        scored_test,
    )


def _whole_words(splits: Iterable[Examples], earlier: EarlierRuns) -> set[str]:
    """How a tagger's words are split, here and in the runs that its weights come from."""
    sentences = (each.text_a.split("\n") for split in splits for each in split)
    return words.kept_whole(sentences).union(*map(words.of_run, earlier.sources))


def _summarize(examples: Examples, processor: DataProcessor) -> None:
    head = HEADS[processor.problem_type]

    def labels_of(example: InputExample) -> list[str]:
        is_list = head.has_classes and not (head.has_one_class or head.tags_words)
        return json.loads(example.label or "[]") if is_list else str(example.label).split("\n")

    counts = Counter(
        itertools.chain.from_iterable(map(labels_of, examples if head.has_classes else ()))
    )
    for first in examples[:1]:
        text = " | ".join(filter(None, (first.text_a, first.text_b))).replace("\n", " ")
        origin = first.place.rpartition(", ")[0] or processor.name
        example = text, ", ".join(labels_of(first))
        summary.log(origin, processor.problem_type, processor.columns, counts, example)


def _packed(examples: Iterable[InputExample]) -> Examples:
    return Packed(((e.guid, e.text_a, e.text_b, e.label, e.place) for e in examples), InputExample)


def _processor(settings: BertSettings, tokenizer: Tokenizer, earlier: EarlierRuns) -> DataProcessor:
    if settings.use_synthetic_data:
        return _SyntheticProcessor(tokenizer, settings.max_seq_length, settings.problem_type)
    if settings.task_name is None:
        raise InputError(f"give task_name: one of {', '.join(tasks.PROCESSORS)} or custom")
    if standard := settings.task.standard:
        return standard
    custom = CustomProcessor(
        **settings.values_of([*COLUMNS, "label_delimiter"]), is_pair=settings.has_text_pairs
    )
    if "problem_type" in settings.given:
        custom.problem_type = settings.problem_type
    elif earlier.resumed:
        custom.problem_type = sources.of_run(earlier.resumed).problem_type
    elif settings.eval_only and settings.init_checkpoint:
        custom.problem_type = sources.locate(settings.init_checkpoint).problem_type
    else:
        custom.guess_problem_type(settings.data_dir)
    return custom


def _labels(
    processor: DataProcessor,
    read: Callable[[str], Examples],
    settings: BertSettings,
    earlier: EarlierRuns,
) -> tuple[str, ...]:
    def of_data() -> Sequence[str]:
        try:
            read("train")
        except InputError as error:
            lack = "neither a trained model nor the data names the labels: " * settings.eval_only
            raise InputError(f"{lack}{error}") from None
        return processor.labels

    def of_weights(source: str) -> dict[str, str]:
        return {name: name for name in sources.locate(source).label_names}

    return tuple(earlier.choose_classes(of_data, of_weights))


def _hold_out(
    whole: Examples,
    looks: Callable[[Examples], np.ndarray],
    processor: DataProcessor,
    settings: BertSettings,
    earlier: EarlierRuns,
    evaluates: bool,
) -> tuple[Examples, Examples, dict[str, str]]:
    """Returns the examples to train on, those that are held out, and the record of that."""
    data_dir, run = settings.data_dir or "", earlier.resumed or next(iter(earlier.sources), None)
    only_trains = settings.do_train and not settings.do_eval
    is_training_data = files.is_dir(data_dir) or (
        run and run.settings.get("data_dir") == files.without_credentials(data_dir)
    )
    has_trained = is_training_data if settings.eval_only else earlier.resumed
    if (evaluates and only_trains) or (has_trained and not (only_trains or earlier.sides)):
        raise InputError(f"{data_dir} has no dev file, and the model held out none of its rows")
    keys = np.fromiter((holdout.key_of(e.text_a, e.text_b) for e in whole), np.int64)
    by_class = HEADS[processor.problem_type].has_one_class
    groups = [str(each.label) if by_class else "" for each in whole]
    division = earlier.hold_out(
        data_dir, keys, looks(whole), groups, processor.labels, evaluates=not only_trains
    )
    held = division.is_held_out
    rest = _packed(itertools.compress(whole, ~held)) if held.any() else whole
    return rest, _packed(itertools.compress(whole, held)), division.to_files()


@dataclass
class _SyntheticProcessor(DataProcessor):
    name = "synthetic text"

    tokenizer: Tokenizer
    length: int
    problem_type: str = "classification"

    def __post_init__(self) -> None:
        self._head = HEADS[self.problem_type]
        if self._head.tags_words or not self._head.has_classes:
            self.labels = ("O", "B") if self._head.tags_words else ("value",)

    def stream(self, data_dir: files.PathLike | None, split: str) -> Iterable[InputExample]:
        count = 1024 if split == "train" else 20
        texts = synthetic.texts(self.tokenizer, 2 * count, 1, self.length // 2, seed=len(split))
        parse_label = self._head.label_parser(text_labels.Labels(), None)
        for n in range(count):
            if self._head.tags_words:
                tags = (self.labels[len(word) % 2] for word in texts[n].split())
                yield InputExample("", "\n".join(texts[n].split()), None, "\n".join(tags))
            else:
                label = parse_label(str(n % 2), "")
                yield InputExample(str(n), texts[2 * n], texts[2 * n + 1], label)
