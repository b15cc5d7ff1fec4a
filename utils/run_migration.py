"""Brings the record of a run folder from format 1 to format 2. Their other files are alike.

Nothing else in the package knows about format 1.
"""

from typing import Any

from official.utils import files

MAINS = {
    "official.resnet.imagenet_main": {"image_size", "resnet_size"},
    "official.resnet.cifar10_main": {"CIFAR-10", "resnet_size"},
    "official.resnet.digits_main": {"digits"},
    "official.mnist.mnist_main": {"MNIST", "model"},
    "official.bert.run_classifier": {"bert_config", "task_name"},
    "official.bert.run_squad": {"bert_config", "doc_stride"},
    "official.bert.run_pretraining": {"bert_config", "max_predictions_per_seq"},
    "official.qanet.qanet_main": {"char_dim", "max_question_length"},
    "official.gan.dcgan_main": {"noise_dim"},
}
"""The mains that wrote format 1, each with the names of the settings or the dataset that it had."""

_BEFORE_THEY_EXISTED: dict[str | None, dict[str, Any]] = {
    "official.resnet.imagenet_main": {"fit_head": False, "across_epochs": False},
    "official.resnet.cifar10_main": {
        "bn_recompute_examples": 0,
        "freeze_batch_norm": False,
        "keep_best": False,
    },
    "official.qanet.qanet_main": {"warmup": "log"},
}
"""What early runs did, where a later setting chooses something else by default."""


def from_format_1(record: dict[str, Any], folder: str) -> dict[str, Any]:
    """Format 1 names no recipe, and does not say which settings were given: none counts as such."""
    marks = {*record["settings"], record.get("dataset")}
    recipe = next((name for name, own in MAINS.items() if own <= marks), None)
    settings = _BEFORE_THEY_EXISTED.get(recipe, {}) | record["settings"]
    if recipe == "official.resnet.cifar10_main" and settings.get("recipe") == "fast94":
        settings["recipe"] = "fast93"
    return record | {
        "recipe": recipe,
        "version": None,
        "dataset": record.get("dataset", ""),
        "settings": settings,
        "defaults": {name: settings[name] for name in settings.keys() & {"train_epochs"}},
        "data": _sizes_of_data(settings, folder) | record.get("data", {}),
    }


def _sizes_of_data(settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """Early runs took no fingerprints, so their data is known by its size alone."""
    path, unknown = files.join(folder, "evaluations.json"), {"origin": "its data", "digest": ""}
    found = {"train": unknown | {"examples": settings.get("num_train_examples")}}
    match files.read_json(path) if files.exists(path) else None:
        case [*_, {"eval_examples": count}]:
            whole = None if settings.get("max_eval_steps") else count
            found["evaluation"] = unknown | {"examples": whole}
    return {} if settings.get("eval_only") else found
