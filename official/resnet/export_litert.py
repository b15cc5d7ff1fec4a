"""Exports a trained ResNet for LiteRT, in int8 and in float32, and measures both files.

    python -m official.resnet.export_litert RUN_DIR [--data_dir DIR] [--output_dir OUT]

Training images give the int8 ranges that the run has not learned. Accuracy is on the whole
evaluation set, and both it and the latency come from the LiteRT interpreter.
"""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from official import _arguments
from official.resnet.compression import pruning, quantization, sources
from official.resnet.compression.trained import TrainedResNet
from official.utils import Experiment, InputContext, InputError, files, shipped_weights, user_output
from official.utils.data.input_fn import without_autotuner
from official.utils.export import litert
from official.utils.logs import console
from official.utils.run.records.run_folder import RunFolder

_log = logging.getLogger("official.resnet.export_litert")

CALIBRATION_IMAGES = 256
FOLDER, REPORT = "litert", "litert.json"


def export(
    run_dir: str,
    data_dir: str | None = None,
    output_dir: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes model_int8.tflite, model_float32.tflite and the report that it returns."""
    litert.runtime()
    trained = TrainedResNet(run_dir)
    size = trained.classifier.input_size
    if shipped_weights.is_shipped(run_dir) and not output_dir:
        raise InputError(f"{run_dir} is part of the package, so give --output_dir")
    folder = output_dir or trained.run.file(FOLDER)
    names = {"report": REPORT} | {kind: f"model_{kind}.tflite" for kind in ("float32", "int8")}
    paths = {kind: files.join(folder, name) for kind, name in names.items()}
    is_own = user_output.beside(paths["report"], r'\{\s*"quantization_aware"')
    outputs = {
        k: user_output.Output(path, is_own, overwrite) for k, path in paths.items() if output_dir
    }
    experiment, (network, aware) = _data_of(trained, data_dir), _networks(trained)
    assert experiment.train_input_fn and experiment.eval_input_fn
    examples = experiment.train_input_fn(context=InputContext()).unbatch().take(CALIBRATION_IMAGES)
    calibration = np.array([image for image, _ in without_autotuner(examples)], np.float32)
    contents = {
        "float32": litert.convert(network, size),
        "int8": litert.convert(aware or network, size, calibration),
    }
    _log.info("Evaluating both files on %d images", experiment.eval_examples)
    runners = [litert.Runner(content) for content in contents.values()]
    scores = [each.evaluate(without_autotuner(experiment.eval_input_fn())) for each in runners]
    serving_fn = experiment.model_fn.serving_fn
    report: dict[str, Any] = {
        "quantization_aware": bool(aware),
        "data": str(experiment.eval_data),
        "labels": trained.classifier.label_names,
        "preprocessing": dict(serving_fn(experiment.params).description) if serving_fn else {},
        **pruning.cost(network, size),
    }
    for kind, score, latency in zip(contents, scores, litert.latencies_ms(runners), strict=True):
        report[kind] = score | {"bytes": len(contents[kind]), "latency_ms": latency}
        _log.info(
            "%s: %s bytes, accuracy %.4f, %.3f ms for an image on one thread",
            *(paths[kind], f"{len(contents[kind]):,}", score["accuracy"], latency),
        )
    if report["int8"]["latency_ms"] > report["float32"]["latency_ms"]:
        _log.warning(
            "int8 is smaller but slower than float32 on this processor; measure both on the device "
            "that will run them"
        )
    contents["report"] = (files.to_json(report, indent=2) + "\n").encode()
    for kind, output in outputs.items():
        output.write(contents[kind])
    if not output_dir:  # In the run folder they are outputs, which go when training goes on.
        listed = {f"{FOLDER}/{name}": contents[kind] for kind, name in names.items()}
        RunFolder(trained.run.path).write_outputs(listed)
    return report


def _data_of(trained: TrainedResNet, data_dir: str | None) -> Experiment:
    """The run's images, preprocessed as it had them, but without mixup."""
    run, cls = trained.run, trained.recipe.settings
    if trained.classifier.task.multi_label:
        raise InputError(f"{run.path} gives several labels; use `python -m official export`")
    names = {"data_dir", "labels_file", *cls.input_settings} - {"mix_up", "mx_mode"}
    given = {name: value for name, value in run.settings.items() if name in names}
    given |= {"data_dir": data_dir, "use_synthetic_data": False} if data_dir else {}
    # The run's folder has the record of any images that it held out.
    settings = cls.create(given).settled(model_dir=run.path, batch_size=1, eval_batch_size=32)
    experiment = trained.recipe.plan(settings)
    if settings.use_synthetic_data:
        _log.warning("the data is synthetic: only the sizes and latencies mean anything")
    sources.require_same_data(trained.classifier, experiment.params, f"RUN_DIR {run.path}")
    return experiment


def _networks(trained: TrainedResNet) -> tuple[keras.Model, keras.Model | None]:
    """The float network, and the quantized one if the run trained that."""
    weights, stored = sources.of_network(trained.run.weights()), trained.run.settings
    network = trained.network(weights)
    if not stored.get("enable_quantize"):
        return network, None
    aware = quantization.quantized(network, stored["q_bits"])
    aware.set_weights([weights[each.path] for each in aware.weights])
    return network, quantization.frozen(aware)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m official.resnet.export_litert",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run_dir")
    parser.add_argument("--data_dir", help="the run's by default")
    parser.add_argument("--output_dir", help="RUN_DIR/litert by default")
    parser.add_argument("--overwrite", action="store_true", help=_arguments.OVERWRITE_HELP)
    with console.program():
        export(**vars(parser.parse_args(arguments)))


if __name__ == "__main__":
    main()
