"""The settings of run_pretraining."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import PositiveInt

from official.bert import mlperf_rules
from official.bert.settings import BertSettings, implied
from official.utils import RunSettings, setting
from official.utils.flags.run_settings import free
from official.utils.flags.settings import Path, Paths

_EVALUATED_TRAINING_BATCHES = 100


@dataclass(frozen=True, kw_only=True)
class PretrainingSettings(BertSettings):
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"mlperf": mlperf_rules.RECIPE}
    refused: ClassVar[Mapping[str, str]] = {**RunSettings.refused, "data_dir": "give input_file"}
    data_paths: ClassVar[tuple[str, ...]] = ("input_file", "eval_file")

    input_file: Paths = free((), "Record files or patterns, with commas between them.")
    eval_file: Paths = free((), "Held-out records. Unset: 100 batches of input_file.")
    max_predictions_per_seq: PositiveInt = setting(20, "As the records were written.")
    model_dir: Path = "runs/bert_pretraining"
    train_steps: PositiveInt | None = 100_000


def implied_for_pretraining(settings: PretrainingSettings) -> Mapping[str, Any]:
    values = dict(implied(settings))
    if settings.eval_file:
        return values | {"do_eval": True}
    return values | ({"max_eval_steps": _EVALUATED_TRAINING_BATCHES} if settings.input_file else {})
