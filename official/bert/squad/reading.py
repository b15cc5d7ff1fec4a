"""Reads SQuAD's files, checks them, and reports what cutting them into windows did."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from official.bert import synthetic
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.settings import BertSettings
from official.bert.squad import windowing
from official.bert.squad.windowing import Windows
from official.utils import DataIdentity, InputError, files, setting
from official.utils.data import squad
from official.utils.flags.fields import Group, Path, free

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class QuestionFiles(Group):
    """The files that the questions come from."""

    help_topic: ClassVar[str] = "Questions and answers"

    train_file: Path | None = free(
        None, "Train on this SQuAD JSON file. Unset: train-v1.1.json, or v2.0, in data_dir."
    )
    predict_file: Path | None = free(
        None,
        "Answer the questions in this SQuAD JSON file, and score the answers if it has the right "
        "ones. Unset: dev-v1.1.json, or v2.0, in data_dir.",
    )
    version_2_with_negative: bool = setting(
        False, "Allow for questions that have no answer, as SQuAD 2.0 has."
    )
    verbose_logging: bool = free(
        False, "Print the id of each question whose answer_start had to be corrected."
    )

    def validate(self, settings: BertSettings) -> None:
        lacks_a_file = not (self.train_file and self.predict_file)
        settings.require_effect(data_dir=(lacks_a_file, "no train_file or predict_file"))


def load(
    is_training: bool, params: BertSettings, bert: ConfigAndTokenizer | None = None
) -> Windows:
    """The windows of train_file, or else of predict_file."""
    tokenizer = (bert or ConfigAndTokenizer.of(params)).require_tokenizer()
    name, stem = ("train_file", "train") if is_training else ("predict_file", "dev")
    questions: Sequence[squad.Question]
    if params.use_synthetic_data:
        path, count = "synthetic text", 256 if is_training else 10
        questions = synthetic.questions(tokenizer, count, params.max_seq_length)
    elif params[name] or params.data_dir:
        version = "2.0" if params.version_2_with_negative else "1.1"
        path = params[name] or files.join(params.data_dir, f"{stem}-v{version}.json")
        questions = squad.read_packed(path, verbose=params.verbose_logging)
    else:
        raise InputError(f"give {name}")
    if is_training or params.do_eval or any(each.is_labelled for each in questions):
        squad.require_labels(questions, path)
    impossible = next((each for each in questions if each.is_impossible), None)
    if impossible and not params.version_2_with_negative:
        raise InputError(
            f"{path}, question {impossible.id}: has no answer; give version_2_with_negative"
        )
    windows = windowing.cut(questions, tokenizer, params)
    _log.info(
        "%s: %d questions read, %d truncated to %d tokens, in %d windows",
        *(path, len(questions), windows.truncated.sum(), params.max_query_length),
        len(windows.sequences),
    )
    if lost := windows.unreachable():
        _log.warning(
            "%s: %d answers, such as that of %s, are whole in no window; a shorter doc_stride or "
            "a longer max_seq_length would help",
            *(path, len(lost), lost[0].id),
        )
    windows.sequences.warn_of_unknowns(tokenizer, path)
    return windows


def identify(
    windows: Windows | None, path: str | None, params: BertSettings
) -> DataIdentity | None:
    origin = params.data_origin(path or params.data_dir)
    return DataIdentity.of_questions(origin, windows.questions if windows else ())
