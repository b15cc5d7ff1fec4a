"""Restores the names that TensorFlow has removed, but tensorflow-estimator and tf-slim use."""

import importlib
import importlib.abc
import sys
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops
from tensorflow.python.util import tf_export

_TPU_OPTIMIZERS = (
    *("Adagrad", "Adam", "Ftrl", "Momentum", "ProximalAdagrad", "RMSProp"),
    "StochasticGradientDescent",
)
_SUCCESSORS = {
    "tensorflow.examples": "tf.keras.datasets.mnist.load_data() for tutorials.mnist, whose "
    "read_data_sets also flattened the images and divided them by 255",
    "tensorflow.models": "the code in github.com/tensorflow/models",
    "tensorflow.python.estimator": "tf.estimator, or tensorflow_estimator.python.estimator",
}


class _RemovedModuleFinder(importlib.abc.MetaPathFinder):
    """Says what replaces a module. It is asked last, so only if nothing else has that module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if successor := _SUCCESSORS.get(name):
            message = f"{name} has been removed from TensorFlow. Use {successor}"
            raise ModuleNotFoundError(message, name=name)


def add_module(name: str, module: Any = None, **members: Any) -> Any:
    """Makes a module importable as `name`, and an attribute of its parent."""
    module = sys.modules[name] = module or ModuleType(name)
    vars(module).update(members)
    parent, _, leaf = name.rpartition(".")
    setattr(importlib.import_module(parent), leaf, module)
    return module


def restore() -> None:
    """Supplies what the two libraries import, and then `tf.estimator` itself."""
    sys.meta_path.append(_RemovedModuleFinder())
    tf_export.ESTIMATOR_API_NAME = "estimator"
    for table, end in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        names = (f"_estimator_api_{kind}{end}" for kind in ("names", "constants"))
        table["estimator"] = tf_export._Attributes(*names)
    add_module(
        "tensorflow.python.distribute.estimator_training",
        should_run_distribute_coordinator=lambda config: False,
        init_run_config=_init_run_config,
    )
    parameters = (f"{optimizer}Parameters" for optimizer in _TPU_OPTIMIZERS)
    add_module("tensorflow.python.tpu.tpu_embedding", **{n: type(n, (), {}) for n in parameters})
    add_module("tensorflow.python.tpu.tpu_embedding_gradient")
    add_module("tensorflow.python.tpu.session_support")

    ops.Tensor, control_flow_ops.cond = tf.Tensor, tf.compat.v1.cond
    old_layers = importlib.import_module("tf_keras.src.legacy_tf_layers")
    add_module("tf_keras.legacy_tf_layers", old_layers)

    for version, parents in (
        ("_v1", {"tensorflow.compat.v1": tf.compat.v1}),
        ("_v2", {"tensorflow": tf, "tensorflow.compat.v2": tf.compat.v2}),
    ):
        api = f"tensorflow_estimator.python.estimator.api.{version}.estimator"
        for name, parent in parents.items():
            # `tf.compat.v1` is another module object than `import tensorflow.compat.v1` gives.
            parent.estimator = add_module(f"{name}.estimator", importlib.import_module(api))


def _init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Sets up a RunConfig that has a strategy, which now works only on one machine."""
    if tf_config.get("cluster") or config._experimental_distribute:
        raise NotImplementedError(
            "official.legacy cannot run a distribution strategy on a cluster, since TensorFlow has "
            "removed its coordinator. Unset TF_CONFIG and experimental_distribute, or port the "
            "program as docs/porting.md shows"
        )
    config._init_distributed_setting_from_environment_var(tf_config)
