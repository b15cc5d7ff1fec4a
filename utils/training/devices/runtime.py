"""Process-wide speed settings. They must be made before TensorFlow's first op."""

import ctypes
import functools
import logging
import os
import platform
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from official.utils.flags.run_settings import RunSettings
from official.utils.training.devices.strategy import Placement, choose_placement, create_strategy

_log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEWEST_KERNELS = "compute_90"
"""The newest GPU that TensorFlow's wheels are built for, where their build info does not say."""


def set_up_devices(settings: RunSettings) -> tuple[tf.distribute.Strategy, str | None]:
    """Prepares this process for the devices. Returns their strategy, and any warning."""
    placement = choose_placement(settings)
    tune(settings, placement)
    if placement.kind == "GPU":
        warn_of_newer_gpus()
    return create_strategy(settings, placement), placement.warning


@functools.cache
def warn_of_newer_gpus() -> None:
    """Repeats a warning of TensorFlow's own log, which is off. It has never run on such a GPU."""
    built = tf.sysconfig.get_build_info().get("cuda_compute_capabilities") or _NEWEST_KERNELS
    newest_major = max(map(int, re.findall(r"_(\d+)", str(built))), default=0) // 10
    for gpu in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        if details.get("compute_capability", (0, 0))[0] > newest_major:
            _log.warning(
                "%s is newer than TensorFlow's kernels, so the driver compiles them at first use, "
                "which can take 30 minutes. CUDA_CACHE_MAXSIZE=4294967296 makes room to keep them",
                details.get("device_name", gpu.name),
            )
            return


def tune(settings: RunSettings, placement: Placement) -> None:
    inter, intra = settings.inter_op_parallelism_threads, settings.intra_op_parallelism_threads
    if settings.tf_gpu_thread_mode:
        os.environ["TF_GPU_THREAD_MODE"] = settings.tf_gpu_thread_mode
    # A oneDNN op fills the cores. A second fills the gaps between them; more only evict caches.
    # A replica for each core would be faster still, but batch norm would see less of the batch.
    alone_on_cpu = placement.kind == "CPU" and not placement.resolver
    usual = max(placement.count, 1 if intra == 1 else 2)
    try:
        if threads := inter or (usual if alone_on_cpu else 0):
            tf.config.threading.set_inter_op_parallelism_threads(threads)
        if intra:
            tf.config.threading.set_intra_op_parallelism_threads(intra)
    except RuntimeError:
        if inter or intra:
            _log.warning("the thread settings come too late: TensorFlow has already run an op")


@contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    """Seeds `random` and `np.random` inside the block, and then puts their states back."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def tensor_float_32(allowed: bool) -> Iterator[None]:
    """Inside, GPUs use TF32 only if this allows it and the program has not turned it off."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(allowed and before)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def keep_freed_memory() -> None:
    """Stops glibc from handing each large tensor back to the kernel, only to fault it in again.

    It serves every device, since the host also makes each decoded image and each batch.
    A MALLOC_MMAP_THRESHOLD_ in the environment is used in place of our threshold.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if (given := os.environ.get("MALLOC_MMAP_THRESHOLD_", "")).isdecimal():
        libc.mallopt(_M_MMAP_THRESHOLD, int(given))
        return
    if not libc.mallopt(_M_MMAP_THRESHOLD, 2**30):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that an older glibc takes
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
