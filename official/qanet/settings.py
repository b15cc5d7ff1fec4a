"""The settings of qanet_main that say what to do, with which questions, and in which batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from official.qanet import upstream
from official.qanet.network_settings import Size, shape
from official.utils import InputError, RunSettings, files, setting
from official.utils.flags.fields import About, Path, free
from official.utils.training.weights.trained_run import TrainedRun

MAIN = "official.qanet.qanet_main"
_OF_EVALUATION = (
    *("stop_threshold", "patience", "mlperf_log", "predict_file", "predict_path"),
    *("steps_per_eval", "epochs_between_evals", "max_eval_steps"),
)


@dataclass(frozen=True, kw_only=True)
class QuestionSettings(RunSettings):
    """qanet_main adds the hyperparameters to these."""

    ignored: ClassVar[Mapping[str, str]] = upstream.IGNORED
    override_flags: ClassVar[tuple[str, ...]] = ("params_override", "config")
    common_flags: ClassVar[tuple[str, ...]] = (
        *("mode", "data_dir", "vectors_file", "model_dir", "recipe", "num_gpus", "batch_size"),
        *("train_epochs", "learning_rate", "predict_file", "predict_path", "clean"),
    )
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_file", "predict_file")
    source_paths: ClassVar[tuple[str, ...]] = ("vectors_file",)
    main_only: ClassVar[tuple[str, ...]] = ("predict_path",)
    evaluation_settings: ClassVar[tuple[str, ...]] = ("max_answer_length", "eval_split")
    input_settings: ClassVar[tuple[str, ...]] = (
        *(*data_paths, "train_split", "eval_split", "vectors_file", "char_dim", "max_word_length"),
        *("max_length", "max_question_length", "length_buckets", "batch_size", "eval_batch_size"),
    )

    mode: Literal["train", "eval", "predict", "train_and_eval"] = free(
        "train",
        "What to do: train, eval, predict or train_and_eval. Any flag of evaluation implies "
        "train_and_eval.",
    )
    data_dir: Path | None = free(
        None,
        "The folder with train-v1.1.json and dev-v1.1.json, and perhaps word vectors as vocab.vec.",
        *("data_path", "dd"),
    )
    train_split: str = free("train", "Train on the file NAME-v1.1.json in data_dir.")
    eval_split: str = free("dev", "Evaluate on the file NAME-v1.1.json in data_dir.")
    train_file: Path | None = free(
        None, "Train on this SQuAD JSON file, in place of data_dir's training set."
    )
    predict_file: Path | None = free(
        None, "Answer the questions in this SQuAD JSON file, in place of data_dir's dev set."
    )
    predict_path: Path | None = free(None, "Also write predictions.json to this path.")
    vectors_file: Path | None = shape(
        None,
        "Take frozen word vectors from this GloVe or fastText text file. Unset: data_dir's "
        "vocab.vec, or else the vectors are learned.",
    )
    model_dir: Path = "runs/qanet"

    max_length: Annotated[int, Field(ge=2, le=4096)] = setting(
        400, "Read a longer passage in windows of this many tokens."
    )
    max_question_length: Size = setting(50, "Cut questions off after this many tokens.")
    max_word_length: Annotated[int, Field(ge=5, le=64)] = shape(
        16, "Read only this many characters of each word."
    )
    max_answer_length: Size = free(30, "Give answers of at most this many tokens.")
    length_buckets: Annotated[int, Field(ge=1, le=16)] = setting(
        16,
        "Group examples by length, and pad each batch to one of this many lengths. A TPU needs 1.",
    )
    eval_batch_size: PositiveInt = free(16, "The number of examples in one step of evaluation.")
    epoch_steps: NonNegativeInt = free(
        0,
        "Count this many steps as an epoch. With 0, an epoch is one pass over the data.",
        "steps_per_epoch",
    )

    @classmethod
    def describe(cls) -> dict[str, About]:
        described = super().describe()
        for name, key in upstream.DOTTED_FLAGS.items():
            described[name] = replace(described[name], aliases=(key, *described[name].aliases))
        return described

    @classmethod
    def names(cls) -> dict[str, str]:
        return super().names() | upstream.CONFIG_KEYS

    def validate(self) -> None:
        super().validate()
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise InputError(f"stop_threshold is a fraction, as in 0.7; got {self.stop_threshold}")
        if self.tpu and self.length_buckets > 1:
            raise InputError("a TPU needs one shape: give --length_buckets 1")

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """A trained run brings the size of its vocabulary, and that of any frozen word vectors."""
        if not (run := self.trained_run(in_model_dir)):
            return {}
        stored = self.stored_in(run.record)
        sizes = {name: stored[name] for name in ("vocabulary_size", "frozen_words")}
        return sizes | ({"word_dim": stored["word_dim"]} if stored["frozen_words"] else {})

    def trained_run(self, in_model_dir: bool = True) -> TrainedRun | None:
        """The run that this one resumes or starts from, whose vocabulary it must keep."""
        role, run = "model_dir", TrainedRun.resumed_by(self) if in_model_dir else None
        if not run:
            role = "pretrained_model_checkpoint_path"
            run = TrainedRun.find(self[role])
        if run:
            run.refuse_other_mains(role, MAIN)
        return run

    def require_fit_to_mode(self) -> None:
        """Refuses settings that `mode` contradicts, or with which it cannot be carried out."""
        if self.eval_only != (self.mode in ("eval", "predict")):
            raise InputError(f"mode is {self.mode}, but eval_only is {self.eval_only}")
        reads_dev = (self.mode != "train", "--mode train_and_eval")
        self.require_effect(**dict.fromkeys(_OF_EVALUATION, reads_dev))
        if self.predict_path and files.exists(self.predict_path):
            _require_only_answers(self.predict_path)
        if self.eval_only and not self.trained_run():
            raise InputError(f"--mode {self.mode} needs a checkpoint; {self.model_dir} has none")

    def questions_file(self, is_training: bool) -> str | None:
        own = self.train_file if is_training else self.predict_file
        split = self.train_split if is_training else self.eval_split
        return own or (self.data_dir and files.join(self.data_dir, f"{split}-v1.1.json"))

    @property
    def eval_batch(self) -> int:
        return self.eval_batch_size

    @property
    def steps_per_epoch(self) -> int:
        return self.epoch_steps or super().steps_per_epoch


def _require_only_answers(path: str) -> None:
    """predict_path is easily mistaken for predict_file, whose questions it would replace."""
    content = None if files.is_dir(path) else files.read_json(path)
    if not (isinstance(content, dict) and all(isinstance(v, str) for v in content.values())):
        raise InputError(
            f"predict_path is written to, and {path} holds something other than answers. For the "
            "questions to answer, give predict_file"
        )


def implied_mode(settings: QuestionSettings) -> Mapping[str, Any]:
    """Derives `eval_only` from `mode`, or `mode` from `eval_only` and the flags of evaluation."""
    usual = settings.defaults()
    evaluates = any(settings.asks_for(n) or settings[n] != usual[n] for n in _OF_EVALUATION)
    return {
        "eval_only": settings.mode in ("eval", "predict"),
        "mode": "eval" if settings.eval_only else "train_and_eval" if evaluates else "train",
    }
