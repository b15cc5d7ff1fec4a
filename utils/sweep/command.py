"""Runs a main for each combination of settings and each seed, and writes tables and curves.

Rerunning resumes. Several copies of the command that share the folder divide the runs.
"""

import fcntl
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from official import _arguments
from official.utils import files, user_output
from official.utils.errors import InputError, Preempted, ZooError
from official.utils.report import charts, runs, seeds, tables
from official.utils.sweep import grid, jobs

_log = logging.getLogger(__name__)

_WRITERS: dict[str, Callable[[Sequence[seeds.Group]], str | bytes]] = {
    "summary.csv": tables.as_csv,
    "summary.md": tables.as_markdown,
    "summary.tex": tables.as_latex,
    "curves.pdf": charts.as_pdf,
}


class _Interrupted(ZooError):
    exit_status = Preempted.exit_status


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("sweep", arguments)
    if options.seeds < 1:
        raise InputError(f"--seeds must be 1 or more; got {options.seeds}")
    if "://" in options.output_dir:
        raise InputError(
            "--output_dir must be a local or mounted folder, since a sweep locks files"
        )
    root = Path(options.output_dir).expanduser()
    planned = grid.jobs_of(options.module, options.flags, options.grid, options.seeds, str(root))
    outputs = {
        name: user_output.Output(str(root / name), lambda _: any(root.glob(f"*/*/{jobs.RECORD}")))
        for name in _WRITERS
    }
    try:
        jobs.work(planned, wait=not options.nowait)
    except KeyboardInterrupt:
        raise _Interrupted("the sweep was stopped; rerun the same command to resume") from None
    with files.writing(str(root)), open(root / ".summary.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or another copy's older table could replace this one
        groups = _groups(planned)
        for name, output in outputs.items():
            output.write(_WRITERS[name](groups))
    print(f"{tables.as_markdown(groups)}Wrote {', '.join(outputs)} in {root}")
    if len({seeds.code_of(run) for group in groups for run in group.runs}) > 1:
        _log.warning("the model's code is not the same in all of these runs")
    if failed := [job for job in planned if job.record()["outcome"] == jobs.FAILED]:
        raise ZooError(
            f"{len(failed)} of {len(planned)} runs failed; see {failed[0].folder / jobs.LOG}. "
            "Rerunning tries them again"
        )


def _groups(planned: Sequence[jobs.Job]) -> list[seeds.Group]:
    groups: dict[Path, seeds.Group] = {}
    for job in planned:
        group = groups.setdefault(job.folder.parent, seeds.Group(job.labels))
        if (outcome := job.record()["outcome"]) == jobs.FINISHED:
            group.add(runs.read_run(str(job.folder)))
        else:
            group.left_out[job.seed] = outcome
    return list(groups.values())
