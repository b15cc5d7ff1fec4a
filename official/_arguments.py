"""The arguments of every command of `python -m official`. Nothing here loads TensorFlow.

So a command's --help, and its complaint about a mistyped flag, come at once. To add a command, give
it a line in COMMANDS and a function `_of_NAME`. Its module's docstring is its description, and its
`main(arguments)` starts with `parse`.
"""

import argparse
import ast
import os
import re
from collections.abc import Sequence
from pathlib import Path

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
        "apply a model to images or texts, or write samples",
    ),
    "report": ("official.utils.report.command", "write one HTML page that compares runs"),
    "sagemaker": ("official.utils.sagemaker.command", "start training jobs on Amazon SageMaker"),
    "sweep": ("official.utils.sweep.command", "run a grid of settings and seeds, and tabulate it"),
    "tune": ("official.utils.commands.tune", "search for a recipe's fastest settings"),
}
"""Each command's module, and what it does."""

_PACKAGE = Path(__file__).parent
BUILT_IN_TASKS = str(_PACKAGE / "utils" / "benchmark" / "tasks.cfg")
_RULES = (
    *("vanishing_gradient", "exploding_tensor", "loss_not_decreasing", "overfit", "dead_relu"),
    *("unchanged_tensor", "weight_update_ratio"),
)
SETTINGS_OF_CODE = ("network", "teacher_network")
"""The settings that may name the user's own code, which is never taken from a run folder."""
SAGEMAKER_IMAGE = "{account}.dkr.ecr.{region}.{domain}/reference-zoo:2.22-{device}-{py_version}"
OVERWRITE_HELP = "Replace the output even if it is not of the kind that this command writes."
_MAIN_HELP = "The module or .py file of the recipe that wrote the run, if that is your own."


Parser = argparse.ArgumentParser
Options = argparse.Namespace


def parse(command: str, arguments: Sequence[str]) -> Options:
    """Returns a command's options, or prints its help or a mistake and ends the process."""
    source = _PACKAGE.parent / f"{COMMANDS[command][0].replace('.', '/')}.py"
    about = ast.get_docstring(ast.parse(source.read_bytes()))
    parser = Parser(prog=f"python -m official {command}", description=about)
    return globals()[f"_of_{command}"](parser, arguments)


