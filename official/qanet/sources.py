"""Where a run's questions and its vocabulary come from."""

from collections.abc import Sequence

import numpy as np

from official.qanet.settings import QANetSettings
from official.qanet.vocabulary import Vocabulary
from official.utils import InputError, files, run_record
from official.utils.data import squad
from official.utils.data.squad import Answer, Question
from official.utils.run import run_folder

VOCABULARY_FILE = "assets/vocab.txt"
UPSTREAM_VECTORS = "vocab.vec"


def questions(settings: QANetSettings, *, is_training: bool) -> Sequence[Question]:
    if settings.use_synthetic_data:
        return _synthetic(8 * settings.batch_size if is_training else 10, settings)
    flag, name = (
        ("train_file", settings.train_split)
        if is_training
        else ("predict_file", settings.eval_split)
    )
    if not (path := _path(settings, flag, name)):
        raise InputError(f"give data_path, a folder with {name}-v1.1.json, or {flag}")
    found = squad.read_packed(path)
    if is_training or settings.mode != "predict":
        squad.require_labels(found, path)
    if impossible := next((each for each in found if each.is_impossible), None):
        raise InputError(f"{path}, question {impossible.id}: has no answer, which QANet cannot say")
    return found


def vocabulary(
    settings: QANetSettings, train: Sequence[Question], dev: Sequence[Question]
) -> tuple[Vocabulary, QANetSettings]:
    """Weights that exist keep the vocabulary that they have. The settings are completed to fit."""
    if folder := settings.folder_of_weights():
        stored = run_record.settings_of(folder)
        if "frozen_words" not in stored:
            raise InputError(f"{folder} holds a run of another model; QANet needs one of its own")
        vectors = settings.vectors_file if folder != settings.model_dir else None
        if vectors and not run_folder.has_source(
            run_record.require(folder), "vectors_file", vectors
        ):
            raise InputError(f"vectors_file would have no effect: {folder} brings its own words")
        words = Vocabulary.read(files.join(folder, VOCABULARY_FILE))
        facts = {"frozen_words": stored["frozen_words"]}
        facts |= {"word_dim": stored["word_dim"]} if stored["frozen_words"] else {}
        return words, settings.with_derived(vocabulary_size=len(words.words), **facts)
    if not train:
        raise InputError(
            f"--mode {settings.mode} needs a checkpoint, and {settings.model_dir} has none"
        )
    path = settings.vectors_file or files.join(settings.data_dir or "", UPSTREAM_VECTORS)
    if not (settings.vectors_file or (settings.data_dir and files.exists(path))):
        words = Vocabulary.learned(squad.each_text(train))
        return words, settings.with_derived(vocabulary_size=len(words.words))
    dev_path = _path(settings, "predict_file", settings.eval_split)
    if not dev and dev_path and files.exists(dev_path):  # for a later --mode eval
        dev = squad.read_packed(dev_path)
    # The vectors are frozen, so the dev set's words leak no label.
    words = Vocabulary.of_vectors(path, squad.each_text(train, dev))
    rows, size = np.shape(words.vectors)  # type: ignore[arg-type]
    settings.require_effect_if_given(
        word_dim=(settings.word_dim == size, f"vectors of that size; {path} has {size}")
    )
    return words, settings.with_derived(vocabulary_size=rows, word_dim=size, frozen_words=True)


def require_room_for_answers(path: str) -> None:
    """predict_path is easily taken for predict_file, whose questions it would replace."""
    if files.exists(path):
        content = None if files.is_dir(path) else files.read_json(path)
        if not (isinstance(content, dict) and all(isinstance(v, str) for v in content.values())):
            raise InputError(
                f"predict_path is written to, and {path} holds something other than answers. For "
                "the questions to answer, give predict_file"
            )


def _path(settings: QANetSettings, flag: str, name: str) -> str:
    in_folder = settings.data_dir and files.join(settings.data_dir, f"{name}-v1.1.json")
    return getattr(settings, flag) or in_folder or ""


def _synthetic(count: int, settings: QANetSettings) -> list[Question]:
    """Some passages need several windows. The answer is always the last word."""
    random = np.random.default_rng(count)

    def text(longest: int) -> str:
        numbers = random.zipf(1.3, random.integers(2, longest + 2)) % 10_000
        return " ".join(f"w{number}" for number in numbers)

    passages = [text(settings.max_length * 5 // 4) for _ in range(count)]
    answers = (Answer(each.split()[-1], each.rindex(" ") + 1) for each in passages)
    return [Question(str(n), text(12), passages[n], (each,)) for n, each in enumerate(answers)]
