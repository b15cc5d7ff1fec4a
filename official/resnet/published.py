"""Opens an image model in the Hugging Face format as it is, with its own head or with none."""

from typing import Any

from official.resnet.classifier import hub
from official.resnet.imagenet_main import model_fn
from official.resnet.networks import NETWORK
from official.utils import EstimatorSpec, ModeKeys, Networks, hub_files
from official.utils.run.finished import FinishedModel


def open_model(source: str) -> FinishedModel:
    config = hub_files.read_json(source, "config.json")
    is_bare = str((config.get("architectures") or [""])[0]).endswith("Model")
    labels = () if is_bare else hub.label_names(source)
    given = {"pretrained_model_checkpoint_path": source, "eval_only": True, "label_names": labels}
    if labels and config.get("problem_type") == "multi_label_classification":
        given["multi_label"] = True
    params = model_fn.resolve(given)
    chosen = model_fn if labels else model_fn.wrap(_without_head)
    return FinishedModel(chosen, params, model_fn.initial_weights(params))


def _without_head(
    images: Any, labels: None, mode: ModeKeys, params: Any, networks: Networks
) -> EstimatorSpec:
    """A network for no classes gives what a head would read."""
    return EstimatorSpec(mode, {"features": networks[NETWORK](images, training=False)})
