"""Reads the questions that QANet's settings name, and chooses the vocabulary for them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from official.qanet import answers, upstream
from official.qanet.examples import Examples
from official.qanet.settings import QuestionSettings
from official.qanet.vocabulary import VOCABULARY_FILE, Vocabulary
from official.utils import DataIdentity, InputError, Networks, Serving, files
from official.utils.data import squad
from official.utils.data.squad import Answer, Question
from official.utils.run.records import run_folder
from official.utils.training.model_fn import ModelFn
from official.utils.training.model_input import settings_for
from official.utils.training.weights.trained_run import TrainedRun

UPSTREAM_VECTORS = "vocab.vec"


class Data:
    """A run's vocabulary, and its `train` and `dev` examples, which are read when first used.

    A run that is resumed or started from keeps its vocabulary. Otherwise the training questions
    decide it. `params` are the settings, completed with the vocabulary's sizes.
    """

    def __init__(self, settings: QuestionSettings, *, in_model_dir: bool = False) -> None:
        """A default model_dir is only looked into with `in_model_dir`, as a main does."""
        self.params = settings
        in_model_dir = in_model_dir or "model_dir" in settings.given
        run = settings.trained_run(in_model_dir)
        self.vocabulary = self._vocabulary_of(run) if run else self._new_vocabulary()
        sizes: dict[str, Any] = {**settings.implied(in_model_dir=in_model_dir)}
        sizes["vocabulary_size"] = len(self.vocabulary.words)
        if self.vocabulary.vectors is not None:
            sizes |= {"word_dim": self.vocabulary.vectors.shape[1], "frozen_words": True}
        if not (run and run.path == settings.model_dir):
            source = run.path if run else self._vectors_file or "the training set"
            for name, size in sizes.items():
                needs = f"the value that {source} brings, which is {size}"
                settings.require_effect_if_given(**{name: (settings[name] == size, needs)})
        self.params = settings.with_derived(**sizes)

    @cached_property
    def train(self) -> Examples:
        return Examples(self._train_questions, self.vocabulary, self.params, is_training=True)

    @cached_property
    def dev(self) -> Examples:
        questions = read_questions(self.params, is_training=False)
        return Examples(questions, self.vocabulary, self.params, is_training=False)

    def identity(self, is_training: bool) -> DataIdentity | None:
        params, examples = self.params, self.train if is_training else self.dev
        path = params.train_file if is_training else params.predict_file
        origin = params.data_origin(path or params.data_dir)
        return DataIdentity.of_questions(origin, examples.questions)

    def raw_examples(self) -> dict[str, np.ndarray]:
        """The first batch of the dev set, as a client of the export would send it."""
        first = next(iter(self.dev.input_fn()))
        return {name: first[name].numpy() for name in serving(self.params).inputs}

    def run_files(self) -> dict[str, str]:
        config = files.to_json(upstream.config_of(self.params), indent=2)
        return {VOCABULARY_FILE: self.vocabulary.as_text(), "config.json": config + "\n"}

    def given_to(self, model_fn: ModelFn) -> ModelFn:
        """Returns a copy that starts from the word vectors, scores F1, and exports vocab.txt."""

        def set_vectors(networks: Networks, params: Any) -> Networks:
            networks["qanet"].set_word_vectors(self.vocabulary.vectors)
            return networks

        completed = model_fn.with_data(
            serving_fn=lambda params: serving(params, self.vocabulary),
            score_fn=lambda spans, labels, params: answers.scores(lambda: self.dev, spans),
        )
        if self.vocabulary.vectors is not None:
            completed.adjust_networks = set_vectors
        return completed

    def require_fit_to(self, model_fn: ModelFn) -> None:
        """Refuses to feed an Estimator whose model has a vocabulary of another size."""
        needed, size = settings_for(model_fn).vocabulary_size, self.params.vocabulary_size
        if needed not in (None, size):
            raise InputError(
                f"the input's vocabulary has {size} words, and the model's {needed}. Give the "
                "input_fn no params, so that it takes the Estimator's"
            )

    @cached_property
    def _train_questions(self) -> Sequence[Question]:
        return read_questions(self.params, is_training=True)

    @property
    def _vectors_file(self) -> str | None:
        usual = self.params.data_dir and files.join(self.params.data_dir, UPSTREAM_VECTORS)
        return self.params.vectors_file or (usual if usual and files.exists(usual) else None)

    def _vocabulary_of(self, run: TrainedRun) -> Vocabulary:
        if VOCABULARY_FILE not in run.record.files:
            raise InputError(f"{run.path} was written by {run.record.author}, without a vocabulary")
        vectors = run.path != self.params.model_dir and self.params.vectors_file
        if vectors and not run_folder.has_source(run.record, "vectors_file", vectors):
            raise InputError(f"vectors_file would have no effect: {run.path} brings its own words")
        return Vocabulary.read(run.file(VOCABULARY_FILE))

    def _new_vocabulary(self) -> Vocabulary:
        if not self._vectors_file:
            return Vocabulary.learned(squad.each_text(self._train_questions))
        # The vectors are frozen, so taking the dev set's words too leaks no label.
        path = self.params.questions_file(is_training=False)
        dev = squad.read_packed(path) if path and files.exists(path) else ()
        texts = squad.each_text(self._train_questions, dev)
        return Vocabulary.of_vectors(self._vectors_file, texts)


def with_data(model_fn: ModelFn, params: QuestionSettings) -> tuple[ModelFn, QuestionSettings]:
    """Completes an Estimator's model and params, unless those name no data and no vocabulary."""
    sources = params.data_dir, params.train_file, params.vectors_file, params.use_synthetic_data
    run = params.trained_run("model_dir" in params.given)
    if not (any(sources) or (run and VOCABULARY_FILE in run.record.files)):
        return model_fn, params
    data = Data(params)
    return data.given_to(model_fn), data.params