def _of_benchmark(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    built_in = ", ".join(re.findall(r"(?m)^\[(.+)\]", Path(BUILT_IN_TASKS).read_text()))
    add("--task-file", default=BUILT_IN_TASKS, help="An INI file of tasks. Default: built in.")
    add("--task-name", required=True, help=f"The task to run. Built in: {built_in}.")
    add("--num-gpus", type=int, help="Set the task's --gpus or --num_gpus to this.")
    add("--epochs", type=_number, help="Set the task's --epochs or --train_epochs to this.")
    add("--dtype", help="Set the task's --dtype to this.")
    add("--kvstore", help="Set the task's --kvstore to this.")
    add("--data-dir", help="Make an `official` main read this data, not synthetic data.")
    add("--framework", help="Put this name before each key of the result.")
    add("--metrics-suffix", help="Put this name after each key of the result.")
    add("--repeat", type=int, default=1, help="Run this many times; report the median and spread.")
    add("--time-limit", type=float, help="Fail a run that takes more than this many seconds.")
    add("--baseline", help="Compare with this earlier result file; exit with 1 on a regression.")
    add("--tolerance", type=float, help="Let any metric be worse by this fraction of its baseline.")
    add("--output", default="dlbenchmark_result.json", help="The result file. Logs go beside it.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("flags", nargs="*", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def _of_check(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    add("module", help="a module with a `recipe`, by name or as a .py file")
    add("flags", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


def _of_convert(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    add("source", help="A folder that holds train/, and val/ or validation/.")
    add("target", help="A folder for the shards alone.")
    add("--images_per_shard", type=int, default=1250, help="The shard size. Default: 1250.")
    add("--skip_unreadable_images", action="store_true", dest="skip_unreadable")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    return parser.parse_args(arguments)


def _of_export(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    add("model", help="A run folder, a zoo: name, or a Hugging Face name or folder.")
    add("--format", required=True, choices=["saved_model", "keras", "litert", "onnx"])
    add("--output", required=True, help="The file, or folder, to write.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("--int8", action="store_true", help="With litert: use 8-bit integers, and measure that.")
    add("--data_dir", help="With --int8: the images to calibrate and score on. Default: the run's.")
    add("--main", help=_MAIN_HELP)
    for name in SETTINGS_OF_CODE:
        add(f"--{name}", help=f"The run's --{name}, if that is MODULE:FUNCTION.")
    options = parser.parse_args(arguments)
    if options.int8 and options.format != "litert":
        parser.error("--int8 needs --format litert")
    if options.data_dir and not options.int8:
        parser.error("--data_dir has no effect without --int8")
    return options


def _of_inspect(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    add("debug_dir", help="A run's --debug_dir, or a hook's out_dir.")
    add(
        "--rules",
        default="all",
        help=f"Comma-separated rules to apply. Default: all of {', '.join(_RULES)}.",
    )
    return parser.parse_args(arguments)


def _of_legacy(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    parser.formatter_class, parser.allow_abbrev = argparse.RawDescriptionHelpFormatter, False
    add("--v1", action="store_true", help="The program is for TensorFlow 1.x.")
    add("-m", action="store_true", help="The program is a module, not a file.")
    add("program", help="The program to run. Its own arguments follow it.")
    end = next((n for n, x in enumerate(arguments, 1) if not x.startswith("-")), len(arguments))
    options = parser.parse_args(arguments[:end], argparse.Namespace(arguments=arguments[end:]))
    if not (options.m or os.path.exists(options.program)):
        parser.error(f"there is no file {options.program}")
    return options


def _of_list(parser: Parser, arguments: Sequence[str]) -> Options:
    return parser.parse_args(arguments)


def _of_mlperf(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add("--runs", type=int, default=5, help="Run this many seeds. ResNet needs 5, and BERT 10.")
    add("--first_seed", type=int, default=1, help="Seeds count up from this.")
    add("--output_dir", default="runs/mlperf", help="Write the runs, submission and score here.")
    add("--system_file", help="A YAML or JSON file that describes the system, such as its cooling.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("module", help="The main to run, such as official.resnet.imagenet_main.")
    add("flags", nargs=argparse.REMAINDER, help="Flags to pass to the module.")
    return parser.parse_args(arguments)


def _of_predict(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    add("run_dir", help="A run folder, a zoo: name, a Hugging Face name, or a SavedModel.")
    add("files", nargs="*", help="The files, folders or texts. Omit them for a generator.")
    add("--output", help="Write the results to this .csv, .tsv or .jsonl file.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("--min_probability", type=float, help="Drop each label that is less probable than this.")
    add("--top_k", type=int, help="Give this many classes for each input. Default: 1.")
    add("--embeddings", action="store_true", help="Also give each input's embedding.")
    add("--pair", "--context", help="The second text of a pair, or a question's passage.")
    add("--columns", help="The columns of a table that hold the texts or paths, as A or A,B.")
    add("--image_dir", help="The folder of the images that a table names, if that is unclear.")
    add("--json", action="store_true", help="Print every output of the model, as JSON lines.")
    add("--main", help=_MAIN_HELP)
    add("--num_samples", type=int, help="Generate this many images. Default: 16.")
    add("--seed", type=int, help="The seed of the first image. Default: 0.")
    add("--output_dir", help="Write the images here. Default: RUN_DIR/samples.")
    return parser.parse_intermixed_args(arguments)


def _of_report(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    add("run_dirs", nargs="+", help="The run folders to compare, or the folder of a sweep.")
    add("-o", "--output", default="report.html", help="Write the page here. Default: report.html.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    return parser.parse_args(arguments)


def _of_sagemaker(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    parser.usage = "%(prog)s [options] MODULE [its flags]"
    add("-t", "--instance-types", nargs="+", required=True, help="For example, ml.g5.xlarge.")
    add("--py-versions", nargs="+", default=["py311"], help="Start a job for each. Default: py311.")
    add("-r", "--role", required=True, help="The name or the ARN of the jobs' IAM role.")
    add("--region", required=True, help="The AWS region to run in, such as us-east-1.")
    add("--checkpoint-path", required=True, help="An s3:// path in which each job gets a folder.")
    add("--resume", metavar="JOB", help="Resume this job, which has ended. Repeat its flags.")
    add("--image", help=f"The container image. Default: {SAGEMAKER_IMAGE}")
    add(
        "--channel",
        action="append",
        default=[],
        metavar="NAME=S3",
        help="Give each job this S3 path as the input channel NAME. May be repeated.",
    )
    add("--instance-count", type=int, default=1, help="The number of machines in each job.")
    add("--volume-size", type=int, default=50, help="Each machine's disk size in GB. Default: 50.")
    add("--max-run", type=int, default=86400, help="A job's time limit in seconds. Default: a day.")
    add("--spot", action="store_true", help="Use spot instances, and resume when interrupted.")
    add(
        "--max-wait",
        type=int,
        help="Limit a spot job to this many seconds, waiting included. Default: twice --max-run.",
    )
    add("-w", "--wait", action="store_true", help="Wait for the jobs to end, and fail if one does.")
    add("--poll-seconds", type=float, default=30, help="How often --wait checks. Default: 30.")
    add("--dry-run", action="store_true", help="Print the requests without contacting AWS.")
    # MODULE is found here, since argparse would take it for one more instance type or version.
    for at, word in enumerate(arguments):
        if re.fullmatch(r"official\.[\w.]+|[^-:][^:]*\.py", word):
            rest = argparse.Namespace(module=word, flags=arguments[at + 1 :])
            return parser.parse_args(arguments[:at], rest)
    parser.parse_known_args(arguments)
    parser.error("give a MODULE: a main such as official.resnet.cifar10_main, or a .py file")


def _of_sweep(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    about = "A setting and the values to try. Give it once for each setting."
    add("--grid", action="append", default=[], metavar="NAME=A,B", help=about)
    add("--seeds", type=int, default=3, help="Run this many seeds, counting from 0. Default: 3.")
    add("--output_dir", required=True, help="Write the runs, the tables and the curves here.")
    add("--nowait", action="store_true", help="Leave once other copies have all remaining runs.")
    add("module", help="A main with a `recipe`, by name or as a .py file.")
    add("flags", nargs=argparse.REMAINDER, help="Flags to pass to every run.")
    return parser.parse_args(arguments)


def _of_tune(parser: Parser, arguments: Sequence[str]) -> Options:
    add = parser.add_argument
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add("--output", default="tuned.yaml", help="Write the settings to this file.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("--budget", type=float, default=900, help="Search for about this many seconds.")
    add("--trial_seconds", type=float, default=5, help="Time each trial for this many seconds.")
    add("module", help="A module with a `recipe`, by name or as a .py file.")
    add("flags", nargs=argparse.REMAINDER, help="Flags to pass to the module.")
    return parser.parse_args(arguments)


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)
