"""Runs an unchanged tf.estimator program on current TensorFlow.

    python -m official legacy [--v1] PROGRAM.py [ITS ARGUMENTS]
    python -m official legacy [--v1] -m MODULE [ITS ARGUMENTS]

If the working folder or PYTHONPATH holds another package named `official`, as tensorflow/models
does, start with `python -PE -m official`. The program still finds what is in both.
"""

import argparse
import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from pathlib import Path

import tensorflow as tf

_OURS = Path(__file__).parent.parent.resolve()


def main(options: argparse.Namespace) -> None:
    if options.v1:
        importlib.import_module("official.legacy.v1")
    _set_import_path(None if options.m else Path(options.program).resolve())
    sys.argv = [options.program, *options.arguments]
    try:
        if options.m:
            runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(options.program, run_name="__main__")
    except (AttributeError, ImportError) as error:
        is_v1_name = hasattr(tf.compat.v1, error.name or "") and getattr(error, "obj", None) is tf
        if not options.v1 and (is_v1_name or "contrib" in str(error)):
            error.add_note("This looks like a program for TensorFlow 1.x. Give --v1 before it.")
        raise


def _set_import_path(file: Path | None) -> None:
    """Lets the program import what it would under plain Python, its own `official` included."""
    given = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    folders = [str(file.parent if file else Path.cwd()), *given]
    sys.path[: 0 if sys.flags.safe_path else 1] = folders  # in place of our own working folder
    enclosing = [
        str(each.parent) for each in (file.parents if file else ()) if each.name == _OURS.name
    ]
    for folder in (*folders, *enclosing):
        spec = importlib.machinery.PathFinder.find_spec(_OURS.name, [folder])
        if spec and spec.loader and Path(folder, _OURS.name).resolve() != _OURS:
            for name in [name for name in sys.modules if name.partition(".")[0] == _OURS.name]:
                del sys.modules[name]
            sys.modules[_OURS.name] = package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
            return
