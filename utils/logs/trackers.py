"""Sends a run's settings, curves and result to MLflow or to Weights & Biases.

Each library finds its server, its project and its credentials as it usually does.

MLflow shows the settings that a resumed run has changed as tags.
"""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from official.utils import files
from official.utils.errors import Preempted, StorageError, first_line
from official.utils.logs.logger import surviving_failure
from official.utils.logs.summaries import CurveHook, flat_settings
from official.utils.training.hooks import RunInfo

TRACKER_IDS = "trackers.json"
_STATUSES = {"preempted": "KILLED", "diverged": "FAILED", "rule": "FAILED", "error": "FAILED"}


class Tracker(CurveHook):
    """Keeps one tracker run for each run folder, which a resumed run continues.

    A tracker that cannot be opened stops the run before its first step. Later failures only warn.
    """

    name: str
    no_telemetry: tuple[str, str]
    """The variable and the value that keep the library from reporting to its makers."""

    def __init__(self, save_summary_steps: int | None = 100, **_: Any) -> None:
        super().__init__(save_summary_steps)
        os.environ.setdefault(*self.no_telemetry)
        needs = f"the hook {self.name} needs pip install '.[{self.name}]'"
        with files.as_input_error(needs, ImportError):
            self._library = importlib.import_module(self.name)
        self._run: Any = None

    def begin(self, run: RunInfo) -> None:
        """`eval_only` gets a tracker run of its own, since it may score other data."""
        path, trains = files.join(run.model_dir, TRACKER_IDS), not run.settings.get("eval_only")
        ids = files.read_json(path) if trains and files.exists(path) else {}
        advice = f" the run that {path} names; delete that file for a new one" * (self.name in ids)
        with files.as_input_error(f"{self.name} cannot start{advice}", Exception):
            name = files.without_credentials(run.model_dir) + ("" if trains else " (eval_only)")
            ids[self.name] = self._open(ids.get(self.name), name, flat_settings(run.settings))
        if trains:
            files.write_with_folders(path, files.to_json(ids))

    def write(self, part: str, step: int, scalars: Mapping[str, float | None]) -> None:
        with self._surviving_failure():
            self._log({f"{part}/{k}": v for k, v in scalars.items() if v is not None}, step)

    def after_run(self, result: Mapping[str, Any]) -> None:
        for part, source in (("result", result), ("test", result.get("test", {}))):
            if source.get("metrics"):
                self.write(part, result["global_step"], source["metrics"])
        if self._run:
            with self._surviving_failure():
                self._close(result.get("stop_reason", "completed"))
        self._run = None

    def after_error(self, error: BaseException) -> None:
        usual = Preempted.stop_reason if isinstance(error, KeyboardInterrupt) else "error"
        self.after_run({"stop_reason": getattr(error, "stop_reason", usual)})

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        with surviving_failure(self.name, self._failed):
            try:
                yield
            except Exception as error:
                raise StorageError(f"{self.name} failed: {first_line(error)}") from None

    def _open(self, run_id: str | None, name: str, settings: dict[str, Any]) -> str:
        """Starts a tracker run, or continues that with `run_id`, and returns its id."""
        raise NotImplementedError

    def _log(self, scalars: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _close(self, stop_reason: str) -> None:
        raise NotImplementedError


class Mlflow(Tracker):
    """Its run is MLflow's active one, inside any that the user has started."""

    name, no_telemetry = "mlflow", ("MLFLOW_DISABLE_TELEMETRY", "true")

    def _open(self, run_id: str | None, name: str, settings: dict[str, Any]) -> str:
        mlflow = self._library
        settings = {key: str(value)[:6000] for key, value in settings.items()}  # MLflow's limit
        self._run = mlflow.start_run(run_id, run_name=name, nested=bool(mlflow.active_run()))
        first = self._run.data.params  # which MLflow never lets change
        mlflow.log_params({key: value for key, value in settings.items() if key not in first})
        changed = {k: v for k, v in settings.items() if k in first and first[k] != v}
        mlflow.set_tags({f"resumed_with.{key}": value for key, value in changed.items()})
        return self._run.info.run_id

    def _log(self, scalars: dict[str, float], step: int) -> None:
        self._library.log_metrics(scalars, step, run_id=self._run.info.run_id)

    def _close(self, stop_reason: str) -> None:
        try:
            self._library.set_tag("stop_reason", stop_reason)
        finally:
            self._library.end_run(_STATUSES.get(stop_reason, "FINISHED"))


class Wandb(Tracker):
    """Curves go by `global_step`, since W&B's own step cannot go back when a run resumes."""

    name, no_telemetry = "wandb", ("WANDB_ERROR_REPORTING", "false")

    def _open(self, run_id: str | None, name: str, settings: dict[str, Any]) -> str:
        name = os.environ.get("WANDB_NAME", name)
        self._run = self._library.init(id=run_id, name=name, resume="allow", reinit="create_new")
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="global_step")
        return self._run.id

    def _log(self, scalars: dict[str, float], step: int) -> None:
        self._run.log(scalars | {"global_step": step})

    def _close(self, stop_reason: str) -> None:
        self._run.summary["stop_reason"] = stop_reason
        self._run.finish(exit_code=int(stop_reason in _STATUSES))


TRACKERS = {each.name: each for each in (Mlflow, Wandb)}
