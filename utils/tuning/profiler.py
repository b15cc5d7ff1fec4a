"""Traces chosen steps for XProf, and prints their most expensive ops."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from official import _internals as internals
from official.utils import files
from official.utils.flags.run_settings import RunSettings
from official.utils.training.contract import ModeKeys
from official.utils.training.hooks import RunInfo, StepReport, Watcher
from official.utils.training.inspection.probe import StepView

_log = logging.getLogger(__name__)

SHOWN_OPS = 10
_HOST_OP = re.compile(r"[\w./>-]+:(\w+)")
_CONTAINER_OPS = re.compile(r"_?Xla.*|(Stateless)?(While|If|Case)|.*PartitionedCall")


def hooks_for(settings: RunSettings) -> list["StepProfiler"]:
    """Returns the profiler that the settings ask for, if any."""
    steps, period = settings.profile_steps, settings.profile_every_n_steps
    return [StepProfiler(settings.model_dir, steps, period)] if steps or period else []


class StepProfiler(Watcher):
    """Profiles the range `steps` (first, last) and every `period`-th step, counting from 1."""

    on_every_worker = True
    """Only the chief profiles, but all workers must leave their loops at the same steps."""

    def __init__(
        self, output_dir: files.PathLike, steps: Sequence[int] = (), period: int | None = None
    ) -> None:
        self._output_dir = str(output_dir)
        self._span = range(steps[0], steps[-1] + 1) if steps else range(0)
        self._period = period
        self._first: int | None = None
        self._has_traced, self._is_chief = False, True

    def begin(self, run: RunInfo) -> None:
        self._has_traced, self._is_chief = False, not run.cluster or run.cluster.is_chief

    def next_watched(self, step: int) -> int | None:
        upcoming = [(step // self._period + 1) * self._period] if self._period else []
        if self._span and step < self._span[-1]:
            is_tracing = self._first is not None
            upcoming.append(self._span[-1] if is_tracing else max(step + 1, self._span[0]))
        return min(upcoming) - 1 if upcoming else None

    @contextmanager
    def watch(self, view: StepView) -> Iterator[None]:
        step, is_training = view.step + 1, view.mode == ModeKeys.TRAIN
        if is_training and self._first is None:
            if self._is_chief:
                tf.profiler.experimental.start(self._output_dir)
            self._first = step
        yield
        if is_training and step not in self._span[:-1]:
            float(view.values()["loss"])  # waits for the device
            self._stop(step)

    def end(self, report: StepReport | None) -> None:
        if self._first is not None:
            self._stop(report.step if report else self._first)
        if report and not self._has_traced:
            _log.warning("nothing was profiled: the run took none of the steps that were asked for")

    def _stop(self, last: int) -> None:
        first, self._first, self._has_traced = self._first or last, None, True
        steps = f"step {last}" if first >= last else f"steps {first} to {last}"
        if self._is_chief:
            _finish_trace(self._output_dir, last, steps)


def _finish_trace(output_dir: str, step: int, title: str) -> None:
    """Ends the trace that was started for `output_dir`, and logs what it found."""
    parent = files.join(output_dir, "plugins", "profile")
    earlier = set(files.list_dir(parent))
    with files.writing(parent):
        tf.profiler.experimental.stop()
        for name in set(files.list_dir(parent)) - earlier:
            # Folders are named by the second, so the next trace might overwrite this one.
            folder = files.join(parent, f"{name}_{step}")
            files.remove(folder)
            tf.io.gfile.rename(files.join(parent, name), folder)
            spent = _picoseconds_by_op(folder)
            rows = [
                f"\n  {each / 1e9:10.2f} ms {each / spent.total():6.1%}  {op}"
                for op, each in spent.most_common(SHOWN_OPS)
            ]
            _log.info("The most expensive ops of %s:%s", title, "".join(rows))
            _log.info("To see the trace in %s: xprof --logdir %s", folder, output_dir)


def _picoseconds_by_op(folder: str) -> Counter[str]:
    """Sums a trace's time by op type, over all threads. With an accelerator, only its ops count."""
    picoseconds: Counter[str] = Counter()
    for name in files.list_dir(folder):
        if name.endswith(".xplane.pb"):
            space = internals.parse_profile(files.read_bytes(files.join(folder, name), limit=2**31))
            devices = [plane for plane in space.planes if plane.name.startswith("/device:")]
            for plane in [each for each in devices if each.lines] or space.planes:
                for kind, duration in _ops_of(plane):
                    picoseconds[kind] += duration
    return +picoseconds


def _ops_of(plane: Any) -> Iterator[tuple[str, int]]:
    is_device = plane.name.startswith("/device:")
    of_xla = {key for key, stat in plane.stat_metadata.items() if stat.name == "hlo_op"}
    for line in plane.lines:
        for event in line.events:
            name = plane.event_metadata[event.metadata_id].name
            if is_device or any(stat.metadata_id in of_xla for stat in event.stats):
                yield re.sub(r"(\.\d+|\.clone)+$", "", name), event.duration_ps
            elif (op := _HOST_OP.fullmatch(name)) and not _CONTAINER_OPS.fullmatch(op[1]):
                yield op[1], event.duration_ps
