"""The settings that the driver reads. Every recipe's settings extend `RunSettings`."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from official.utils.errors import InputError
from official.utils.flags.fields import Path, Seed, Weights, free, group, setting
from official.utils.flags.run_groups import Computation, Devices, Inspection, Logs, Saving
from official.utils.flags.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """The settings that every recipe has. A recipe's own class extends this one."""

    help_topic: ClassVar[str] = "Folders, data, length and evaluation"
    common_flags: ClassVar[tuple[str, ...]] = (
        *("data_dir", "model_dir", "recipe", "num_gpus", "batch_size", "train_epochs", "dtype"),
        *("pretrained_model_checkpoint_path", "stop_threshold", "eval_only", "seed", "clean"),
    )
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir",)
    """The settings that say where the data is."""
    source_paths: ClassVar[tuple[str, ...]] = ("pretrained_model_checkpoint_path",)
    input_settings: ClassVar[tuple[str, ...]] = ("use_synthetic_data",)
    main_only: ClassVar[tuple[str, ...]] = (
        *("clean", "export", "export_dir", "stop_threshold", "patience", "allow_changed_data"),
        *("epochs_between_evals", "eval_offset_epochs", "steps_per_eval", "keep_best"),
    )

    devices = group(Devices)
    computation = group(Computation)
    saving = group(Saving)
    logs = group(Logs)
    inspection = group(Inspection)

    recipe: str | None = free(None, "Start from this named set of defaults.")
    model_dir: Path = free(
        "runs/model",
        "The folder for checkpoints, logs and the export. Rerunning on it resumes the run.",
        "md",
    )
    clean: bool = free(False, "Start afresh, by removing what an earlier run wrote to model_dir.")
    export: bool = free(True, "End by writing a SavedModel. --noexport saves that time.")
    export_dir: Path | None = free(
        None, "Also copy the SavedModel to a new numbered folder in this one.", "ed"
    )
    data_dir: Path | None = free(None, "The folder that holds the data.", "dd")
    allow_changed_data: bool = free(
        False,
        "Go on although the run's data is no longer the same. A run that fits its head or keeps "
        "its best weights then starts again, with the same examples held out.",
    )
    use_synthetic_data: bool = setting(
        False, "Train on random data instead of reading any, to measure speed.", "synth"
    )
    seed: Seed = setting(
        0, "The seed of the initial weights, the data order, augmentation and dropout."
    )
    batch_size: PositiveInt = setting(
        32,
        "The number of examples in one training step, over all replicas together.",
        "bs",
        "train_batch_size",
    )
    train_epochs: PositiveInt | PositiveFloat = free(
        1,
        "Train for this many passes over the data. The learning-rate schedule stretches to fit.",
        "te",
    )
    train_steps: PositiveInt | None = free(
        None, "Train for this many steps, in place of train_epochs."
    )
    max_train_steps: PositiveInt | None = free(
        None, "Stop at this step, without changing the learning-rate schedule.", "mts"
    )
    epochs_between_evals: PositiveInt | PositiveFloat = free(
        1, "Evaluate once in this many epochs.", "ebe"
    )
    eval_offset_epochs: NonNegativeFloat = free(
        0.0, "Shift the evaluations later by this many epochs."
    )
    steps_per_eval: PositiveInt | None = free(
        None, "Evaluate once in this many steps, in place of epochs_between_evals."
    )
    max_eval_steps: PositiveInt | None = free(None, "Evaluate on at most this many batches.")
    eval_only: bool = free(
        False,
        "Train nothing. Evaluate and export the run's last weights, or its best after patience or "
        "with keep_best.",
    )
    stop_threshold: float | None = free(
        None, "Stop once an evaluation's score reaches this. Accuracies are fractions.", "st"
    )
    patience: PositiveInt | None = free(
        None, "Stop after this many evaluations without a new best score."
    )
    keep_best: bool = setting(
        False, "Evaluate the initial weights too, and export the best weights instead of the last."
    )
    pretrained_model_checkpoint_path: Weights | None = free(
        None,
        "Start from the weights of this run folder, checkpoint or zoo: name. A classifier's last "
        "layer starts afresh.",
        "pmcp",
    )
    num_train_examples: PositiveInt | None = setting(
        None, "The number of examples in one epoch.", flag=False
    )

    def validate(self) -> None:
        super().validate()
        if self.clean and self.eval_only:
            raise InputError("clean would remove the checkpoint that eval_only is to evaluate")
        self.require_effect(export_dir=(self.export, "--export"))
        self.require_effect_if_given(
            train_epochs=(not self.train_steps, "--train_steps None"),
            epochs_between_evals=(not self.steps_per_eval, "--steps_per_eval None"),
        )

    def data_origin(self, path: str | None) -> str:
        """What messages call the data that was read from `path`, or downloaded if that is None."""
        return "synthetic data" if self.use_synthetic_data else path or "TensorFlow Datasets"

    @property
    def eval_batch(self) -> int:
        """The number of examples in one step of evaluation."""
        return self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        """The number of whole batches in the training data. A last, partial one is left out."""
        if self.num_train_examples is None:
            raise InputError("num_train_examples is needed to count in epochs")
        return max(1, self.num_train_examples // self.batch_size)

    @property
    def total_steps(self) -> int:
        """The run's length in steps, which the learning-rate schedule follows."""
        return self.train_steps or self._in_steps(self.train_epochs)

    @property
    def last_step(self) -> int:
        """The step at which the run ends: `total_steps`, unless `max_train_steps` is less."""
        return min(self.total_steps, self.max_train_steps or self.total_steps)

    @property
    def steps_between_evals(self) -> int:
        """The number of steps from one scheduled evaluation to the next."""
        return self.steps_per_eval or self._in_steps(self.epochs_between_evals)

    def next_evaluation(self, step: int) -> int:
        """The first step after `step` at which the cadence calls for an evaluation."""
        offset = self._in_steps(self.eval_offset_epochs) if self.eval_offset_epochs else 0
        return step + 1 + (offset - step - 1) % self.steps_between_evals

    def evaluates_at(self, step: int) -> bool:
        return step > 0 and self.next_evaluation(step - 1) == step

    def _in_steps(self, epochs: float) -> int:
        return max(1, round(epochs * self.steps_per_epoch))