def serving(params: QuestionSettings, vocabulary: Vocabulary | None = None) -> Serving:
    """The export takes the ids of words and characters, and has the vocabulary beside it."""
    shapes: dict[str, list[int | None]] = {"words": [None, None]}
    if params.char_dim:
        shapes["chars"] = [None, None, params.max_word_length]
    inputs = {
        f"{part}_{kind}": tf.TensorSpec(shape, tf.int32)
        for part in ("context", "question")
        for kind, shape in shapes.items()
    }
    beside = {"vocab.txt": vocabulary.as_text()} if vocabulary else {}
    return Serving(inputs, extra_files=lambda networks: beside)


def read_questions(settings: QuestionSettings, *, is_training: bool) -> Sequence[Question]:
    if settings.use_synthetic_data:
        return _synthetic(8 * settings.batch_size if is_training else 10, settings)
    if not (path := settings.questions_file(is_training)):
        flag = "train_file" if is_training else "predict_file"
        split = settings.train_split if is_training else settings.eval_split
        raise InputError(f"give data_path, a folder with {split}-v1.1.json, or {flag}")
    found = squad.read_packed(path)
    if is_training or settings.mode != "predict":
        squad.require_labels(found, path)
    if impossible := next((each for each in found if each.is_impossible), None):
        raise InputError(f"{path}, question {impossible.id}: has no answer, which QANet cannot say")
    return found


def _synthetic(count: int, settings: QuestionSettings) -> list[Question]:
    """Some passages need several windows. The answer is always the last word."""
    random = np.random.default_rng(count)

    def text(longest: int) -> str:
        numbers = random.zipf(1.3, random.integers(2, longest + 2)) % 10_000
        return " ".join(f"w{number}" for number in numbers)

    passages = [text(settings.max_length * 5 // 4) for _ in range(count)]
    answers = (Answer(each.split()[-1], each.rindex(" ") + 1) for each in passages)
    return [Question(str(n), text(12), passages[n], (each,)) for n, each in enumerate(answers)]
