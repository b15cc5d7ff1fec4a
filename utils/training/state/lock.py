"""Keeps two processes from training into one folder."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import filelock
import tensorflow as tf

from official.utils import files
from official.utils.errors import FolderInUse, InputError, first_line
from official.utils.training.devices.cluster import Cluster

LOCK_FILE = ".lock"


@contextmanager
def locked(model_dir: str) -> Iterator[None]:
    """Creates the folder and locks it. The lock may be nested, and ends with the process.

    Remote file systems have no locks, so a URL gets a local lock, which guards one machine only.
    """
    local = model_dir.removeprefix("file://")
    path = os.path.realpath(os.path.join(local, LOCK_FILE))
    if "://" in local:
        digest = hashlib.sha256(model_dir.rstrip("/").encode()).hexdigest()
        path = os.path.join(tempfile.gettempdir(), f"official-{digest}{LOCK_FILE}")
    lock = filelock.FileLock(path, blocking=False, is_singleton=True)
    try:
        if not files.is_dir(model_dir):
            tf.io.gfile.makedirs(model_dir)
        lock.acquire()
    except filelock.Timeout:
        raise FolderInUse(f"another process is training into model_dir {model_dir}") from None
    except (OSError, tf.errors.OpError) as error:
        raise InputError(f"model_dir {model_dir} cannot be written: {first_line(error)}") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def locked_by_chief(model_dir: str, cluster: Cluster) -> Iterator[None]:
    """Locks the folder on the chief. If that fails, every worker gets the error."""
    with ExitStack() as stack:
        cluster.on_chief(lambda: stack.enter_context(locked(model_dir)))
        yield
