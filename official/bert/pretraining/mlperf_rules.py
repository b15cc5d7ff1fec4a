"""MLPerf Training's BERT benchmark, as of ruleset 5.0.0, the last that had it."""

import math
from typing import Any

from official.bert.settings import BertSettings
from official.utils.mlperf import rules
from official.utils.mlperf.log import Benchmark

NAME, TARGET = "bert", 0.72
_FIXED = {"optimizer": "lamb", "max_seq_length": 512, "max_predictions_per_seq": 76}
RECIPE = _FIXED | {
    "mlperf_division": "closed",
    "batch_size": 256,
    "learning_rate": 3.5e-4,
    "train_steps": 13_700,
    "num_warmup_steps": 0,
    "steps_per_eval": 586,  # 150,000 examples
    "stop_threshold": TARGET,
}
_LARGE = {
    "vocab_size": 30_522,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_LOGGED_AS = {
    "learning_rate": "opt_base_learning_rate",
    "epsilon": "opt_epsilon",
    "train_steps": "opt_learning_rate_training_steps",
    "num_warmup_steps": "num_warmup_steps",
    "start_warmup_step": "start_warmup_step",
    "beta_1": "opt_lamb_beta_1",
    "beta_2": "opt_lamb_beta_2",
    "weight_decay": "opt_lamb_weight_decay_rate",
}


def steps_between_evals(batch_size: int) -> int:
    """The rules put a twentieth of the examples that a run should need between evaluations."""
    examples = 0.05 * (230.23 * batch_size + 3_000_000) // 25_000 * 25_000
    return math.ceil(examples / batch_size)


def at_reference_point(settings: BertSettings) -> dict[str, Any]:
    """The cadence of evaluation, and the settings with which the reference converged, if it did."""
    row = rules.reference_hyperparameters(NAME, settings.batch_size)
    values = {name: row[key] for name, key in _LOGGED_AS.items() if row}
    return values | {"steps_per_eval": steps_between_evals(settings.batch_size)}


def benchmark(params: BertSettings) -> Benchmark:
    values = params.as_dict() | vars(params.bert_config)
    deviations = [
        f"{name} is {values[name]}, not {value}"
        for name, value in (_FIXED | _LARGE | {"ema_decay": None, "max_eval_steps": None}).items()
        if values[name] != value
    ]
    deviations += [
        f"no {name} is given"
        for name in ("init_checkpoint", "eval_file")
        if not getattr(params, name)
    ]
    steps = steps_between_evals(params.batch_size)
    if (params.next_evaluation(0), params.steps_between_evals) != (steps, steps):
        deviations.append(f"the evaluations are not at every {steps} steps")
    if params.mlperf_division == "closed":
        deviations += rules.closed_division_faults(
            NAME, params.batch_size, _hyperparameters(params)
        )
    return Benchmark(
        name=NAME,
        target=TARGET,
        eval_examples=10_000,
        hyperparameters=lambda replicas: _hyperparameters(params),
        deviations=deviations,
        counts_examples=True,
    )


def _hyperparameters(params: BertSettings) -> dict[str, Any]:
    lengths = {"train_steps": params.total_steps, "num_warmup_steps": params.warmup_steps}
    values, keys = params.as_dict() | lengths, _LOGGED_AS | {"epsilon": "opt_lamb_epsilon"}
    logged = {key.replace("lamb", params.optimizer): values[name] for name, key in keys.items()}
    warmup = {"opt_learning_rate_warmup_steps": params.warmup_steps}
    return {"opt_name": params.optimizer} | logged | warmup
