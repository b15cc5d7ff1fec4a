"""MLPerf Training's ResNet-50 benchmark, as of ruleset 4.0.0, the last that had it.

The recipe `mlperf` fills each epoch's last batch from the next epoch. It infers from a reference
point's epochs whether its decay includes the warm-up, and trains one evaluation past the decay. It
sets --gradient_accumulation_steps to batch size / (replicas x the point's `model_bn_span`), if that
is whole.

Beside the compliance checker's rules, a closed run must keep the evaluation interval, SGD's warm-up
of whole epochs, and the momentum of 0.9, which is free for LARS from a batch of 32,768.
"""

from typing import Any

from official.resnet.classifier import optimization
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet.preprocessing import CHANNEL_MEANS
from official.utils.mlperf import rules
from official.utils.mlperf.log import Benchmark
from official.utils.training.devices import strategy

NAME, TARGET = "resnet", 0.759
_FREE_MOMENTUM_FROM_BATCH, _TRAINING_IMAGES = 32_768, 1_281_167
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
    "num_train_examples": _TRAINING_IMAGES,
    "across_epochs": True,
    "bn_momentum": 0.9,
    "bn_recompute_examples": 0,
    "pixel_mean": CHANNEL_MEANS,
    "pixel_std": (1.0, 1.0, 1.0),
    "framing": "centre",
    "crop_area": (0.05, 1.0),
    "mirror": True,
    "optimizer": "sgd",
    "layer_decay": 1.0,
    "class_balance": "none",
    "multi_label": False,
}


def at_reference_point(settings: ResNetSettings) -> dict[str, Any]:
    """The settings with which the reference converged at this batch size. It used LARS."""
    values: dict[str, Any] = {"across_epochs": True}
    if "enable_lars" in settings.given and not settings.enable_lars:
        return values
    if not (row := rules.reference_hyperparameters(NAME, settings.batch_size)):
        return values
    values |= {
        "enable_lars": True,
        "learn_rate": row["opt_base_learning_rate"],
        "warmup_epochs": None
        if settings.warm_up is False
        else row["opt_learning_rate_warmup_epochs"],
        "momentum": row["opt_momentum"],
        "weight_decay": row["opt_weight_decay"],
    }
    if not settings.given & {"train_epochs", "train_steps"}:
        tuned = settings.settled(**{k: v for k, v in values.items() if k not in settings.given})
        end = row["opt_learning_rate_decay_steps"]
        end += 0 if _counts_warmup_as_decay(tuned) else optimization.warmup_steps(tuned)
        # Some of the reference's runs reach the target only after their schedule has ended.
        values |= {
            "decay_end_step": end,
            "train_steps": tuned.next_evaluation(end + tuned.steps_between_evals - 1),
        }
    # Batch norm spans one accumulated part of a replica's batch, or of all if it is synchronized.
    replicas = 1 if settings.sync_batch_norm else strategy.count_replicas(settings)
    if replicas and settings.batch_size % (row["model_bn_span"] * replicas) == 0:
        values["gradient_accumulation_steps"] = settings.batch_size // (
            row["model_bn_span"] * replicas
        )
    return values


def _counts_warmup_as_decay(params: ResNetSettings) -> bool:
    """Whether the decay steps of the point at this batch size count from step 0.

    The points do not say. Those whose runs went on far past their decay steps cannot have.
    """
    point = rules.reference_points(NAME).get(params.batch_size)
    steps = point.hyperparameters["opt_learning_rate_decay_steps"] if point else 0
    return bool(point and steps * params.batch_size >= 0.98 * point.epochs * _TRAINING_IMAGES)


def benchmark(params: ResNetSettings) -> Benchmark:
    values = params.as_dict() | {"schedule_name": params.optimization.schedule_name}
    deviations = [
        f"{name} is {value}, not {_FIXED[name]}"
        for name, value in values.items()
        if value != _FIXED.get(name, value)
    ]
    if params.compression.is_on:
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
    if params.optimization.schedule_name == "polynomial":
        values["end_learning_rate"] = params.end_learning_rate
        values["learning_rate_decay_poly_power"] = optimization.POLYNOMIAL_POWER
        start = 0 if params.decay_end_step and _counts_warmup_as_decay(params) else warmup
        values["learning_rate_decay_steps"] = (params.decay_end_step or params.total_steps) - start
    if params.optimizer == "adamw":
        name = "adamw"
        del values["momentum"]
    keys = {"opt_name": name} | {f"{name}_opt_{key}": value for key, value in values.items()}
    if params.enable_lars:
        keys |= {"lars_opt_learning_rate_warmup_epochs": warmup_epochs, "lars_epsilon": 0}
    else:
        keys["opt_learning_rate_warmup_epochs"] = warmup_epochs
    parts = params.gradient_accumulation_steps * (1 if params.sync_batch_norm else replicas)
    return keys | {"model_bn_span": params.batch_size // parts}
