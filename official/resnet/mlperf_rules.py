"""MLPerf Training's ResNet-50 benchmark, as of ruleset 4.0.0, the last that had it."""

import math
from typing import Any

from official.resnet import optimization
from official.resnet.settings import ResNetSettings
from official.utils.mlperf.log import Benchmark

TARGET = 0.759
RECIPE = {
    "mlperf_division": "closed",
    "resnet_size": 50,
    "resnet_version": 1,
    "batch_size": 256,
    "lr_schedule": "polynomial",
    "label_smoothing": 0.1,
    "bn_momentum": 0.9,
    "stop_threshold": TARGET,
    "epochs_between_evals": 4,
    "eval_offset_epochs": 2,
}
_FIXED = {
    "resnet_size": 50,
    "network": "resnet",
    "resnet_version": 1,
    "resnet_d": False,
    "torch_layout": False,
    "image_size": 224,
    "crop_fraction": 0.875,
    "resize_method": "bilinear",
    "schedule_name": "polynomial",
    "end_learning_rate": 1e-4,
    "nesterov": False,
    "mix_up": False,
    "fine_tune": False,
    "ema_decay": None,
    "pretrained_model_checkpoint_path": None,
    "epochs_between_evals": 4,
    "steps_per_eval": None,
    "max_eval_steps": None,
    "num_train_examples": 1_281_167,
}


def benchmark(params: ResNetSettings) -> Benchmark:
    deviations = [
        f"{name} is {getattr(params, name, None)}, not {value}"
        for name, value in _FIXED.items()
        if getattr(params, name, None) != value
    ]
    if getattr(params, "compresses", False):
        deviations.append("the network is distilled, pruned or quantized")
    if params.label_smoothing not in (0, 0.1):
        deviations.append(f"label_smoothing is {params.label_smoothing}, not 0 or 0.1")
    if params.eval_offset_epochs not in range(4):
        deviations.append(f"eval_offset_epochs is {params.eval_offset_epochs}, not 0 to 3")
    if not (params.weight_decay and _is_whole(math.log2(params.weight_decay / 1e-4))):
        deviations.append(f"weight_decay is {params.weight_decay}, not 0.0001 times a power of 2")
    if not (params.enable_lars or _is_whole(optimization.peak_rate(params) / 0.001)):
        deviations.append("SGD's peak learning rate is no multiple of 0.001")
    return Benchmark(
        name="resnet",
        target=TARGET,
        eval_examples=50_000,
        hyperparameters=lambda replicas: _hyperparameters(params, replicas),
        deviations=deviations,
    )


def _is_whole(number: float) -> bool:
    return math.isclose(number, round(number), abs_tol=1e-6)


def _hyperparameters(params: ResNetSettings, replicas: int) -> dict[str, Any]:
    name, warmup = "lars" if params.enable_lars else "sgd", optimization.warmup_steps(params)
    warmup_epochs = warmup / params.steps_per_epoch
    values: dict[str, Any] = {
        "base_learning_rate": round(optimization.peak_rate(params), 12),
        "momentum": params.momentum,
        "weight_decay": params.weight_decay,
    }
    if params.schedule_name == "polynomial":
        values["end_learning_rate"] = params.end_learning_rate
        values["learning_rate_decay_poly_power"] = optimization.POLYNOMIAL_POWER
        values["learning_rate_decay_steps"] = params.total_steps - warmup
    keys = {"opt_name": name} | {f"{name}_opt_{key}": value for key, value in values.items()}
    if params.enable_lars:
        keys |= {"lars_opt_learning_rate_warmup_epochs": warmup_epochs, "lars_epsilon": 0}
    else:
        keys["opt_learning_rate_warmup_epochs"] = warmup_epochs
    parts = params.gradient_accumulation_steps * (1 if params.sync_batch_norm else replicas)
    return keys | {"model_bn_span": params.batch_size // parts}
