"""The one driver: cycles of training and evaluation, until a reason to stop, and then an export."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from official.utils import files
from official.utils.errors import Diverged, FolderInUse, InputError, Preempted, RunStopped
from official.utils.export import saved_model
from official.utils.flags import resolution
from official.utils.flags.run_settings import RunSettings
from official.utils.logs import console, hooks_helper, per_class, progress
from official.utils.logs.logger import logger_for_run
from official.utils.logs.metric_hook import EvaluationLogHook
from official.utils.misc.distribution_utils import divide_batch, per_device_batch_size
from official.utils.mlperf import log as mlperf
from official.utils.run import program, references, story
from official.utils.run.estimator import Estimator
from official.utils.run.experiment import Experiment, Outcome
from official.utils.run.records import run_folder
from official.utils.run.records.data_record import DataRecord
from official.utils.run.records.history import Evaluation, History, metrics_of
from official.utils.run.records.model_code import module_of
from official.utils.run_record import EXPORT, RESULT
from official.utils.training.classification import wilson_interval
from official.utils.training.contract import ModeKeys
from official.utils.training.devices import runtime
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.inspection import schedule_checks
from official.utils.training.loop import TrainLoop
from official.utils.training.state.clock import Clock
from official.utils.training.state.lock import locked_by_chief
from official.utils.training.transfer import Stages
from official.utils.training.weights.trained_run import TrainedRun
from official.utils.tuning import profiler

_log = logging.getLogger(__name__)

S = TypeVar("S", bound=RunSettings)
Result = dict[str, Any]

# Keys of result.json that only a process that trained can fill, and a later one keeps.
_SCORE_KEYS = ("metrics", "eval_examples", "accuracy_interval")
_STORY_KEYS = ("stop_reason", "evaluations", "best", "selection", "test")
_SPEED_KEYS = (
    "examples_per_sec",
    "train_seconds",
    "checkpoint_seconds",
    "train_devices",
    "time",
    "mlperf",
)
_EVALUATION_SETTINGS = ("data_dir", "use_synthetic_data", "max_eval_steps")


def run(settings: S, plan: Callable[[S], Experiment]) -> Result:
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
    is_closed = settings.mlperf_log and settings.mlperf_division == "closed"
    is_cache_cleared = bool(is_closed) and mlperf.drop_from_page_cache(settings)
    started_ms = mlperf.now_ms()
    with runtime.python_seeded(settings.seed):
        experiment = plan(settings)
        runtime.keep_freed_memory()  # only now, since reading the data frees much for good
        timer = (
            _mlperf_hook(experiment, started_ms, is_cache_cleared) if settings.mlperf_log else None
        )
        driver = _Driver(main, experiment, config, clock, warning, timer)
        with console.chief_only(driver.cluster.is_chief):
            return driver.evaluate_only() if settings.eval_only else driver.train_and_evaluate()


def set_up(settings: RunSettings) -> tuple[RunConfig, str | None]:
    """Prepares the devices. Returns a config for them, and any warning about them."""
    strategy, warning = runtime.set_up_devices(settings)
    return RunConfig(train_distribute=strategy), warning


class _Driver:
    def __init__(
        self,
        main: str,
        experiment: Experiment,
        config: RunConfig,
        clock: Clock,
        warning: str | None,
        timer: mlperf.MlperfHook | None,
    ) -> None:
        self._main, self.experiment, self._timer = main, experiment, timer
        self.settings = settings = experiment.params
        self.warning = warning
        replicas = config.train_distribute.num_replicas_in_sync
        per_device_batch_size(settings.batch_size, replicas)
        if not settings.eval_only:
            parts = replicas * settings.gradient_accumulation_steps
            divide_batch(settings.batch_size, parts, f"{parts} accumulated parts")
        lack = "a score" if experiment.eval_input_fn else "evaluation data"
        needs_score = {"keep_best": (settings.keep_best and not settings.eval_only) or None}
        needs_score |= settings.values_of(("stop_threshold", "patience", "mlperf_log"))
        for name, value in needs_score.items():
            if value is not None and not (experiment.eval_input_fn and experiment.metric):
                raise InputError(f"{name} needs {lack}, and this run has none")
        self.folder = run_folder.RunFolder(settings.model_dir)
        self.estimator = Estimator(
            experiment.model_fn,
            settings.model_dir,
            config,
            settings.settled(),
            experiment.warm_start,
        )
        self._last_evaluation: Evaluation | None = None
        self.estimator.clock = clock
        self.cluster = self.estimator.cluster
        self.data = DataRecord(experiment, self.folder)
        self.logger = logger_for_run(settings)
        self.hooks = [
            EvaluationLogHook(self.logger, {"data": str(self.data.evaluation)}),
            *hooks_helper.get_train_hooks(
                settings.hooks, model_dir=settings.model_dir, metric_logger=self.logger
            ),
            *self.estimator.capture,
            *profiler.hooks_for(settings),
            *([timer] if timer else []),
        ]

    def train_and_evaluate(self) -> Result:
        settings, folder, on_chief = self.settings, self.folder, self.cluster.on_chief
        end = settings.last_step
        on_chief(self._require_usable_folders)
        # A bad input or warm start must fail before the folder changes.
        train_input_fn = self.experiment.train_input_fn
        if train_input_fn is None:
            raise InputError("there is no training data; give some, or eval_only")
        self.estimator.feed.stacked(train_input_fn, ModeKeys.TRAIN)
        if eval_input_fn := self.experiment.eval_input_fn:
            self.estimator.feed.evaluation(eval_input_fn, settings.max_eval_steps)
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
                if is_over := bool(history.stop_reason() or start >= end):
                    on_chief(self.data.require_nothing_to_learn)
                if is_over and (history.covers(start) or not eval_input_fn):
                    _log.info("This run already finished at step %d; nothing to train.", start)
                    earlier = on_chief(lambda: folder.read(RESULT)) or {}
                    if earlier and self.estimator.code_changed:  # the old code's export stays
                        return earlier | {"code_changed": True}
                else:
                    earlier = on_chief(lambda: start >= end and folder.read(RESULT)) or {}
                    on_chief(lambda: self._start(start, end))
                if eval_input_fn and not history.evaluations:
                    on_chief(self.data.note_evaluation)
                try:
                    self._cycle(loop, history, end)
                except RunStopped as error:
                    stopped = error
            reason = stopped.stop_reason if stopped else history.stop_reason() or "completed"
            result = self._result(reason, history) | _pick(earlier, _SPEED_KEYS)
            kept, checkpoint = history.evaluations[-1] if history.covers(loop.step) else None, None
            if not stopped and TrainedRun.ends_with_best(settings.as_dict(), reason):
                result["selection"] = self._selection(history)
                kept, checkpoint = self._restore_best(history), folder.best.folder
                result |= self._description(kept)
            if loop.step > start:
                result["examples_per_sec"] = loop.pace().examples_per_sec
                result["train_seconds"] = loop.pace().seconds
                result["checkpoint_seconds"] = loop.saver.seconds
                result["train_devices"] = self.cluster.devices
                if self._timer and self._timer.summary:
                    result["mlperf"] = self._timer.summary
                if stopped:
                    result["time"] = self.estimator.clock.report()
            if isinstance(stopped, Diverged):
                result |= {"global_step": stopped.step, "weights_sha256": None}
            on_chief(lambda: folder.write(RESULT, result))  # in case the export fails
            if isinstance(stopped, Preempted) and settings.clean:
                raise Preempted(stopped.step, "it without --clean")
            if stopped:
                raise stopped
            self._finish(result, kept, checkpoint)
            result |= self._test(checkpoint)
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
        self.settings = self.experiment.params
        self.estimator.start_from(head, self.settings.settled())

    def _restore_best(self, history: History) -> Evaluation:
        """Loads the best weights and returns their scores. Calibration has changed the losses."""
        checkpoint = self.folder.best.folder
        if self._calibrator:
            _log.info("Calibrated the probabilities on the same examples, which changes the loss")
            return self._evaluate(None, checkpoint) or {}
        self.estimator.restore(checkpoint)
        return history.best or {}

    @property
    def _calibrator(self) -> Stages | None:
        stages = self.experiment.stages
        return stages if stages and self.settings.calibrate else None

    def _selection(self, history: History) -> Result:
        """Says which weights won, and what the evaluation data was used for besides the score."""
        story.best_is_kept(self.experiment, history)
        step = (history.best or {})["global_step"]
        uses = ["choice of weights", *["calibration"] * bool(self._calibrator)]
        found = {"global_step": step, "data": self.data.scored, "data_used_for": uses}
        stage = {"stage": "all_layers" if step else "head"}
        return found | stage if self.experiment.has_two_stages else found

    def _test(self, checkpoint: str | None) -> Result:
        input_fn, data = self.experiment.test_input_fn, self.experiment.test_data
        if not (input_fn and data):
            return {}
        results = self.estimator.evaluate(input_fn, None, None, checkpoint)
        _log.info("Test on %s, which had no part in any choice: %s", data, story.scores(results))
        return {"test": {"metrics": metrics_of(results), "data": dataclasses.asdict(data)}}

    def _history(self, step: int) -> History:
        """The stored evaluations up to `step`, or none if they are of other data than today's."""
        on_chief, experiment = self.cluster.on_chief, self.experiment
        evaluations = on_chief(lambda: self.folder.evaluations(step))
        if evaluations and experiment.eval_input_fn and on_chief(self.data.evaluation_changed):
            on_chief(lambda: self.data.set_aside(evaluations))
            evaluations = []
        return History(experiment, evaluations)

    def _cycle(self, loop: TrainLoop, history: History, end: int) -> None:
        start = loop.step
        while True:
            is_candidate = self.settings.keep_best and not loop.step
            due = is_candidate or loop.step >= end or self.settings.evaluates_at(loop.step)
            if due and not history.covers(loop.step) and (evaluation := self._evaluate()):
                history.add(evaluation)
                self._draw(evaluation)
                self.cluster.on_chief(lambda: self._record(loop, history))
            if history.stop_reason() or loop.step >= end:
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
        folder, on_chief = self.folder, self.cluster.on_chief
        on_chief(self._require_usable_folders)
        if not (self.estimator.warm_start or on_chief(folder.checkpoints.steps)):
            raise InputError(f"eval_only needs a checkpoint, and {folder.path} has none")
        on_chief(lambda: folder.require_same(self.settings, None, training=False))
        self._warn()
        checkpoint = on_chief(
            lambda: own.checkpoint if (own := TrainedRun.resumed_by(self.settings)) else None
        )
        evaluation = self._evaluate(self.hooks, checkpoint)
        if evaluation is None:
            self.estimator.restore(checkpoint)
        history = History(self.experiment, [evaluation] if evaluation else [])
        result = self._result("completed", history)
        result["data"]["metrics"] = self.data.scored if evaluation else None
        result["eval_only"] = _pick(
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
                    kept = (*_STORY_KEYS, *_SPEED_KEYS, *(() if evaluation else _SCORE_KEYS))
                    result |= _pick(earlier or killed, kept)
                    if not evaluation and "data" in earlier:
                        result["data"] = earlier["data"]
                else:
                    on_chief(self._bind)
                    on_chief(self._keep_evaluated_weights)
                    result["data"]["evaluations"] = result["data"]["metrics"]
                if evaluation:
                    self._draw(evaluation, checkpoint)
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

    def _require_usable_folders(self) -> None:
        experiment = self.experiment
        drawn = [name for stem in experiment.pictures for name in self.folder.pictures(stem)]
        drawn += [per_class.TABLE, per_class.DETAILS] if experiment.classes else []
        self.folder.require_ours([*experiment.files, *experiment.output_names, *drawn])
        for hook in self.estimator.capture:
            hook.require_run(self.settings.model_dir)
        for name in ("model_dir", "export_dir", "benchmark_log_dir", "debug_dir"):
            path = getattr(self.settings, name)
            while path and not files.exists(path) and "://" not in path:
                path = os.path.dirname(path)
            if path and files.exists(path) and not files.is_dir(path):
                raise InputError(f"{name} cannot be a folder: {path} is a file")
            if path and os.path.isdir(path) and not os.access(path, os.W_OK):
                raise InputError(f"{name} cannot be written: no permission for {path}")

    def _prepare_folder(self, starts_again: bool) -> None:
        if starts_again:
            self.folder.clean()
        self.data.require_same_classes()
        self.folder.require_same(self.settings, self.experiment.dataset_name, training=True)
        self.data.require_same_training()

    def _start(self, start: int, end: int) -> None:
        settings, model_fn = self.settings, self.experiment.model_fn
        self._warn()
        if start and (record := self.folder.record()):
            stored = settings.stored_in(record)
            before = settings.settled(**_pick(stored, ("train_epochs", "train_steps")))
            if schedule_checks.warn_if_reshaped(model_fn, before, settings):
                self.folder.update_data(schedule_reshaped=True)
        self._bind()
        if start < end:
            self.folder.withdraw_result()
            self.data.note_training(start)

    def _bind(self) -> None:
        settings, dataset = self.settings, self.experiment.dataset_name
        self.folder.bind(self._main, settings, dataset, self.experiment.files)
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

    def _evaluate(
        self, hooks: list[Any] | None = None, checkpoint: str | None = None
    ) -> Evaluation | None:
        if self.experiment.eval_input_fn is None:
            return None
        self._last_evaluation = results = self.estimator.evaluate(
            self.experiment.eval_input_fn, self.settings.max_eval_steps, hooks, checkpoint
        )
        results |= self._score_without_overlap()
        story.evaluated(self.experiment, self.data.evaluation.origin, results)
        return results

    def _score_without_overlap(self) -> dict[str, float]:
        """The run's score in the last evaluation, without the repeats of training examples."""
        overlap, estimator = self.experiment.overlap, self.estimator
        if not (overlap and overlap.count):
            return {}
        score_fn: Any = self.experiment.model_fn.score_fn
        kept = estimator.evaluation_records, estimator.scored_predictions or {}
        metric = str(self.experiment.metric)
        return overlap.score_without(
            metric, *kept, lambda rows: score_fn(rows, None, self.settings)
        )

    def _draw(self, evaluation: Evaluation, checkpoint: str | None = None) -> None:
        outcome, step = self._outcome(evaluation, checkpoint), evaluation["global_step"]
        for stem, draw in self.experiment.pictures.items():
            self.cluster.on_chief(
                functools.partial(self.folder.write_picture, stem, step, draw(outcome))
            )

    def _outcome(self, evaluation: Evaluation | None, checkpoint: str | None) -> Outcome:
        predict = functools.partial(self.estimator.predict, checkpoint_path=checkpoint)
        is_fresh = evaluation is not None and evaluation is self._last_evaluation
        predictions = self.estimator.scored_predictions if is_fresh else None
        return Outcome(evaluation, predict, predictions, self.data.evaluation)

    def _record(self, loop: TrainLoop, history: History) -> None:
        """In this order, so that a kill in between only makes the rerun evaluate again."""
        loop.saver.wait()
        state = self.estimator.state
        if not loop.step:  # which the loop does not save
            self.folder.checkpoints.save(0, state.snapshot())
        if history.best is history.evaluations[-1]:
            values = state.snapshot()
            if stages := self._calibrator:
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

    def _result(self, stop_reason: str, history: History) -> Result:
        is_current = stop_reason != "completed" or history.covers(self.estimator.state.step)
        last = history.evaluations[-1] if history.evaluations and is_current else {}
        return {
            "stop_reason": stop_reason,
            "global_step": self.estimator.state.step,
            "replicas": self.cluster.replicas,
            "devices": self.cluster.devices,
            **self._description(last),
            "evaluations": history.evaluations,
            "best": history.best,
            "data": self.cluster.on_chief(self.data.for_result),
            "examples_per_sec": None,
            **({"overlap_examples": overlap.count} if (overlap := self.experiment.overlap) else {}),
            **({"code_changed": True} if self.estimator.code_changed else {}),
        }

    def _description(self, evaluation: Evaluation) -> Result:
        """The keys of result.json that describe the weights that the Estimator holds now."""
        return {
            "metrics": metrics_of(evaluation),
            "eval_examples": evaluation.get("eval_examples", 0),
            "accuracy_interval": self._accuracy_interval(evaluation),
            "weights_sha256": self.estimator.state.weights_sha256(),
        }

    def _accuracy_interval(self, evaluation: Evaluation) -> list[float] | None:
        accuracy, count = evaluation.get("accuracy"), evaluation.get("eval_examples")
        if accuracy is None or not (count and 0 <= accuracy <= 1):
            return None
        return wilson_interval(accuracy, min(count, self.experiment.accuracy_examples or count))

    def _per_class(self, evaluation: Evaluation | None, checkpoint: str | None) -> dict[str, str]:
        """The files about each class. It repeats the evaluation if another has come since."""
        classes, input_fn = self.experiment.classes, self.experiment.eval_input_fn
        if not (classes and evaluation and input_fn):
            return {}
        about = per_class.subject(self.data.evaluation, evaluation)
        if evaluation is not self._last_evaluation:
            details = self.folder.file(per_class.DETAILS)
            if self.cluster.on_chief(lambda: per_class.is_about(details, about)):
                return {}
            self.estimator.evaluate(input_fn, self.settings.max_eval_steps, None, checkpoint)
        if not (records := self.estimator.evaluation_records):
            return {}
        if not self.settings.use_synthetic_data:
            per_class.warn_if_poor(classes.names, records)
        return per_class.outputs(classes, records, about)

    def _finish(
        self, result: Result, evaluation: Evaluation | None, checkpoint: str | None = None
    ) -> None:
        """Writes the outputs and the export of the last weights, or of `checkpoint`."""
        folder, on_chief, estimator = self.folder, self.cluster.on_chief, self.estimator
        step = (evaluation or result)["global_step"]
        if evaluation and (interval := self._accuracy_interval(evaluation)):
            shares = (100 * each for each in (evaluation["accuracy"], *interval))
            _log.info("Accuracy is %.1f%%, with a 95%% interval of %.1f%% to %.1f%%", *shares)
        outputs = dict(self.experiment.outputs(self._outcome(evaluation, checkpoint)))
        if outputs := outputs | self._per_class(evaluation, checkpoint):
            on_chief(lambda: folder.write_outputs(outputs))
            for name, copy in self.experiment.copies.items():
                on_chief(functools.partial(files.write_with_folders, copy, outputs[name]))
            _log.info("Wrote %s in %s", ", ".join(outputs), folder.path)
        path = estimator.export_saved_model(folder.file(EXPORT), None, checkpoint)
        if not self.settings.eval_only:
            on_chief(lambda: folder.keep_only_export(path))
        base = self.settings.export_dir
        if base and os.path.abspath(base) != os.path.abspath(folder.file(EXPORT)):
            path = on_chief(lambda: saved_model.copy(path, base))
        _log.info("The SavedModel is in %s", path)
        result["export"] = {"path": path, "global_step": step}


def _mlperf_hook(
    experiment: Experiment, started_ms: int, is_cache_cleared: bool
) -> mlperf.MlperfHook:
    settings, train, held_out = experiment.params, experiment.train_data, experiment.eval_data
    benchmark = experiment.mlperf or mlperf.Benchmark(name=experiment.dataset_name.lower())
    if train and held_out and train.digest == held_out.digest:
        deviations = [*benchmark.deviations, "it trains on the evaluation data"]
        benchmark = dataclasses.replace(benchmark, deviations=deviations)
    return mlperf.MlperfHook(
        settings,
        benchmark,
        dataset=experiment.dataset_name,
        metric=str(experiment.metric),
        higher_is_better=experiment.higher_is_better,
        started_ms=started_ms,
        data_ms=mlperf.now_ms() - started_ms,
        eval_examples=experiment.eval_examples,
        is_resumed=bool(TrainedRun.resumed_by(settings)),
        is_cache_cleared=is_cache_cleared,
    )


def _pick(values: Result, keys: tuple[str, ...]) -> Result:
    return {key: values[key] for key in keys if key in values}
