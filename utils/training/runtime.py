"""Process-wide speed settings. They must be made before TensorFlow's first op."""

import ctypes
import logging
import os
import platform

import tensorflow as tf

from official.utils.flags.run_settings import DeviceSettings
from official.utils.training.strategy import Placement

_log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune(settings: DeviceSettings, placement: Placement) -> None:
    inter, intra = settings.inter_op_parallelism_threads, settings.intra_op_parallelism_threads
    if settings.tf_gpu_thread_mode:
        os.environ["TF_GPU_THREAD_MODE"] = settings.tf_gpu_thread_mode
    if placement.kind == "CPU":
        _keep_freed_memory()
    # A oneDNN op fills the cores. A second fills the gaps between them; more only evict caches.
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


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and faults its pages in again a step later."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, 2**30):
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that an older glibc takes
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
