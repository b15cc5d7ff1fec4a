"""Reads the tensors that a hook saved, during the run or after it, even if it was killed."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from official.utils import files
from official.utils.debug import config
from official.utils.debug.config import modes as Mode
from official.utils.debug.store import RECORD, StepFile, TraceFolder
from official.utils.errors import InputError


class Unavailable(InputError, LookupError):
    """The trace does not hold that tensor, or not at that step, or only its reductions."""


def create_trial(path: files.PathLike) -> "Trial":
    """Opens the tensors that a hook saved in the folder `path`."""
    return Trial(path)


class Trial:
    """Reads saved tensors, one at a time. Step numbers are global unless a mode is given."""

    def __init__(self, path: files.PathLike) -> None:
        self._folder = TraceFolder(path)
        self.path = self._folder.path
        if self._folder.record() is None:
            raise InputError(f"{self.path} holds no saved tensors: it has no {RECORD}")
        self._metadata = functools.cache(self._folder.metadata)
        self.live = True
        """Whether each call looks for new steps. If not, only `refresh` does."""
        self.refresh()

    def refresh(self) -> None:
        self._entries = self._folder.entries()

    def steps(self, mode: Mode = Mode.GLOBAL) -> list[int]:
        """Returns the numbers of the saved steps, in order."""
        return sorted({step for step, _ in self._find(mode)})

    def modes(self) -> list[Mode]:
        """Returns the modes in which a step was saved."""
        return list(dict.fromkeys(entry.mode for _, entry in self._find()))

    def workers(self) -> list[str]:
        """Returns the names of the replicas that were saved: "worker_0" and so on."""
        return [f"worker_{n}" for n in sorted({entry.worker for _, entry in self._find()})]

    def global_step(self, mode: Mode, mode_step: int) -> int:
        for _, entry in self._find(mode, mode_step):
            return entry.global_step
        raise Unavailable(f"{self.path} has no {mode} step {mode_step}")

    def collections(self) -> dict[str, list[str]]:
        """Returns the names of the saved tensors, by collection."""
        found: dict[str, set[str]] = {}
        for _, entry in self._find():
            for name, info in self._metadata(entry)["tensors"].items():
                for collection in info["collections"]:
                    found.setdefault(collection, set()).add(name)
        return {collection: sorted(names) for collection, names in sorted(found.items())}

    def tensor_names(
        self,
        *,
        step: int | None = None,
        mode: Mode = Mode.GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: str | None = None,
    ) -> list[str]:
        """Returns the sorted names of the saved tensors that pass every given filter."""
        patterns = config.compile_patterns(regex or "")
        return sorted(
            {
                name
                for _, entry in self._find(mode, step)
                for name, info in self._metadata(entry)["tensors"].items()
                if collection in (None, config.CollectionKeys.ALL, *info["collections"])
                and any(pattern.search(name) for pattern in patterns)
            }
        )

    def tensor(self, name: str) -> "Tensor":
        """Returns a reader for the named tensor. Raises Unavailable if it was never saved."""
        if not any(name in self._metadata(entry)["tensors"] for _, entry in self._find()):
            raise Unavailable(f"{self.path} has no tensor {name!r}; see tensor_names()")
        return Tensor(self, name)

    def evaluations(self) -> list[dict[str, Any]]:
        """Returns each finished evaluation's results, with the preceding step's `train_loss`."""
        return self._folder.evaluations()

    def _find(
        self, mode: Mode = Mode.GLOBAL, step: int | None = None
    ) -> Iterator[tuple[int, StepFile]]:
        if self.live:
            self.refresh()
        for entry in self._entries:
            if (own := entry.step_in(mode)) is not None and step in (None, own):
                yield own, entry


class Tensor:
    """Reads one tensor's saved values. Shared ones, such as weights, are equal for any `worker`."""

    def __init__(self, trial: Trial, name: str) -> None:
        self._trial = trial
        self.name = name

    def steps(self, mode: Mode = Mode.GLOBAL) -> list[int]:
        """Returns the steps at which this tensor was saved, in order."""
        return sorted({step for step, _ in self._saved_in(mode)})

    def value(
        self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> np.ndarray:
        """Returns the tensor at a step. Raises Unavailable if it was not saved whole there."""
        entry, info = self._locate(step_num, mode, worker)
        if not info["whole"]:
            raise Unavailable(f"only {', '.join(info['reductions'])} of {self.name} were saved")
        is_text = self.name in self._trial._metadata(entry)["texts"]
        return self._trial._folder.read(entry, self.name, is_text=is_text)

    def values(self, mode: Mode = Mode.GLOBAL, worker: str | None = None) -> dict[int, np.ndarray]:
        """Returns the tensor at every step at which it was saved, by step."""
        return {step: self.value(step, mode, worker) for step in self.steps(mode)}

    def shape(
        self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        return tuple(self.info(step_num, mode, worker)["shape"])

    def info(
        self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> dict[str, Any]:
        return self._locate(step_num, mode, worker)[1]

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: Mode = Mode.GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> float:
        """Returns a statistic such as "mean" at a step: as saved, or computed from the tensor."""
        name = f"abs_{reduction_name}" if abs else reduction_name
        entry, info = self._locate(step_num, mode, worker)
        if name in info["reductions"]:
            return float(self._trial._folder.read(entry, f"{self.name}:{name}"))
        return float(config.reduce(self.value(step_num, mode, worker), name))

    def _saved_in(self, mode: Mode, step: int | None = None) -> Iterator[tuple[int, StepFile]]:
        for own, entry in self._trial._find(mode, step):
            if self.name in self._trial._metadata(entry)["tensors"]:
                yield own, entry

    def _locate(self, step: int, mode: Mode, worker: str | None) -> tuple[StepFile, dict[str, Any]]:
        for _, entry in self._saved_in(mode, step):
            info = self._trial._metadata(entry)["tensors"][self.name]
            if worker in (None, f"worker_{entry.worker}") or (
                info["shared"] and worker in self._trial.workers()
            ):
                return entry, info
        whose = f" for {worker}" if worker else ""
        raise Unavailable(f"{self.name} was not saved{whose} at {mode} step {step}")
