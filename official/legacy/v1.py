"""Importing this module makes `import tensorflow` give the interface of 1.x, with `tf.contrib`.

Eager execution is then off in the whole process, so Keras 3 and our Estimator cannot run in it.
"""

import importlib.abc
import sys
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_slim

from official.legacy._removed import add_module

_CONTRIB = "tensorflow.contrib"
_SUCCESSORS = {
    "cluster_resolver": "tf.distribute.cluster_resolver, in a ported program; TPUs do not run here",
    "crf": "tfa.text.crf_log_likelihood and crf_decode of TensorFlow Addons, which is archived",
    "cudnn_rnn": "tf.keras.layers.LSTM or GRU",
    "data": "tf.data.experimental",
    "distribute": "tf.distribute, whose CrossDeviceOps include NcclAllReduce",
    "distributions": "the package tensorflow-probability",
    "eager": "tf.enable_eager_execution and tf.GradientTape",
    "estimator": "tf.estimator",
    "framework": "tf_slim, tf.nest or tf.train.init_from_checkpoint",
    "image": "tf.image or tf.keras.layers",
    "layers": "tf.layers, tf.feature_column or tf.keras.initializers",
    "learn": "tf.estimator",
    "lite": "tf.lite",
    "lookup": "tf.lookup.StaticHashTable or StaticVocabularyTable",
    "losses": "tf.losses",
    "metrics": "tf.metrics",
    "opt": "tf.train or tf.keras.optimizers.legacy",
    "predictor": "tf.saved_model.load_v2",
    "rnn": "tf.nn.rnn_cell",
    "seq2seq": "tfa.seq2seq of TensorFlow Addons, which is archived",
    "slim": "the package tf_slim, which is installed",
    "summary": "tf.compat.v2.summary",
    "tpu": "tf.estimator.tpu or tf.tpu",
    "training": "tf.estimator, and for HParams a dict or types.SimpleNamespace",
}
_ELSEWHERE = "what github.com/tensorflow/community lists in rfcs/20180907-contrib-sunset.md"


def _removal_message(name: str) -> str:
    """Says what replaces a name under `tensorflow.contrib`."""
    path = name.removeprefix(f"{_CONTRIB}.").split(".")
    places = {"tf_slim": tf_slim} if path[0] in ("layers", "framework") else {}
    places |= {
        "data": {"tf.data.experimental": v1.data.experimental, "tf.data": v1.data},
        "distribute": {"tf.distribute": v1.distribute},
        "tpu": {"tf.estimator.tpu": v1.estimator.tpu, "tf.tpu": v1.tpu},
    }.get(path[0], {})
    same = (f"{at}.{path[1]}" for at, place in places.items() if path[1:] and path[1] in dir(place))
    successor = next(same, _SUCCESSORS.get(path[0], _ELSEWHERE))
    return f"tf.contrib.{'.'.join(path)} has been removed from TensorFlow. Use {successor}"


def _no_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(_removal_message(f"{module}.{name}"))


class _RemovedContribFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(f"{_CONTRIB}."):
            raise ImportError(_removal_message(name), name=name)


def _members(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _add_contrib() -> None:
    """Adds the names that google-research/bert and the ResNet of tensorflow/models use."""
    for_tpus = "InputPipelineConfig RunConfig TPUConfig TPUEstimator TPUEstimatorSpec"
    modules = {
        "": {},
        ".cluster_resolver": {},
        ".data": _members(v1.data.experimental, "AUTOTUNE map_and_batch parallel_interleave"),
        ".data.python": {},
        ".data.python.ops": {},
        ".data.python.ops.threadpool": {},  # ResNet imports it, and uses it only if a flag asks
        ".distribute": _members(v1.distribute, "OneDeviceStrategy")
        | {"MirroredStrategy": _mirrored_strategy, "AllReduceCrossDeviceOps": _all_reduce}
        | {"AllReduceCrossTowerOps": _all_reduce},
        ".layers": _members(tf_slim, "layer_norm"),
        ".tpu": _members(v1.estimator.tpu, for_tpus) | _members(v1.tpu, "CrossShardOptimizer"),
    }
    for end, members in modules.items():
        name = _CONTRIB + end
        add_module(name, __path__=[], __getattr__=partial(_no_attribute, name), **members)
    v1.contrib = sys.modules[_CONTRIB]
    sys.meta_path.insert(0, _RemovedContribFinder())


def _mirrored_strategy(
    devices: Any = None,
    num_gpus: int | None = None,
    cross_device_ops: Any = None,
    cross_tower_ops: Any = None,
) -> Any:
    """Stands in for `tf.contrib.distribute.MirroredStrategy`, which took a number of GPUs."""
    if num_gpus is not None:
        devices = [f"/device:GPU:{number}" for number in range(num_gpus)] or ["/device:CPU:0"]
    return v1.distribute.MirroredStrategy(devices, cross_device_ops or cross_tower_ops)


def _all_reduce(all_reduce_alg: str = "nccl", num_packs: int = 1) -> Any:
    """Stands in for contrib's `AllReduceCrossDeviceOps`, which is now one class per algorithm."""
    classes = {"nccl": "NcclAllReduce", "hierarchical_copy": "HierarchicalCopyAllReduce"}
    return getattr(v1.distribute, classes[all_reduce_alg])(num_packs)


class _TensorFlow1(ModuleType):
    """Stands in for `tensorflow`. Libraries that are already loaded keep the real module."""

    def __getattr__(self, name: str) -> Any:
        return getattr(v1 if hasattr(v1, name) else tf, name)

    def __dir__(self) -> list[str]:
        return dir(v1)


v1.disable_v2_behavior()
sys.modules["tensorflow"] = _TensorFlow1("tensorflow")
vars(sys.modules["tensorflow"]).update(__path__=tf.__path__, __spec__=tf.__spec__, compat=tf.compat)
sys.modules["tensorflow.estimator"] = v1.estimator
_add_contrib()
