"""Defines the hook that saves tensors, and applies rules to them as the run goes on."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from official.utils import files
from official.utils.debug import config, json_config, tensors
from official.utils.debug.config import Collection, ReductionConfig, SaveConfig, modes
from official.utils.debug.inspector import RuleChecker
from official.utils.debug.rules import Rule, resolve
from official.utils.debug.store import StepFile, TraceFolder
from official.utils.debug.tensors import Captured
from official.utils.debug.trial import Trial
from official.utils.errors import InputError, RuleFired
from official.utils.training.hooks import RunInfo, StepReport, Watcher
from official.utils.training.inspection.probe import StepView

_log = logging.getLogger(__name__)


class EstimatorHook(Watcher):
    """Saves chosen tensors to `out_dir` during `train`, `evaluate` and `predict`.

    Pass it in their `hooks`. Losses and metrics are always saved.
    """

    every_n_steps = None
    on_every_worker = True
    latest: "EstimatorHook | None" = None
    """The most recently created hook, which `get_hook` returns."""

    def __init__(
        self,
        out_dir: files.PathLike,
        save_all: bool = False,
        save_config: SaveConfig | Mapping[modes, SaveConfig] | None = None,
        include_collections: Iterable[str] | None = None,
        include_regex: str | Iterable[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        include_workers: str = "one",
        *,
        rules: Iterable[Rule | str] = (),
        action: str = "warn",
    ) -> None:
        """`include_workers` saves "one" or "all" replicas. `action` is "warn" or "stop"."""
        if include_workers not in ("one", "all"):
            raise InputError(f"include_workers must be one or all; got {include_workers!r}")
        if action not in ("warn", "stop"):
            raise InputError(f"action must be warn or stop; got {action!r}")
        self._folder = TraceFolder(out_dir)
        self._folder.record()  # raises if another program wrote a trace.json there
        self.out_dir = self._folder.path
        self.save_config = _as_config(save_config) or SaveConfig()
        self.reduction_config = reduction_config or ReductionConfig()
        self.mode = modes.GLOBAL
        self._all_workers, self._stops = include_workers == "all", action == "stop"
        self._rules = resolve(rules)
        self._collections: dict[str, Collection] = {}
        if isinstance(include_collections, str):
            include_collections = [include_collections]
        names = ["losses", "metrics", *(include_collections or ()), *["all"] * save_all]
        for name in names + [need for rule in self._rules for need in rule.needs]:
            self.get_collection(name)
        self.get_collection("default").include(include_regex or ())
        self._run: RunInfo | None = None
        self._counts: Counter[modes] | None = None
        self._queued: list[tuple[modes, Captured]] = []
        self._last: StepReport | None = None
        self._checker: RuleChecker | None = None
        self._fault: str | None = None
        EstimatorHook.latest = self

    @classmethod
    def create_from_json_file(cls, json_file_path: files.PathLike | None = None) -> "EstimatorHook":
        """Creates a hook from a JSON file, by default that in $SMDEBUG_CONFIG_FILE_PATH."""
        return json_config.build_hook(cls, json_file_path)

    def get_collection(self, name: str) -> Collection:
        """Returns the named collection, and saves it from now on.

        A collection that is not built in needs patterns: call its `include`.
        """
        return self._collections.setdefault(str(name), Collection(str(name)))

    def set_mode(self, mode: modes) -> None:
        """Sets the mode for `save_tensor` and `save_scalar`. Steps detect their own mode."""
        self.mode = modes(mode)

    def save_tensor(self, name: str, value: Any) -> None:
        """Adds "default/NAME" to the next step that is saved in the present mode."""
        self._queued.append((self.mode, Captured(f"default/{name}", tensors.to_array(value))))

    save_scalar = save_tensor

    def close(self) -> None:
        """Stops `get_hook` from returning this hook. Every saved step is already on disk."""
        if EstimatorHook.latest is self:
            EstimatorHook.latest = None

    def begin(self, run: RunInfo) -> None:
        self.require_known_collections()
        self._run, self._last, self._checker = run, None, None
        counts = self._on_chief(lambda: self._rewind(run))
        self._counts = Counter({modes(mode): count for mode, count in counts.items()})

    def next_watched(self, step: int) -> int | None:
        steps = [self._next_save(each, modes.TRAIN, step) for each in self._collections.values()]
        steps += [step] if self._fault else []
        return min((each for each in steps if each is not None), default=None)

    @contextmanager
    def watch(self, view: StepView) -> Iterator[None]:
        mode, cluster = modes(view.mode), view.cluster
        counts = self._counts = self._counts or self._recorded_counts()
        if mode == modes.TRAIN:
            self._stop_if_fired(view.step)
            # Only the chief counts the batches of evaluation, whose shards may differ in length.
            others = cluster.on_chief(lambda: counts[modes.EVAL] + counts[modes.PREDICT])
            step, global_step = view.step, view.step + others
        else:
            step = counts[mode]
            global_step = view.step + counts[modes.EVAL] + counts[modes.PREDICT]
            counts[mode] += 1
        due = [c for c in self._collections.values() if self._next_save(c, mode, step) == step]
        if not due or not (mode == modes.TRAIN or cluster.is_chief):
            yield
            return

        def wanted(name: str) -> bool:
            return any(each.holds(name) for each in due)

        # The outputs have no names until they are computed.
        may_want_outputs = any(each.holds("outputs") or each.patterns for each in due)
        found = list(tensors.before_step(view, wanted, may_want_outputs=may_want_outputs))
        yield
        found += tensors.after_step(view.values(), wanted)
        found += [each for own, each in self._queued if own in (mode, modes.GLOBAL)]
        self._queued = [pair for pair in self._queued if pair[0] not in (mode, modes.GLOBAL)]
        for replica in range(cluster.local_replicas):
            worker = cluster.first_replica + replica
            if worker == 0 or self._all_workers:
                shares = (replica, None) if worker == 0 else (replica,)
                own = [each for each in found if each.replica in shares]
                self._write(StepFile(global_step, mode, step, worker), own, due)
        if mode == modes.TRAIN:
            self._apply_rules()

    def after_step(self, report: StepReport) -> None:
        self._last = report
        self._stop_if_fired(report.step)

    def after_evaluation(self, results: Mapping[str, float]) -> None:
        def record() -> None:
            counts = self._counts or self._recorded_counts()
            last = self._last.values["loss"] if self._last else None
            entry = {**results, "train_loss": last, "eval_steps": counts[modes.EVAL]}
            self._folder.update_record(evaluations=[*self._folder.evaluations(), entry])

        self._on_chief(record)
        self._apply_rules()

    def end(self, report: StepReport | None) -> None:
        """Saves the last step's losses if the run diverged between two saves."""
        run, self._run = self._run, None
        is_chief = run and run.cluster and run.cluster.is_chief
        if is_chief and report and self._counts and not math.isfinite(report.values["loss"]):
            step = report.step - 1
            entry = StepFile(step + self._counts.total(), modes.TRAIN, step, 0)
            if entry not in self._folder.entries():
                found = tensors.after_step(report.values, lambda name: True)
                self._write(entry, found, list(self._collections.values()))
                self._apply_rules()

    def _next_save(self, collection: Collection, mode: modes, step: int) -> int | None:
        return (_as_config(collection.save_config) or self.save_config).next_step(mode, step)

    def _write(self, entry: StepFile, found: Iterable[Captured], due: list[Collection]) -> None:
        arrays: dict[str, Any] = {}
        about = {}
        for each in found:
            name, value = each.name, each.value
            owners = [one for one in due if one.holds(name) or one.holds(name.partition("#")[0])]
            configs = [one.reduction_config or self.reduction_config for one in owners]
            reducible = value.ndim > 0 and value.size > 0 and value.dtype != object
            reductions = sorted({n for one in configs for n in one.names}) if reducible else []
            whole = not reductions or any(one.save_raw_tensor or not one.names for one in configs)
            arrays |= {name: value} if whole else {}
            arrays |= {f"{name}:{n}": config.reduce(value, n) for n in reductions}
            about[name] = {
                "shape": value.shape,
                "collections": sorted({name.partition("/")[0], *(one.name for one in owners)}),
                "whole": whole,
                "reductions": reductions,
                "shared": each.replica is None,
                "relu_axis": each.relu_axis,
                "scaled": each.scaled,
            }
        if entry.worker == 0 and self._folder.record() is None:
            self._folder.update_record()
        self._folder.write(entry, arrays, {"tensors": about})

    def require_known_collections(self) -> None:
        """Raises InputError for a collection that is not built in and has no patterns."""
        for name, collection in self._collections.items():
            if name not in list(config.CollectionKeys) and not collection.patterns:
                raise config.unknown("collection", name, config.CollectionKeys)

    def require_run(self, model_dir: str) -> None:
        """Raises InputError if `out_dir` holds the tensors of a run other than `model_dir`."""
        owner = (self._folder.record() or {}).get("model_dir")
        if owner and self._folder.entries() and not set(owner) & set(self._paths_of(model_dir)):
            raise InputError(
                f"{self.out_dir} holds the tensors of the run in {owner[0]}; use another folder"
            )

    def _paths_of(self, model_dir: str) -> list[str]:
        """Returns two paths: one survives moving the trace, and one moving it with the run."""
        return [os.path.abspath(model_dir), os.path.relpath(model_dir, self.out_dir)]

    def _rewind(self, run: RunInfo) -> dict[modes, int]:
        """Removes what was saved after the checkpoint that the run starts from."""
        self.require_run(run.model_dir)
        entries, start = self._folder.entries(), run.start_step
        kept = [each for each in self._folder.evaluations() if each["global_step"] <= start]
        batches = max((each["eval_steps"] for each in kept), default=0)
        limits = {modes.TRAIN: start, modes.EVAL: batches}
        lost = (each for each in entries if each.mode_step >= limits.get(each.mode, math.inf))
        cut = next(lost, None)
        for entry in reversed(entries):
            is_safe = entry.mode == modes.TRAIN and entry.mode_step < start
            if cut and entry.global_step >= cut.global_step and not is_safe:
                self._folder.remove(entry)
        self._folder.update_record(model_dir=self._paths_of(run.model_dir), evaluations=kept)
        return dict(self._recorded_counts())

    def _recorded_counts(self) -> Counter[modes]:
        """Counts the batches of evaluation and prediction that the trace has recorded."""
        self.require_known_collections()
        evaluations = self._folder.evaluations()
        counts = Counter({modes.EVAL: evaluations[-1]["eval_steps"] if evaluations else 0})
        for entry in self._folder.entries():
            if entry.mode != modes.TRAIN:
                counts[entry.mode] = max(counts[entry.mode], entry.mode_step + 1)
        return counts

    def _on_chief(self, function: Any) -> Any:
        """Runs `function` on the chief. Outside of training, no other worker has hooks."""
        cluster = self._run and self._run.cluster
        return cluster.on_chief(function) if cluster else function()

    def _apply_rules(self) -> None:
        def findings() -> list[str]:
            if self._checker is None:
                self._checker = RuleChecker(Trial(self.out_dir), self._rules, from_start=False)
            return [message for _, message in self._checker.new_findings()]

        for finding in self._on_chief(findings) if self._rules else ():
            _log.warning("%s", finding)
            self._fault = self._fault or (finding if self._stops else None)

    def _stop_if_fired(self, step: int) -> None:
        if fault := self._fault:
            self._fault = None
            raise RuleFired(step, f"stopped by {fault}")


def _as_config(given: SaveConfig | Mapping[modes, SaveConfig] | None) -> SaveConfig | None:
    return SaveConfig(given) if isinstance(given, Mapping) else given
