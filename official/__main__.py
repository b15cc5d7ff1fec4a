"""python -m official COMMAND [ARGUMENTS]"""

import argparse
import importlib
import sys

COMMANDS = {
    "benchmark": ("official.utils.benchmark.command", "run a task, and compare it with a baseline"),
    "check": ("official.utils.check.command", "verify a recipe at small size"),
    "convert": ("official.utils.data.datasets.convert", "write class folders as TFRecord shards"),
    "export": ("official.utils.commands.export", "write a SavedModel, Keras, LiteRT or ONNX model"),
    "inspect": ("official.utils.debug.command", "apply the rules to a run's saved tensors"),
    "legacy": ("official.legacy.command", "run an unchanged tf.estimator program"),
    "list": ("official.utils.commands.catalog", "show the recipes, networks and tested weights"),
    "mlperf": ("official.utils.mlperf.score", "repeat a run, and write and check a submission"),
    "predict": (
        "official.utils.commands.predict",
        "apply a run's model to images or texts, or write samples",
    ),
    "report": ("official.utils.report.command", "write one HTML page that compares runs"),
    "sagemaker": ("official.utils.sagemaker.command", "start training jobs on Amazon SageMaker"),
    "tune": ("official.utils.commands.tune", "search for a recipe's fastest settings"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m official",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {k:11}{about}" for k, (_, about) in COMMANDS.items()),
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see COMMAND --help")
    options = parser.parse_args(sys.argv[1:2])  # the rest goes on untouched, `--` included
    module = COMMANDS[options.command][0]  # imported only now, since it loads TensorFlow
    if options.command == "legacy":  # Its program has its own Keras, log and errors.
        try:
            command = importlib.import_module(module)
        except ImportError as error:
            parser.exit(2, f"error: {error}\n")
        return command.main(sys.argv[2:])
    command = importlib.import_module(module)
    with importlib.import_module("official.utils.logs.console").program():
        command.main(sys.argv[2:])


if __name__ == "__main__":
    main()
