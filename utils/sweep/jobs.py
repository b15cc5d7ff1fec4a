"""Does a sweep's runs, which any number of processes divide among themselves through file locks."""

import fcntl
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from official.utils import child_process, files, run_record, stored_records
from official.utils.errors import Diverged, InputError, Preempted, RuleFired

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD, LOG = "sweep.json", "sweep.log"
FINISHED, FAILED, UNFINISHED = "finished", "failed", "unfinished"
_OUTCOMES = {
    0: FINISHED,
    Diverged.exit_status: Diverged.stop_reason,
    RuleFired.exit_status: RuleFired.stop_reason,
    Preempted.exit_status: UNFINISHED,
}
_NO_CLUSTER = {"TF_CONFIG": "{}"}
"""This overrides Slurm's variables, by which a run would take other copies for its workers."""
_SECONDS_BETWEEN_TRIES = 1.0


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    labels: dict[str, str]
    """Its values of the grid, as the user wrote them."""
    seed: int
    folder: Path
    command: list[str]
    given: dict[str, Any]
    """The main and the settings that it is given, which a rerun must repeat."""

    def record(self) -> dict[str, Any]:
        """Returns the run's `outcome` and its count of `failures`. Refuses another sweep's run."""
        fields = {"given": dict, "outcome": str, "failures": int}
        record = stored_records.read_record(
            str(self.folder / RECORD), newest_format=FORMAT_VERSION, writer="a sweep", fields=fields
        )
        if record and record["given"] == self.given:
            return record
        if record and (self._has_result() or run_record.has_checkpoint(str(self.folder))):
            now, before = self.given, record["given"]
            differences = "; ".join(
                f"{name} is {now.get(name, 'not given')}, was {before.get(name, 'not given')}"
                for name in sorted(now | before)
                if (name in now, now.get(name)) != (name in before, before.get(name))
            )
            raise InputError(
                f"{self.folder} holds a run with other flags: {differences}. Use another "
                "--output_dir"
            )
        return {"outcome": UNFINISHED, "failures": 0}

    def is_due(self, failures: int) -> bool:
        """Whether it has not ended for good, and has failed only as often as this."""
        record = self.record()
        return record["outcome"] in (UNFINISHED, FAILED) and record["failures"] <= failures

    def run_if_free(self, failures: int) -> bool:
        """Does the run if it is still due. Returns False if another process has it.

        The lock is on the log. The child writes to the same open file, so if this process is
        killed, the lock lasts until the child has ended too.
        """
        with files.writing(str(self.folder)):
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.folder / LOG, "ab") as log:
                try:
                    fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                if self.is_due(failures):
                    self._run(log, failures)
        return True

    def _run(self, log: IO[bytes], failures: int) -> None:
        _log.info("Running %s", self.folder)
        self._write(UNFINISHED, failures)
        status = child_process.run(self.command, output=log, environment=_NO_CLUSTER).status
        outcome = _OUTCOMES.get(status, FAILED)
        problem = f"exited with {status}: {child_process.last_line(self.folder / LOG)}"
        if outcome == FINISHED and not self._has_result():
            outcome, problem = FAILED, "left no result.json; its file must call recipe.main()"
        self._write(outcome, failures + (outcome == FAILED))
        if outcome == UNFINISHED:
            raise KeyboardInterrupt
        if outcome != FINISHED:
            _log.warning("%s %s", self.folder, problem)

    def _has_result(self) -> bool:
        return (self.folder / run_record.RESULT).exists()

    def _write(self, outcome: str, failures: int) -> None:
        record = {"given": self.given, "outcome": outcome, "failures": failures}
        files.write_json(str(self.folder / RECORD), {"format_version": FORMAT_VERSION} | record)


def work(jobs: Sequence[Job], *, wait: bool) -> None:
    """Does each run that is due. One that failed before this call began is tried once more.

    With `wait`, it stays until other processes have ended theirs, and takes over from any that die.
    """
    left = [(job, job.record()["failures"]) for job in jobs]
    while True:
        left = [(job, n) for job, n in left if job.is_due(n) and not job.run_if_free(n)]
        if not (left and wait):
            return
        time.sleep(_SECONDS_BETWEEN_TRIES)
