"""The settings that BERT's recipes share, under the flag names of google-research/bert."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from official.models.bert import BertConfig
from official.utils import InputError, RunSettings, Scope, run_record, setting
from official.utils.flags.fields import Beta, Fraction, Path, free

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


@dataclass(frozen=True, kw_only=True)
class BertSettings(RunSettings):
    """The settings that all of BERT's mains have."""

    help_topic: ClassVar[str] = "BERT's input and optimizer"
    actions: ClassVar[tuple[str, ...]] = ("do_train", "do_eval")
    """At least one of these must be asked for."""
    common_flags: ClassVar[tuple[str, ...]] = (
        *("task_name", "data_dir", "train_file", "predict_file", "input_file", "eval_file"),
        *("pretrained_model_checkpoint_path", "model_dir", "do_train", "do_eval", "do_predict"),
        *("num_gpus", "batch_size", "learning_rate", "train_epochs", "max_seq_length"),
    )

    model_dir: Path = free(
        "runs/bert",
        "The folder for checkpoints, logs and the export. Rerunning on it resumes the run.",
        "output_dir",
        "md",
    )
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
    bert_config: BertConfig | None = setting(
        None, "The sizes and the dropout rates of the encoder.", scope=Scope.MODEL, flag=False
    )
    do_train: bool = free(False, "Train the model.")
    do_eval: bool = free(False, "Evaluate the model, during training and after it.")
    max_seq_length: Annotated[int, Field(ge=5)] = setting(
        128, "Give the model sequences of at most this many tokens, its special tokens included."
    )
    length_buckets: Annotated[int, Field(ge=1, le=16)] = setting(
        8,
        "Pad each batch to one of this many lengths. With 1, which a TPU needs, all have "
        "max_seq_length.",
    )
    eval_batch_size: PositiveInt = free(8, "The number of examples in one step of evaluation.")
    train_epochs: PositiveInt | PositiveFloat = free(
        3,
        "Train for this many passes over the data. The learning-rate schedule stretches to fit.",
        "num_train_epochs",
        "te",
    )
    train_steps: PositiveInt | None = free(
        None, "Train for this many steps, in place of train_epochs.", "num_train_steps"
    )
    optimizer: Literal["adamw", "lamb"] = setting("adamw", "The optimizer: adamw or lamb.")
    learning_rate: PositiveFloat = setting(
        5e-5, "The peak learning rate. The rate rises to it linearly, and then falls to zero."
    )
    warmup_proportion: Fraction = setting(
        0.1, "Raise the learning rate over this fraction of the run."
    )
    num_warmup_steps: NonNegativeInt | None = setting(
        None, "Raise the learning rate over this many steps, in place of warmup_proportion."
    )
    weight_decay: NonNegativeFloat = setting(
        0.01, "The rate of weight decay, for all weights but biases and layer norms."
    )
    beta_1: Beta = setting(0.9, "The decay of the optimizer's running mean of the gradient.")
    beta_2: Beta = setting(
        0.999, "The decay of the optimizer's running mean of the squared gradient."
    )
    epsilon: PositiveFloat = setting(
        1e-6,
        "The optimizer adds this to the root of the mean squared gradient before it divides by "
        "that.",
    )
    tpu: str | None = free(
        None,
        "Train on the TPU with this name or address. On a TPU VM, give local.",
        "tpu_name",
        "master",
    )
    num_tpu_cores: PositiveInt = free(
        8, "Every core of a TPU is used, so only the default is accepted."
    )

    def validate(self) -> None:
        super().validate()
        if self.num_tpu_cores != 8:
            raise InputError("num_tpu_cores is not accepted: every core of the TPU is used")
        if self.tpu and self.length_buckets > 1:
            object.__setattr__(self, "length_buckets", 1)
        self.require_effect_if_given(
            warmup_proportion=(self.num_warmup_steps is None, "--num_warmup_steps None")
        )
        positions = self.bert_config.max_length if self.bert_config else math.inf
        # A model_fn that is called by itself has only the length of its features.
        reads_texts = "max_seq_length" in self.given or any(self[each] for each in self.actions)
        if reads_texts and self.max_seq_length > positions:
            raise InputError(
                f"max_seq_length is {self.max_seq_length}, but the model has only {positions} "
                "positions"
            )

    @property
    def init_checkpoint(self) -> str | None:
        return self.pretrained_model_checkpoint_path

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
        if self.num_warmup_steps is None:
            return int(self.total_steps * self.warmup_proportion)
        return self.num_warmup_steps

    @property
    def warmup_start(self) -> int:
        """The step at which the warm-up's rate would be zero."""
        return 0

    def _batches_in(self, epochs: float) -> float:
        return (self.num_train_examples or self.batch_size) / self.batch_size * epochs


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings(BertSettings):
    """Adds prediction, which the classifier and SQuAD have and pretraining lacks."""

    help_topic: ClassVar[str] = "Prediction"
    actions: ClassVar[tuple[str, ...]] = ("do_train", "do_eval", "do_predict")

    main_only: ClassVar[tuple[str, ...]] = (*RunSettings.main_only, "do_predict")

    do_predict: bool = free(False, "Write the model's predictions for the test data to model_dir.")
    predict_batch_size: PositiveInt = free(8, "The number of examples in one step of prediction.")
    text_signature: bool = free(
        True,
        "If the extra `text` is installed, give the export a signature that takes strings. "
        "Whatever loads that export then needs tensorflow-text too.",
    )


def implied(settings: BertSettings) -> Mapping[str, Any]:
    """Derives `eval_only` from the do_ flags, and `do_eval` from settings that need a score."""
    asked = [name for name in settings.actions if getattr(settings, name)]
    if not (asked or settings.eval_only):
        raise InputError(f"give at least one of --{', --'.join(settings.actions)}")
    if settings.clean and not settings.do_train:
        raise InputError("clean needs do_train: it would remove the checkpoint that is to be used")
    source = settings.init_checkpoint and run_record.folder_of(settings.init_checkpoint)
    if settings.clean and source and os.path.abspath(source) == os.path.abspath(settings.model_dir):
        raise InputError("clean would remove init_checkpoint; use another output_dir")
    watched = settings.stop_threshold is not None or settings.patience or settings.mlperf_log
    return {"eval_only": not settings.do_train, "do_eval": bool(settings.eval_only or watched)}
