"""Compiles the C++ files beside this one, the first time that a machine needs them."""

import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow as tf

from official.utils.data import cache
from official.utils.errors import first_line

_log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
_ARITHMETIC = ("winograd.cc", "blocks.cc", "direct.cc", "batch_norm.cc")
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp-simd")
_X86 = ("-march=native", "-mprefer-vector-width=512")
_NATIVE = _X86 if platform.machine() == "x86_64" else ("-mcpu=native",)


@functools.cache
def load() -> Any:
    """Returns the module of the ops in ops.cc. Where they cannot be had, it says why, once."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    arithmetic = [*compiler, *FLAGS, *_NATIVE, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    try:
        # The predefined macros name the compiler's version and the processor's instructions.
        macros = _run(*arithmetic, "-dM", "-E", "-x", "c++", os.devnull)
        sources = [path.read_text() for path in sorted([*FOLDER.glob("*.cc"), *FOLDER.glob("*.h")])]
        tensorflow = (tf.version.VERSION, tf.version.GIT_VERSION, tf.sysconfig.get_compile_flags())
        key = cache.fingerprint(arithmetic, macros, sources, tensorflow)
        path = cache.folder() / f"kernels-{key}.so"
        with filelock.FileLock(path.with_suffix(".lock")):
            # Loading a file that a power cut has left incomplete would kill the process.
            if not (path.exists() and _checksum_file(path).exists()):
                _log.info("Compiling the CPU kernels, once for this machine (about 15 seconds)")
                _build(compiler, arithmetic, path)
        ops = tf.load_op_library(str(path))
        # These shapes take every path through the products, in each of the two algorithms.
        _require_right_results(ops, stride=1, inputs=131, outputs=164)
        _require_right_results(ops, stride=2, inputs=144, outputs=160)
    except (OSError, RuntimeError, tf.errors.OpError) as error:
        _log.warning(
            "convolutions on a CPU are slower without the compiled kernels, and round differently. "
            "Building them with %s failed: %s. Set CXX to choose the compiler (g++ or clang++), or "
            "XDG_CACHE_HOME to choose the folder that they are built in",
            compiler[0],
            first_line(error),
        )
        return None
    return ops


def _build(compiler: list[str], arithmetic: list[str], path: Path) -> None:
    # Nearly all the time of ops.cc goes to TensorFlow's headers, and optimizing would double it.
    glue = [*compiler, "-std=c++17", "-w", "-DNDEBUG", *tf.sysconfig.get_compile_flags()]
    commands = {"ops.cc": glue} | dict.fromkeys(_ARITHMETIC, arithmetic)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, ThreadPoolExecutor() as pool:

        def compile_one(name: str) -> Path:
            made = Path(folder, f"{name}.o")
            _run(*commands[name], "-fPIC", "-c", FOLDER / name, "-o", made)
            return made

        objects, linked = pool.map(compile_one, commands), Path(folder, path.name)
        _run(*compiler, "-shared", *objects, "-o", linked, *tf.sysconfig.get_link_flags())
        linked.replace(path)
    _checksum_file(path).touch()


def _checksum_file(path: Path) -> Path:
    """An empty file whose name records what a whole build contains."""
    return path.with_suffix(f".{hashlib.sha256(path.read_bytes()).hexdigest()}.built")


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise RuntimeError(next(errors, f"{command[0]} ended with status {done.returncode}"))
    return done.stdout


def _require_right_results(ops: Any, stride: int, inputs: int, outputs: int) -> None:
    """Guards against a faulty compiler, by comparing one 3x3 convolution with NumPy's."""
    random, side = np.random.default_rng(0), 4 // stride + 1
    shapes = ((17, 7, 7, inputs), (3, 3, inputs, outputs), (17, side, side, outputs))
    images, filters, upstream = (random.random(shape, np.float32) for shape in shapes)
    of_images, of_filters, output = (np.zeros(shape) for shape in shapes)
    for y, x in np.ndindex(3, 3):
        under = np.s_[:, y : y + 5 : stride, x : x + 5 : stride]
        output += images[under] @ filters[y, x]
        of_images[under] += upstream @ filters[y, x].T
        of_filters[y, x] = np.tensordot(images[under], upstream, ((0, 1, 2), (0, 1, 2)))
    gradient = functools.partial(ops.zoo_filter_gradient, shapes=[None], stride=stride)
    convolve = functools.partial(ops.zoo_convolve, shapes=[None])
    with tf.init_scope(), tf.device("CPU:0"):
        pairs = [(gradient(images, upstream, padding=[0] * 4), of_filters)]
        if stride == 1:
            pairs += [(convolve(images, filters, padding=[0] * 4), output)]
            pairs += [(convolve(upstream, filters, padding=[2] * 4, turned=True), of_images)]
    if not all(np.allclose(found, expected, rtol=1e-3) for found, expected in pairs):
        raise RuntimeError("this compiler built kernels that give wrong results")
