"""The settings that BERT's recipes share, under the flag names of google-research/bert."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from official.models.bert import BertConfig
from official.utils import InputError, RunSettings, Scope, setting
from official.utils.flags.run_settings import free
from official.utils.flags.settings import Beta, Fraction, Path
from official.utils.run import run_folder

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
"""For `python -m official check`."""


@dataclass(frozen=True, kw_only=True)
class BertSettings(RunSettings):
    actions: ClassVar[tuple[str, ...]] = ("do_train", "do_eval")
    """At least one of these must be asked for."""

    model_dir: Path = free(
        "runs/bert", "The run folder. Rerunning on it resumes.", "output_dir", "md"
    )
    pretrained_model_checkpoint_path: Path | None = free(
        None,
        "First weights: a Hugging Face name or folder, an original checkpoint, or a run folder.",
        *("init_checkpoint", "pmcp"),
    )
    bert_config_file: Path | None = free(None, "The architecture. Unset: init_checkpoint's.")
    vocab_file: Path | None = free(None, "The WordPiece vocabulary. Unset: init_checkpoint's.")
    do_lower_case: bool | None = free(None, "Whether the model is uncased. Unset: as it says.")
    bert_config: BertConfig | None = setting(
        None, "The architecture.", scope=Scope.MODEL, flag=False
    )
    do_train: bool = free(False, "Train.")
    do_eval: bool = free(False, "Evaluate, during training and after it.")
    max_seq_length: Annotated[int, Field(ge=5)] = setting(128, "Tokens in a sequence, at most.")
    length_buckets: Annotated[int, Field(ge=1, le=16)] = setting(
        8, "Pad a batch to one of this many lengths. 1, which a TPU needs, is max_seq_length."
    )
    eval_batch_size: PositiveInt = free(8, "Examples in a step of evaluation.")
    train_epochs: PositiveInt | PositiveFloat = free(
        3, "The run's length, which the learning-rate schedule follows.", "num_train_epochs", "te"
    )
    train_steps: PositiveInt | None = free(
        None, "The length in steps; replaces train_epochs.", "num_train_steps"
    )
    optimizer: Literal["adamw", "lamb"] = setting("adamw", "adamw or lamb.")
    learning_rate: PositiveFloat = setting(5e-5, "The peak of the linear warm-up and decay.")
    warmup_proportion: Fraction = setting(0.1, "The share of the run that warms up.")
    num_warmup_steps: NonNegativeInt | None = setting(None, "Replaces warmup_proportion.")
    weight_decay: NonNegativeFloat = setting(0.01, "For all but biases and norms.")
    beta_1: Beta = setting(0.9, "The decay of the gradient's running mean.")
    beta_2: Beta = setting(0.999, "The decay of its running square.")
    epsilon: PositiveFloat = setting(1e-6, "Added to the root of that square.")
    tpu: str | None = free(None, "A TPU's name or address, or 'local'.", "tpu_name", "master")
    num_tpu_cores: PositiveInt = free(8, "Only its default is accepted: every core is used.")

    def validate(self) -> None:
        super().validate()
        if self.num_tpu_cores != 8:
            raise InputError("num_tpu_cores is not accepted: every core of the TPU is used")
        if self.tpu and self.length_buckets > 1:
            object.__setattr__(self, "length_buckets", 1)
        self.require_effect(
            warmup_proportion=(self.num_warmup_steps is None, "--num_warmup_steps None")
        )
        if self.bert_config and self.max_seq_length > self.bert_config.max_position_embeddings:
            raise InputError(
                f"max_seq_length is {self.max_seq_length}, but the model has only "
                f"{self.bert_config.max_position_embeddings} positions"
            )

    @property
    def init_checkpoint(self) -> str | None:
        return self.pretrained_model_checkpoint_path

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

    def _batches_in(self, epochs: float) -> float:
        return (self.num_train_examples or self.batch_size) / self.batch_size * epochs


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings(BertSettings):
    actions: ClassVar[tuple[str, ...]] = ("do_train", "do_eval", "do_predict")

    do_predict: bool = free(False, "Write predictions.")
    predict_batch_size: PositiveInt = free(8, "Examples in a step of prediction.")


def implied(settings: BertSettings) -> Mapping[str, Any]:
    """The original's do_ flags in the driver's terms, and the other way round."""
    asked = [name for name in settings.actions if getattr(settings, name)]
    if not (asked or settings.eval_only):
        raise InputError(f"give at least one of --{', --'.join(settings.actions)}")
    if settings.clean and not settings.do_train:
        raise InputError("clean needs do_train: it would remove the checkpoint that is to be used")
    source = settings.init_checkpoint and run_folder.folder_of(settings.init_checkpoint)
    if settings.clean and source and os.path.abspath(source) == os.path.abspath(settings.model_dir):
        raise InputError("clean would remove init_checkpoint; use another output_dir")
    watched = settings.stop_threshold is not None or settings.patience or settings.mlperf_log
    return {"eval_only": not settings.do_train, "do_eval": bool(settings.eval_only or watched)}
