"""Converts an image classifier for LiteRT, and runs the result."""

import time
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError

_TIMED_RUNS = 200


def convert(
    model: keras.Model,
    calibration: np.ndarray | None = None,
) -> bytes:
    """Converts to float32, or wholly to int8 if there are preprocessed `calibration` images."""
    module = tf.Module()
    module.weights = [each.value for each in model.weights]
    function = tf.function(
        lambda images: {"probabilities": model(images, training=False)}, autograph=False
    )
    images = tf.TensorSpec([1, *model.input_shape[1:]], name="images")
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function(images)], module
    )
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image[None]] for image in calibration)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return bytes(converter.convert())


def runtime() -> Any:
    """Imports LiteRT's interpreter module, or says how to install it."""
    try:
        from ai_edge_litert import interpreter
    except ImportError:
        raise InputError(
            "this needs LiteRT: pip install '.[litert]' in the project's folder"
        ) from None
    return interpreter


class Runner:
    """Runs a converted model in the LiteRT interpreter, on one thread."""

    def __init__(self, content: bytes, *, xnnpack: bool = True) -> None:
        """Uses XNNPACK, as LiteRT does by default, or else the built-in kernels."""
        choices = runtime().OpResolverType
        kernels = choices.AUTO if xnnpack else choices.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._interpreter = runtime().Interpreter(
            model_content=content, num_threads=1, experimental_op_resolver_type=kernels
        )
        self._interpreter.allocate_tensors()
        (self._input,) = self._interpreter.get_input_details()
        (self._output,) = self._interpreter.get_output_details()

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Returns the probabilities for one preprocessed float image."""
        scale, zero = self._input["quantization"]
        values = np.clip(np.round(image / scale) + zero, -128, 127) if scale else image
        self._interpreter.set_tensor(
            self._input["index"], values[None].astype(self._input["dtype"])
        )
        self._interpreter.invoke()
        scale, zero = self._output["quantization"]
        values = self._interpreter.get_tensor(self._output["index"])[0].astype(np.float32)
        return (values - zero) * (scale or 1)

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """With several labels for an image, it counts as right only if all of them are."""
        hits = [
            np.array_equal(self(image) > 0.5, label)
            if label.ndim
            else self(image).argmax() == label
            for images, labels in batches
            for image, label in zip(np.asarray(images), np.asarray(labels), strict=True)
        ]
        return {"accuracy": float(np.mean(hits)), "eval_examples": len(hits)}

    def seconds(self) -> float:
        """Times one more run on the last image."""
        start = time.perf_counter()
        self._interpreter.invoke()
        return time.perf_counter() - start


def latencies_ms(runners: list[Runner]) -> list[float]:
    """Returns each runner's median latency. They take turns, so that noise affects them alike."""
    rounds = [[each.seconds() for each in runners] for _ in range(_TIMED_RUNS)]
    return [float(each) for each in 1000 * np.median(rounds, axis=0)]
