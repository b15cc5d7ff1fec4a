"""What a recipe hands to the driver."""

from dataclasses import dataclass
from typing import Any

from official.utils.flags.run_settings import RunSettings
from official.utils.mlperf.log import Benchmark
from official.utils.training.feed import InputFn
from official.utils.training.model_fn import ModelFn
from official.utils.training.warm_start import WarmStart


@dataclass(frozen=True, kw_only=True)
class Experiment:
    model_fn: ModelFn
    params: RunSettings
    """The settings, completed with what the data says, such as num_train_examples."""
    train_input_fn: InputFn
    """If its dataset ends before the run does, it is called again."""
    eval_input_fn: InputFn
    dataset_name: str
    metric: str = "accuracy"
    """The score that stop_threshold, patience and the best checkpoint go by."""
    higher_is_better: bool = True
    warm_start: WarmStart | None = None
    """Unset: the run folder or checkpoint in pretrained_model_checkpoint_path, if any."""
    eval_examples: int | None = None
    """The size of the evaluation set, which `check` compares with what was counted."""
    raw_examples: Any = None
    """The first evaluation examples as a client would send them, which `check` sends."""
    mlperf: Benchmark | None = None
    """Unset: --mlperf_log names the benchmark after the dataset."""
