"""The settings that BERT's recipes share, under the flag names of google-research/bert."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from official.bert.optimization import Optimization
from official.bert.pretrained import sources
from official.models.bert import BertConfig
from official.utils import InputError, RunSettings, Scope, files, setting
from official.utils.flags.fields import Group, Path, free, group
from official.utils.training.weights.trained_run import TrainedRun

SMALL = {
    "use_synthetic_data": True,
    "do_train": True,
    "do_eval": True,
    "bert_config": BertConfig(128, 16, 1, 2, 32, max_position_embeddings=64),
    "max_seq_length": 32,
    "batch_size": 8,
    "learning_rate": 1e-3,
    "num_warmup_steps": 0,
}
"""The settings of the tiny model that `python -m official check` trains."""


def _with_alias(name: str, alias: str, default: Any) -> Any:
    """Declares a setting of RunSettings again, with the name that google-research/bert gives it."""
    about = RunSettings.describe()[name]
    return setting(default, about.help, alias, *about.aliases, scope=about.scope)


def _to_config(value: Any) -> Any:
    return BertConfig.from_dict(value) if isinstance(value, Mapping) else value


@dataclass(frozen=True, kw_only=True)
class Prediction(Group):
    """How a fine-tuned model predicts. A main that has this group adds do_predict to `actions`."""

    help_topic: ClassVar[str] = "Prediction"
    main_only: ClassVar[tuple[str, ...]] = ("do_predict", "predict_batch_size")

    do_predict: bool = free(False, "Write the model's predictions for the test data to model_dir.")
    predict_batch_size: PositiveInt = free(8, "The number of examples in one step of prediction.")
    text_signature: bool = free(
        True,
        "If the extra `text` is installed, give the export a signature that takes strings. "
        "Whatever loads that export then needs tensorflow-text too.",
    )


@dataclass(frozen=True, kw_only=True)
class BertSettings(RunSettings):
    """The settings that all of BERT's mains have."""

    help_topic: ClassVar[str] = "BERT and its input"
    actions: ClassVar[tuple[str, ...]] = ("do_train", "do_eval")
    """A command must give at least one of these flags."""
    common_flags: ClassVar[tuple[str, ...]] = (
        *("task_name", "data_dir", "train_file", "predict_file", "input_file", "eval_file"),
        *("pretrained_model_checkpoint_path", "model_dir", "do_train", "do_eval", "do_predict"),
        *("num_gpus", "batch_size", "learning_rate", "train_epochs", "max_seq_length"),
    )

    optimization = group(Optimization)

    model_dir: Path = _with_alias("model_dir", "output_dir", "runs/bert")
    train_epochs: PositiveInt | PositiveFloat = _with_alias("train_epochs", "num_train_epochs", 3)
    train_steps: PositiveInt | None = _with_alias("train_steps", "num_train_steps", None)
    tpu: str | None = _with_alias("tpu", "master", None)
    pretrained_model_checkpoint_path: Path | None = free(
        None,
        "Start from these weights: a Hugging Face name or folder, a checkpoint of "
        "google-research/bert, or a run folder.",
        *("init_checkpoint", "pmcp"),
    )
    bert_config_file: Path | None = free(
        None, "Read the architecture from this JSON file. Unset: that of init_checkpoint."
    )
    vocab_file: Path | None = free(
        None, "Read the WordPiece vocabulary from this file. Unset: that of init_checkpoint."
    )
    do_lower_case: bool | None = free(
        None, "Whether to lower-case the text, as an uncased model needs. Unset: as the model says."
    )
    bert_config: Annotated[BertConfig | None, BeforeValidator(_to_config)] = setting(
        None, "The sizes and the dropout rates of the encoder.", scope=Scope.MODEL, flag=False
    )
    do_train: bool = free(
        False, "Train the model. The recipe mlperf implies it, and eval_only overrides it."
    )
    do_eval: bool = free(
        False,
        "Evaluate the model, during training and after it. stop_threshold, patience, mlperf_log, "
        "eval_file and a predict_file with answers imply it.",
    )
    max_seq_length: Annotated[int, Field(ge=5)] = setting(
        128,
        "Give the model sequences of at most this many tokens, its special tokens included. For "
        "the custom task, the default is as many as the texts need and the model allows.",
    )
    length_buckets: Annotated[int, Field(ge=1, le=16)] = setting(
        8, "Pad each batch to one of this many lengths. A TPU uses only one, the longest."
    )
    eval_batch_size: PositiveInt = free(8, "The number of examples in one step of evaluation.")
    num_tpu_cores: PositiveInt = free(8, "Only 8 is accepted. Every core of a TPU is used.")

    def validate(self) -> None:
        super().validate()
        if self.num_tpu_cores != 8:
            raise InputError("num_tpu_cores is not accepted: every core of the TPU is used")
        if self.tpu and self.length_buckets > 1:
            object.__setattr__(self, "length_buckets", 1)
        positions = self.bert_config.max_length if self.bert_config else math.inf
        # The default may yet give way to a run's own length, and a model_fn that is called by
        # itself has only the length of its features.
        reads_texts = self.is_resolved and any(self[each] for each in self.actions)
        if (reads_texts or "max_seq_length" in self.given) and self.max_seq_length > positions:
            raise InputError(
                f"max_seq_length is {self.max_seq_length}, but the model has only {positions} "
                "positions"
            )

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """The architecture comes from the model that the run starts from."""
        if self.bert_config and "bert_config" in self.given:
            return {}
        source, config_file, _ = self.source_and_files(in_model_dir)
        config = sources.choose_config(source, config_file)
        return {"bert_config": config} if config else {}

    def source_and_files(
        self, in_model_dir: bool
    ) -> tuple[sources.Source | None, str | None, str | None]:
        """The model to start from, and the bert_config_file and vocab_file to read beside it."""
        run = TrainedRun.resumed_by(self) if in_model_dir else None
        if not (run and files.is_dir(run.file(sources.RUN_ASSETS))):
            source = sources.locate(self.init_checkpoint) if self.init_checkpoint else None
            return source, self.bert_config_file, self.vocab_file
        # The run has its own copies, so a file is read only to refuse one that contradicts them.
        config_file, vocab_file = (
            self[name] if self.asks_for(name) and files.exists(self[name]) else None
            for name in ("bert_config_file", "vocab_file")
        )
        return sources.of_run(run), config_file, vocab_file

    @property
    def init_checkpoint(self) -> str | None:
        return self.pretrained_model_checkpoint_path

    @property
    def classifier_head(self) -> tuple[str, Sequence[str]] | None:
        """The problem type and the labels of the model's classifier or tagger, if it has one.

        A pretrained classifier is loaded only if it fits these.
        """
        return None

    @property
    def eval_batch(self) -> int:
        return self.eval_batch_size

    @property
    def total_steps(self) -> int:
        """Batches run across the ends of epochs, so that no example is left out."""
        return self.train_steps or max(1, int(self._batches_in(self.train_epochs)))

    @property
    def steps_between_evals(self) -> int:
        return self.steps_per_eval or math.ceil(self._batches_in(self.epochs_between_evals))

    @property
    def warmup_steps(self) -> int:
        return self.optimization.warmup_steps(self.total_steps)

    def _batches_in(self, epochs: float) -> float:
        return (self.num_train_examples or self.batch_size) / self.batch_size * epochs


def implied(settings: BertSettings) -> Mapping[str, Any]:
    """Derives `eval_only` from the do_ flags, and `do_eval` from settings that need a score."""
    if not (settings.eval_only or any(settings[name] for name in settings.actions)):
        raise InputError(f"give at least one of --{', --'.join(settings.actions)}")
    if settings.clean and not settings.do_train:
        raise InputError("clean needs do_train: it would remove the checkpoint that is to be used")
    source = TrainedRun.find(settings.init_checkpoint) if settings.clean else None
    if source and os.path.abspath(source.path) == os.path.abspath(settings.model_dir):
        raise InputError("clean would remove init_checkpoint; use another output_dir")
    needs_score = settings.stop_threshold is not None or settings.patience or settings.mlperf_log
    return {"eval_only": not settings.do_train, "do_eval": bool(settings.eval_only or needs_score)}
