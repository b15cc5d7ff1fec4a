"""MLPerf Training's ResNet-50 benchmark, as of ruleset 4.0.0, the last that had it."""

from typing import Any

from official.resnet import optimization
from official.resnet.settings import ResNetSettings
from official.utils.mlperf import rules
from official.utils.mlperf.log import Benchmark
from official.utils.training import strategy

NAME, TARGET = "resnet", 0.759
_FREE_MOMENTUM_FROM_BATCH = 32_768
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


def at_reference_point(settings: ResNetSettings) -> dict[str, Any]:
    """The settings with which the reference converged at this batch size. It used LARS."""
    if "enable_lars" in settings.given and not settings.enable_lars:
        return {}
    if not (row := rules.reference_hyperparameters(NAME, settings.batch_size)):
        return {}
    values = {
        "enable_lars": True,
        "learn_rate": row["opt_base_learning_rate"],
        "warmup_epochs": row["opt_learning_rate_warmup_epochs"],
        "momentum": row["opt_momentum"],
        "weight_decay": row["opt_weight_decay"],
    }
    if "train_epochs" not in settings.given:
        is_given = "warmup_epochs" in settings.given
        warmup = optimization.warmup_steps(settings if is_given else settings.settled(**values))
        values["train_steps"] = warmup + row["opt_learning_rate_decay_steps"]
    # Batch norm spans one accumulated part of a replica's batch, or of all if it is synchronized.
    replicas = 1 if settings.sync_batch_norm else strategy.count_replicas(settings)
    if replicas and settings.batch_size % (row["model_bn_span"] * replicas) == 0:
        values["gradient_accumulation_steps"] = settings.batch_size // (
            row["model_bn_span"] * replicas
        )
    return values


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
    has_free_momentum = params.enable_lars and params.batch_size >= _FREE_MOMENTUM_FROM_BATCH
    if params.momentum != 0.9 and not has_free_momentum:
        deviations.append(f"momentum is {params.momentum}, not 0.9")
    if params.mlperf_division == "closed":
        logged = _hyperparameters(params, 1)
        if (epochs := logged.get("opt_learning_rate_warmup_epochs", 0)) % 1:
            deviations.append(f"SGD warms up for {epochs:g} epochs, which is no whole number")
        deviations += rules.closed_division_faults(NAME, params.batch_size, logged)
    return Benchmark(
        name=NAME,
        target=TARGET,
        eval_examples=50_000,
        hyperparameters=lambda replicas: _hyperparameters(params, replicas),
        deviations=deviations,
    )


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
