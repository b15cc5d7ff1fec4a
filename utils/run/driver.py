"""The one driver: cycles of training and evaluation, until a reason to stop, and then an export."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from official.utils.errors import Diverged, FolderInUse, InputError, Preempted, RunStopped
from official.utils.flags import resolution
from official.utils.flags.run_settings import RunSettings
from official.utils.logs import console, progress
from official.utils.logs.logger import BaseBenchmarkLogger, logger_for_run
from official.utils.logs.metric_hook import EvaluationLogHook
from official.utils.mlperf import log as mlperf
from official.utils.run import program, references, run_hooks, story
from official.utils.run.driving import checks, outputs
from official.utils.run.driving import result as results
from official.utils.run.driving.context import RunContext
from official.utils.run.driving.evaluator import Evaluator
from official.utils.run.driving.result import Result, pick
from official.utils.run.estimator import Estimator
from official.utils.run.experiment import Experiment
from official.utils.run.records import run_folder
from official.utils.run.records.data_record import DataRecord
from official.utils.run.records.history import Evaluation, History
from official.utils.run.records.model_code import module_of
from official.utils.run_record import RESULT
from official.utils.training.contract import ModeKeys
from official.utils.training.devices import runtime
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.hooks import Hooks
from official.utils.training.inspection import schedule_checks
from official.utils.training.loop import TrainLoop
from official.utils.training.state.clock import Clock
from official.utils.training.state.lock import locked_by_chief
from official.utils.training.transfer import Stages
from official.utils.training.weights.trained_run import TrainedRun
from official.utils.tuning import profiler

_log = logging.getLogger(__name__)

S = TypeVar("S", bound=RunSettings)

_STOP = "stopped_by_hook"
_EVALUATION_SETTINGS = ("data_dir", "use_synthetic_data", "max_eval_steps")


def run(settings: S, plan: Callable[[S], Experiment], hooks: Iterable[Any] = ()) -> Result:
    """Runs or resumes an experiment and returns what it writes to result.json.

    `plan` reads the data. It is called once the devices are set up, since it may run ops.

    Raises:
        InputError: for bad settings or data.
        Preempted, Diverged, RuleFired: after result.json is written.
    """
    clock = Clock(program.started_at())
    main = module_of(plan)
    settings = resolution.resolve(type(settings), settings, main=main)
    config, warning = set_up(settings)
    logger = logger_for_run(settings)
    own_hooks = Hooks([*run_hooks.named(settings, logger), *hooks])
    is_closed = settings.mlperf_log and settings.mlperf_division == "closed"
    is_cache_cleared = bool(is_closed) and mlperf.drop_from_page_cache(settings)
    started_ms = mlperf.now_ms()
    with runtime.python_seeded(settings.seed):
        experiment = plan(settings)
        runtime.keep_freed_memory()  # only now, since reading the data frees much for good
        timer = (
            run_hooks.mlperf_hook(experiment, started_ms, is_cache_cleared)
            if settings.mlperf_log
            else None
        )
        driver = _Driver(main, experiment, config, clock, warning, timer, logger, own_hooks)
        with console.chief_only(driver.cluster.is_chief), driver.own_hooks.told_of_errors():
            result = driver.evaluate_only() if settings.eval_only else driver.train_and_evaluate()
    driver.own_hooks.notify("after_run", result)
    return result


def set_up(settings: RunSettings) -> tuple[RunConfig, str | None]:
    """Prepares the devices. Returns a config for them, and any warning about them."""
    strategy, warning = runtime.set_up_devices(settings)
    return RunConfig(train_distribute=strategy), warning


class _Driver(RunContext):
    def __init__(
        self,
        main: str,
        experiment: Experiment,
        config: RunConfig,
        clock: Clock,
        warning: str | None,
        timer: mlperf.MlperfHook | None,
        logger: BaseBenchmarkLogger,
        own_hooks: Hooks,
    ) -> None:
        settings = experiment.params
        checks.require_runnable(experiment, config.train_distribute.num_replicas_in_sync)
        folder = run_folder.RunFolder(settings.model_dir)
        estimator = Estimator(
            experiment.model_fn, folder.path, config, settings.settled(), experiment.warm_start
        )
        estimator.clock, estimator.train_input_fn = clock, experiment.train_input_fn
        super().__init__(experiment, estimator, folder, DataRecord(experiment, folder))
        self._main, self._timer, self.warning, self.logger = main, timer, warning, logger
        self.cluster = estimator.cluster
        self.evaluator = Evaluator(self)
        self.own_hooks = own_hooks if self.cluster.is_chief else Hooks(())
        """The hooks that the user chose, which are also told how the run ends."""
        self.hooks = [
            EvaluationLogHook(logger, {"data": str(self.data.evaluation)}),
            *own_hooks,
            *estimator.capture,
            *profiler.hooks_for(settings),
            *([timer] if timer else []),
        ]

    def train_and_evaluate(self) -> Result:
        settings, folder, on_chief = self.settings, self.folder, self.on_chief
        end = settings.last_step
        on_chief(lambda: checks.require_usable_folders(self))
        # A bad input or warm start must fail before the folder changes.
        train_input_fn = self.experiment.train_input_fn
        if train_input_fn is None:
            raise InputError("there is no training data; give some, or eval_only")
        self.estimator.feed.stacked(train_input_fn, ModeKeys.TRAIN)
        if eval_input_fn := self.experiment.eval_input_fn:
            for each in (*self.experiment.eval_sets.values(), eval_input_fn):
                self.estimator.feed.evaluation(each, settings.max_eval_steps)
        starts_again = settings.clean or on_chief(self.data.calls_for_restart)
        if starts_again or not on_chief(folder.checkpoints.steps):
            self.estimator.initialize()
            if (stages := self.experiment.stages) and settings.fit_head:
                self._fit_head(stages)
                train_input_fn = self.experiment.train_input_fn or train_input_fn
            if self._timer and eval_input_fn:
                self.estimator.rehearse(train_input_fn, eval_input_fn)
        with locked_by_chief(folder.path, self.cluster):
            on_chief(lambda: self._prepare_folder(starts_again))
            hooks = [progress.for_console(settings.log_step_count_steps, end), *self.hooks]
            stopped: RunStopped | None = None
            with self.estimator.training(train_input_fn, hooks) as loop:
                start = loop.step
                history = self._history(start)
                self._keep_stop_by_hook(loop, end)
                if is_over := bool(history.stop_reason() or loop.stopped_by or start >= end):
                    on_chief(self.data.require_nothing_to_learn)
                if is_over and (history.covers(start) or not eval_input_fn):
                    story.already_finished(loop)
                    earlier = on_chief(lambda: folder.read(RESULT)) or {}
                    if earlier and self.estimator.code_changed:  # the old code's export stays
                        return earlier | {"code_changed": True}
                else:
                    earlier = on_chief(lambda: start >= end and folder.read(RESULT)) or {}
                    on_chief(lambda: self._start(loop, end))
                if eval_input_fn and not history.evaluations:
                    on_chief(self.data.note_evaluation)
                try:
                    self._cycle(loop, history, end)
                except RunStopped as error:
                    stopped = error
            reason = history.stop_reason() or ("hook" if loop.stopped_by else "completed")
            reason = stopped.stop_reason if stopped else reason
            result = results.of_run(self, reason, history) | pick(earlier, results.WORK_KEYS)
            kept, checkpoint = history.evaluations[-1] if history.covers(loop.step) else None, None
            if not stopped and TrainedRun.ends_with_best(settings.as_dict(), reason):
                story.best_is_kept(self.experiment, history)
                result["selection"] = results.selection(self, history)
                kept, checkpoint = self._restore_best(history), folder.best.folder
                result |= results.of_weights(self, kept)
            if loop.step > start:
                result |= results.of_speed(loop)
                if self._timer and self._timer.summary:
                    result["mlperf"] = self._timer.summary
                if stopped:
                    result["time"] = self.estimator.clock.report()
            if isinstance(stopped, Diverged):
                result |= {"global_step": stopped.step, "weights_sha256": None}
            on_chief(lambda: folder.write(RESULT, result))  # in case the export fails
            if stopped:
                self.own_hooks.notify("after_run", result)
            if isinstance(stopped, Preempted) and settings.clean:
                raise Preempted(stopped.step, "it without --clean")
            if stopped:
                raise stopped
            self._finish(result, kept, checkpoint)
            result |= self.evaluator.test(checkpoint)
            if loop.step > start:
                result["time"] = self.estimator.clock.report()
            on_chief(lambda: folder.write(RESULT, result))
        story.stopped(self.experiment, result)
        return result

    def _fit_head(self, stages: Stages) -> None:
        """The first stage. What it measures becomes settings of the run, which a rerun reads."""
        cluster, networks = self.cluster, self.estimator.networks
        head = cluster.arrays_from_chief(lambda: stages.fitted_head(networks))
        measured = cluster.on_chief(lambda: stages.measured_settings(networks))
        self.experiment = self.experiment.with_settings(**measured)
        self.estimator.start_from(head, self.settings.settled())

    def _restore_best(self, history: History) -> Evaluation:
        """Loads the best weights and returns their scores. Calibration has changed the losses."""
        checkpoint = self.folder.best.folder
        if self.calibrator:
            _log.info("Calibrated the probabilities on the same examples, which changes the loss")
            return self.evaluator.evaluate(None, checkpoint) or {}
        self.estimator.restore(checkpoint)
        return history.best or {}

    def _history(self, step: int) -> History:
        """The stored evaluations up to `step`, or none if they are of other data than today's."""
        on_chief, experiment = self.on_chief, self.experiment
        evaluations = on_chief(lambda: self.folder.evaluations(step))
        if evaluations and experiment.eval_input_fn and on_chief(self.data.evaluation_changed):
            on_chief(lambda: self.data.set_aside(evaluations))
            evaluations = []
        return History(experiment, evaluations)

    def _keep_stop_by_hook(self, loop: TrainLoop, end: int) -> None:
        """Records a hook's stop, which holds for a rerun with that hook and the same length."""

        def stop(hook: str | None) -> dict[str, Any]:
            return {"hook": hook, "global_step": loop.step, "last_step": end}

        def earlier() -> str | None:
            names, stored = (type(hook).__name__ for hook in self.hooks), self.data.stored(_STOP)
            return next((name for name in names if stop(name) == stored), None)

        loop.stopped_by = self.on_chief(earlier)
        loop.on_stop = lambda: self.on_chief(
            lambda: self.folder.update_data(**{_STOP: stop(loop.stopped_by)})
        )

    def _cycle(self, loop: TrainLoop, history: History, end: int) -> None:
        start = loop.step
        while True:
            is_candidate = self.settings.keep_best and not loop.step
            is_last = loop.step >= end or loop.stopped_by
            due = is_candidate or is_last or self.settings.evaluates_at(loop.step)
            if due and not history.covers(loop.step) and (evaluation := self.evaluator.evaluate()):
                history.add(evaluation)
                loop.heed_hooks()
                self.evaluator.show_samples(evaluation)
                self.on_chief(lambda: self._record(loop, history))
            if history.stop_reason() or is_last or loop.stopped_by:
                return
            if loop.step == start:
                story.training_starts(self.experiment, self.cluster, start, end)
            upcoming = self.settings.next_evaluation(loop.step)
            target = min(end, upcoming) if self.experiment.eval_input_fn else end
            ended_at = None
            while not loop.run_until(target):
                if loop.step == ended_at:
                    raise InputError("the training input holds no batch")
                ended_at = loop.step

    def evaluate_only(self) -> Result:
        """Changes no checkpoint, and may run beside the process that is training."""
        folder, on_chief = self.folder, self.on_chief
        on_chief(lambda: checks.require_usable_folders(self))
        if not (self.estimator.warm_start or on_chief(folder.checkpoints.steps)):
            raise InputError(f"eval_only needs a checkpoint, and {folder.path} has none")
        on_chief(lambda: folder.require_same(self.settings, None, training=False))
        self._warn()
        checkpoint = on_chief(
            lambda: own.checkpoint if (own := TrainedRun.resumed_by(self.settings)) else None
        )
        self.own_hooks.notify("begin", self.estimator.run_info())
        evaluation = self.evaluator.evaluate(self.hooks, checkpoint)
        self.own_hooks.notify("end", None)
        if evaluation is None:
            self.estimator.restore(checkpoint)
        history = History(self.experiment, [evaluation] if evaluation else [])
        result = results.of_run(self, "completed", history)
        result["data"]["metrics"] = self.data.scored if evaluation else None
        result["eval_only"] = pick(
            self.settings.as_dict(), _EVALUATION_SETTINGS + self.settings.evaluation_settings
        )
        if self.estimator.code_changed:
            _log.warning(
                "result.json and the export stay those of the old code. To export with the new, "
                "give this folder as pretrained_model_checkpoint_path, and another model_dir"
            )
            return result
        try:
            with locked_by_chief(folder.path, self.cluster):
                earlier = on_chief(lambda: folder.read(RESULT)) or {}
                if on_chief(lambda: bool(folder.resumed_record())):
                    killed = {"stop_reason": "preempted"}  # what has no result.json did not finish
                    kept = (
                        *results.STORY_KEYS,
                        *results.WORK_KEYS,
                        *(() if evaluation else results.SCORE_KEYS),
                    )
                    result |= pick(earlier or killed, kept)
                    if not evaluation and "data" in earlier:
                        result["data"] = earlier["data"]
                else:
                    on_chief(self._bind)
                    on_chief(self._keep_evaluated_weights)
                    result["data"]["evaluations"] = result["data"]["metrics"]
                if evaluation:
                    self.evaluator.show_samples(evaluation, checkpoint)
                self._finish(result, evaluation, checkpoint)
                result.setdefault("time", self.estimator.clock.report())
                on_chief(lambda: folder.write(RESULT, result))
        except FolderInUse as error:
            if evaluation is None:  # then the outputs were all that was asked for
                raise
            _log.warning("%s, so result.json, other outputs and the export are left to it", error)
        return result

    def _keep_evaluated_weights(self) -> None:
        """Copies others' weights into the folder, so that it can be opened without them."""
        values = self.estimator.state.snapshot().items()
        kept = {name: value for name, value in values if not name.startswith("optimizers/")}
        self.folder.best.save(self.estimator.state.step, kept)

    def _prepare_folder(self, starts_again: bool) -> None:
        if starts_again:
            self.folder.clean()
        self.data.require_same_classes()
        self.folder.require_same(self.settings, self.experiment.dataset_name, training=True)
        self.data.require_same_training()

    def _start(self, loop: TrainLoop, end: int) -> None:
        settings, model_fn, start = self.settings, self.experiment.model_fn, loop.step
        self._warn()
        if start and (record := self.folder.record()):
            stored = settings.stored_in(record)
            before = settings.settled(**pick(stored, ("train_epochs", "train_steps")))
            if schedule_checks.warn_if_reshaped(model_fn, before, settings):
                self.folder.update_data(schedule_reshaped=True)
        self._bind()
        if start < end:
            self.folder.withdraw_result()
            self.data.note_training(start)
        if not loop.stopped_by and self.data.stored(_STOP):
            self.folder.update_data(**{_STOP: None})

    def _bind(self) -> None:
        settings, dataset = self.settings, self.experiment.dataset_name
        replaced = self.experiment.model_fn.replaced_settings
        self.folder.bind(self._main, settings, dataset, self.experiment.files, replaced)
        self.estimator.code.write(self.folder.path)
        name = "+".join(self.estimator.networks)
        self.logger.log_run_info(name, dataset, settings.as_dict(), settings.benchmark_test_id)

    def _warn(self) -> None:
        if self.warning:
            console.warn_prominently(self.warning)
        if self.settings.use_synthetic_data:
            _log.warning("the data is synthetic: only this run's speed means anything")
        elif overlap := self.experiment.overlap:
            overlap.warn(self.data.evaluation.origin)

    def _record(self, loop: TrainLoop, history: History) -> None:
        """In this order, so that a kill in between only makes the rerun evaluate again."""
        loop.saver.wait()
        state = self.estimator.state
        if not loop.step:  # which the loop does not save
            self.folder.checkpoints.save(0, state.snapshot())
        if history.best is history.evaluations[-1]:
            values = state.snapshot()
            if stages := self.calibrator:
                with state.averaged():
                    values = stages.calibrated(state.networks, values)
            self.folder.best.save(loop.step, values)
        self.data.note_evaluation()
        self.folder.write(run_folder.EVALUATIONS, history.evaluations)
        reference = references.matching(self.folder)
        if reference and (theirs := reference.nearest(loop.step)):
            step = theirs["global_step"]
            _log.info(
                "The reference run %s had at step %d: %s", reference, step, story.scores(theirs)
            )

    def _finish(
        self, result: Result, evaluation: Evaluation | None, checkpoint: str | None
    ) -> None:
        """Writes the outputs and the export of the last weights, or of `checkpoint`."""
        outputs.write(self, self.evaluator, evaluation, checkpoint)
        if self.settings.export:
            step = (evaluation or result)["global_step"]
            result["export"] = {"path": outputs.export(self, checkpoint), "global_step": step}
