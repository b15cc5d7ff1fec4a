"""Reads and writes a trace's files (docs/debugging.md). Each appears whole or not at all."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from official.utils import files, stored_records
from official.utils.debug.config import modes
from official.utils.errors import InputError

FORMAT_VERSION = 1
RECORD = "trace.json"
_STEPS = "steps"
_STEP_FILE = re.compile(r"(\d+)-(train|eval|infer)-(\d+)-worker_(\d+)\.safetensors")


@dataclass(frozen=True, order=True)
class StepFile:
    """Identifies the file that holds one worker's tensors of one step."""

    global_step: int
    mode: modes
    mode_step: int
    worker: int

    @property
    def name(self) -> str:
        stem = f"{self.global_step:09d}-{self.mode}-{self.mode_step}-worker_{self.worker}"
        return f"{stem}.safetensors"

    def step_in(self, mode: modes) -> int | None:
        if mode == modes.GLOBAL:
            return self.global_step
        return self.mode_step if mode == self.mode else None


class TraceFolder:
    """A local folder that holds trace.json, and a file for each saved step of each worker."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = os.path.expanduser(path)
        if "://" in self.path:
            raise InputError(f"{self.path}: tensors are saved to a local folder only")

    def record(self) -> dict[str, Any] | None:
        return stored_records.read_record(
            files.join(self.path, RECORD),
            newest_format=FORMAT_VERSION,
            writer="tensor capture",
            fields={"evaluations": list},
        )

    def evaluations(self) -> list[dict[str, Any]]:
        return list((self.record() or {}).get("evaluations", []))

    def update_record(self, **changes: Any) -> None:
        record = self.record() or {"format_version": FORMAT_VERSION, "evaluations": []}
        content = files.to_json(record | changes, indent=2, is_record=True)
        files.write_with_folders(files.join(self.path, RECORD), content)

    def entries(self) -> list[StepFile]:
        matches = map(_STEP_FILE.fullmatch, files.list_dir(files.join(self.path, _STEPS)))
        return sorted(StepFile(int(m[1]), modes(m[2]), int(m[3]), int(m[4])) for m in matches if m)

    def write(self, entry: StepFile, arrays: Mapping[str, np.ndarray], about: Any) -> None:
        """Writes one step's file. Strings are stored as JSON bytes, as safetensors has no text."""
        texts = [name for name, array in arrays.items() if array.dtype == object]
        stored = {name: _as_numbers(array) for name, array in arrays.items()}
        metadata = {"about": json.dumps(about | {"texts": texts})}
        files.write_with_folders(self._file(entry), safetensors.numpy.save(stored, metadata))

    def metadata(self, entry: StepFile) -> dict[str, Any]:
        with self._open(entry) as file:
            return dict(json.loads(file.metadata()["about"]))

    def read(self, entry: StepFile, key: str, *, is_text: bool = False) -> np.ndarray:
        """Reads one tensor from a step's file, without loading the others."""
        with self._open(entry) as file:
            array = file.get_tensor(key)
        return np.array(json.loads(array.tobytes()), object) if is_text else np.asarray(array)

    def remove(self, entry: StepFile) -> None:
        with files.writing(self._file(entry)):
            files.remove(self._file(entry))

    def _file(self, entry: StepFile) -> str:
        return files.join(self.path, _STEPS, entry.name)

    def _open(self, entry: StepFile) -> Any:
        path = self._file(entry)
        with files.as_input_error(f"{path}: cannot be read", OSError, safetensors.SafetensorError):
            return safetensors.safe_open(path, "numpy")


def _as_numbers(array: np.ndarray) -> np.ndarray:
    if array.dtype != object:
        return np.asarray(array, order="C")
    decode = np.vectorize(lambda each: each.decode(errors="surrogateescape"), otypes=[object])
    return np.frombuffer(json.dumps(decode(array).tolist()).encode(), np.uint8)
