"""A folder of checkpoints, `ckpt-STEP.*`, in TensorFlow's format, with one named tensor a variable.

TensorFlow writes each file under a temporary name, renames the index last and checksums every
tensor. So a checkpoint that reads without error is whole.
"""

import logging
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.errors import InputError
from official.utils.run_record import CHECKPOINT_FILE, CHECKPOINTS

_log = logging.getLogger(__name__)

Values = dict[str, np.ndarray]
"""Tensors by name."""

ADAPTED = "adapted/"
"""The prefix of what layers know besides their weights, such as vocabularies."""
OWN_FILE = re.compile(r"(damaged-)?ckpt-\d+\..*|checkpoint(\.tmp.*)?")


def reading(prefix: str) -> AbstractContextManager[None]:
    """Reports a damaged checkpoint. Which error TensorFlow raises depends on the damage."""
    kinds = (tf.errors.OpError, IndexError, ValueError, RuntimeError)
    return files.as_input_error(f"checkpoint {prefix} cannot be read", *kinds)


def read(path: str) -> Values:
    """Every tensor of the checkpoint with this prefix."""
    with reading(path):
        reader = tf.compat.v1.train.NewCheckpointReader(path)
        names = reader.get_variable_to_shape_map()
        values = {name: np.asarray(reader.get_tensor(name)) for name in names}
    if "global_step" not in values or not any(name.startswith("networks/") for name in values):
        raise InputError(f"{path} was not written by this project")
    return values


def inference_weights(values: Values) -> Values:
    """A snapshot's weights, or their averages where it has them, named as by `named_weights`."""
    return {
        name.removeprefix(prefix): value
        for prefix in ("networks/", "averages/")
        for name, value in values.items()
        if name.startswith(prefix)
    }


def load(path: str) -> tuple[str, Values]:
    """The prefix and the tensors of the checkpoint that `path` means.

    `path` is a model_dir, a folder of checkpoints, a file of one, or a prefix. To find the weights
    that a run stands for, which need not be its newest, use `trained_run.checkpoint_of` first.
    """
    if not files.is_dir(path):
        return locate(path), read(locate(path))
    inner = Checkpoints(files.join(path, CHECKPOINTS))
    found = inner.load_newest() or Checkpoints(path).load_newest()
    if found is None and (old := of_tf_estimator(path)):
        raise InputError(f"{old} was written by tf.estimator, and not by this project")
    if found is None:
        raise InputError(f"{path} holds no checkpoint")
    return found


def of_tf_estimator(folder: str) -> str | None:
    """The prefix of the newest checkpoint that tf.estimator has left in a folder, if any."""
    matches = (re.fullmatch(r"model\.ckpt-(\d+)\.index", name) for name in files.list_dir(folder))
    steps = [int(match[1]) for match in matches if match]
    return files.join(folder, f"model.ckpt-{max(steps)}") if steps else None


def locate(path: str) -> str:
    """The prefix of the checkpoint that `load` would read."""
    return load(path)[0] if files.is_dir(path) else re.sub(r"\.(index|data-\d+-of-\d+)$", "", path)


class Checkpoints:
    def __init__(self, folder: str, *, keep: int | None = None) -> None:
        if re.search(r"[*?\[]", folder):
            raise InputError(
                f"{folder}: TensorFlow cannot read checkpoints in a path with * ? or ["
            )
        self.folder = folder
        self._keep = keep

    def path(self, step: int) -> str:
        return files.join(self.folder, f"ckpt-{step}")

    def steps(self) -> list[int]:
        """From the file names. The `checkpoint` file is only written, for TensorFlow's tools."""
        matches = map(CHECKPOINT_FILE.fullmatch, files.list_dir(self.folder))
        return sorted({int(match[1]) for match in matches if match})

    def newest(self, *, set_aside: bool = False) -> str | None:
        """The prefix of the checkpoint that `load_newest` would read."""
        found = self.load_newest(set_aside=set_aside)
        return found[0] if found else None

    def load_newest(self, *, set_aside: bool = False) -> tuple[str, Values] | None:
        """The prefix and the tensors of the newest whole checkpoint, or None if there is none.

        If there are only damaged ones, that is an error.
        `set_aside` renames the damaged ones, which a run that goes on would take for its own.
        """
        steps, damaged = self.steps(), {}
        while steps:
            try:
                values = read(self.path(steps[-1]))
                break
            except InputError as error:
                damaged[steps.pop()] = error
        if not steps and not self._only_first_save_was_cut(list(damaged)):
            raise InputError(
                f"{damaged[max(damaged)]}; {self.folder} has no older one that is whole. "
                "Restore it from a backup, or start again with --clean"
            )
        for step, fault in damaged.items():
            _log.warning("%s; falling back to step %d", fault, steps[-1] if steps else 0)
            for name in self._files(step) if set_aside else ():
                old, new = (files.join(self.folder, each) for each in (name, f"damaged-{name}"))
                with files.writing(new):
                    tf.io.gfile.rename(old, new, overwrite=True)
        return (self.path(steps[-1]), values) if steps else None

    def save(self, step: int, values: Mapping[str, tf.Tensor | np.ndarray]) -> None:
        """Writes a checkpoint, and only then removes those that it makes superfluous."""
        with files.writing(self.path(step)), tf.device("CPU:0"):
            tf.io.gfile.makedirs(self.folder)
            try:
                tf.raw_ops.SaveV2(
                    prefix=self.path(step),
                    tensor_names=list(values),
                    shape_and_slices=[""] * len(values),
                    tensors=[tf.convert_to_tensor(value) for value in values.values()],
                )
            except tf.errors.OpError:
                self._remove(self._files(step))
                raise
            kept = [each for each in self.steps() if each <= step][-(self._keep or 0) :]
            listing = [f'model_checkpoint_path: "ckpt-{step}"\n']
            listing += [f'all_model_checkpoint_paths: "ckpt-{each}"\n' for each in kept]
            files.write_atomically(files.join(self.folder, "checkpoint"), "".join(listing))
            self._remove(
                [
                    name
                    for name in self._files(None)
                    if not (match := CHECKPOINT_FILE.fullmatch(name)) or int(match[1]) not in kept
                ]
            )

    def _only_first_save_was_cut(self, damaged: list[int]) -> bool:
        """Whether no save has ever finished here, so that starting afresh loses nothing."""
        finished = files.exists(files.join(self.folder, "checkpoint"))
        indexed = any(files.exists(f"{self.path(step)}.index") for step in damaged)
        return not damaged or not (finished or indexed)

    def _files(self, step: int | None) -> list[str]:
        pattern = r"ckpt-\d+\." if step is None else rf"ckpt-{step}\."
        return [name for name in files.list_dir(self.folder) if re.match(pattern, name)]

    def _remove(self, names: list[str]) -> None:
        for name in names:
            files.remove(files.join(self.folder, name))
