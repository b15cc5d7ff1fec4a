"""The settings of run_pretraining."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import NonPositiveInt, PositiveInt

from official.bert import mlperf_rules, pretrained
from official.bert.settings import BertSettings, implied
from official.utils import RunSettings, setting
from official.utils.flags.fields import Path, Paths, free

_FEWEST_STEPS_BETWEEN_EVALS = 1000


@dataclass(frozen=True, kw_only=True)
class PretrainingSettings(BertSettings):
    """The settings of run_pretraining."""

    help_topic: ClassVar[str] = "Pretraining records"
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"mlperf": mlperf_rules.RECIPE}
    refused: ClassVar[Mapping[str, str]] = {**RunSettings.refused, "data_dir": "give input_file"}
    data_paths: ClassVar[tuple[str, ...]] = ("input_file", "eval_file")

    input_file: Paths = free(
        (), "Train on these record files or file patterns, separated by commas."
    )
    eval_file: Paths = free(
        (), "Evaluate on these held-out record files. Unset: 100 batches of input_file."
    )
    max_predictions_per_seq: PositiveInt = setting(
        20,
        "The most masked tokens in a sequence. It must be the number that the records were "
        "written with.",
    )
    start_warmup_step: NonPositiveInt = setting(
        0, "Count the warm-up from this step, so that a negative one starts training part-way up."
    )
    model_dir: Path = "runs/bert_pretraining"
    train_steps: PositiveInt | None = 100_000

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """The initial model brings its architecture, and MLPerf's batch its hyperparameters."""
        trains_mlperf = self.recipe == "mlperf" and not self.eval_only
        tuned = mlperf_rules.at_reference_point(self) if trains_mlperf else {}
        return {**tuned, **pretrained.implied(self, in_model_dir=in_model_dir)}

    @property
    def warmup_start(self) -> int:
        return self.start_warmup_step

    @property
    def steps_between_evals(self) -> int:
        """Unless asked for, the short epochs of a small text do not each cost a checkpoint."""
        is_asked = self.steps_per_eval or self.epochs_between_evals != 1
        return max(super().steps_between_evals, 1 if is_asked else _FEWEST_STEPS_BETWEEN_EVALS)


def implied_for_pretraining(settings: PretrainingSettings) -> Mapping[str, Any]:
    """A named recipe trains, unless it is only asked to evaluate."""
    do_train = settings.do_train or bool(
        settings.recipe and not (settings.do_eval or settings.eval_only)
    )
    values = {**implied(settings.replace(do_train=do_train)), "do_train": do_train}
    return values | ({"do_eval": True} if settings.eval_file else {})
