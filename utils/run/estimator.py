"""tf.estimator's contract, on tf.distribute and Keras 3."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data.input_fn import InputFn, takes_context
from official.utils.data.serving import Serving
from official.utils.debug import attach
from official.utils.errors import InputError, Preempted, first_line
from official.utils.export import saved_model
from official.utils.flags.settings import Settings
from official.utils.logs import console
from official.utils.logs.progress import ProgressLines
from official.utils.logs.summaries import SummaryHook
from official.utils.run.model_in_folder import ModelInFolder
from official.utils.run.records.history import metrics_of
from official.utils.run.records.run_folder import RunFolder
from official.utils.training.contract import ModeKeys
from official.utils.training.devices import runtime
from official.utils.training.hooks import Hooks, RunInfo
from official.utils.training.loop import TrainLoop
from official.utils.training.state import signals
from official.utils.training.state.building import build_networks
from official.utils.training.state.clock import Clock
from official.utils.training.state.lock import locked_by_chief
from official.utils.training.state.saver import Saver
from official.utils.training.weights.layer_state import Adapted
from official.utils.training.weights.names import named_weights

_log = logging.getLogger(__name__)


class Estimator(ModelInFolder):
    """Trains, evaluates and exports a model_fn. Each call starts from the newest checkpoint.

    With several workers, each makes the same calls.
    """

    @property
    def scored_predictions(self) -> dict[str, np.ndarray] | None:
        """The predictions that the last evaluation gave to the model's `score_fn`, if any."""
        return self._inference.scored_predictions

    @property
    def evaluation_records(self) -> dict[str, np.ndarray]:
        """The model_fn's `records` for every example of the last evaluation."""
        return self._inference.records

    def train(
        self,
        input_fn: InputFn,
        hooks: Iterable[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> "Estimator":
        """Takes `steps` more steps, or goes on to step `max_steps`, or until the input ends.

        A hook may stop it sooner.

        Raises:
            Preempted: on SIGTERM or Ctrl-C, after saving.
            Diverged: when the loss is not finite, without saving.
            RuleFired: when a hook's rule stops the run, after saving.
        """
        if steps is not None and max_steps is not None:
            raise InputError("give steps or max_steps, not both")
        for name, value in (("steps", steps), ("max_steps", max_steps)):
            if value is not None and value <= 0:
                raise InputError(f"{name} must be positive; got {value}")
        folder = RunFolder(self.model_dir)  # a main may have bound it to its settings
        if isinstance(self.params, Settings):
            self.cluster.on_chief(lambda: folder.require_same(self.params, None, training=True))
        hooks = [*self._with_capture(hooks), *self._options.training_hooks()]
        progress = ProgressLines(self.config.log_step_count_steps)
        self.clock = Clock()
        listeners = Hooks(self._of_chief(hooks))
        with (
            console.for_python_caller(),
            listeners.told_of_errors(),
            self.training(input_fn, [progress, *hooks]) as loop,
            runtime.python_seeded(self.config.seed + (loop.step << 31)),
        ):
            target = self._options.capped(loop.step + steps if steps else max_steps)
            if target is None or target > loop.step:
                self.cluster.on_chief(folder.withdraw_result)
                self.cluster.on_chief(lambda: self.code.write(self.model_dir))
            if target:
                self._options.warn_if_schedule_ends(self.state.updates, target)
            if not loop.run_until(target) and (steps or max_steps):
                _log.warning("the input ended at step %d, before step %d", loop.step, target)
            if not target:
                self._options.warn_if_schedule_ends(self.state.updates, loop.step)
        self.clock.report()
        reason = "hook" if loop.stopped_by else "completed"
        listeners.notify("after_run", {"stop_reason": reason, "global_step": loop.step})
        return self

    @contextmanager
    def training(self, input_fn: InputFn, hooks: Iterable[Any] = ()) -> Iterator[TrainLoop]:
        """Opens a training loop that keeps its input and its hooks between evaluations.

        Inside, `evaluate`, `predict` and `export_saved_model` use the weights in training.
        """
        cluster, config = self.cluster, self.config
        hooks = [SummaryHook(self.model_dir, config.save_summary_steps), *hooks]
        all_hooks = Hooks(
            hook for hook in hooks if cluster.is_chief or getattr(hook, "on_every_worker", False)
        )
        with (
            locked_by_chief(self.model_dir, cluster),
            signals.stop_request() as stop_request,
            runtime.tensor_float_32(config.tf32),
        ):
            self._weights_token = object()
            self._compare_code()
            found = self._read(lambda: self._checkpoints.load_newest(set_aside=True))
            if found is None:
                self.initialize()
                self.state.start_from_weights()
            else:
                self.state.load(found[1], found[0])
                del found  # or a second copy of the state would stay for as long as training
                if not takes_context(input_fn):
                    _log.warning(
                        "resuming at step %d, but the data order is not exact: an input_fn "
                        "without a `context` parameter starts afresh",
                        self.state.step,
                    )
            self._is_initial = False
            self._forget_outdated_steps()
            self._loop = loop = TrainLoop(
                state=self.state,
                train_step=self.train_step,
                open_input=lambda step: self.feed.training(input_fn, step),
                recompute_batch_norm=self._batch_norm_recomputer(input_fn),
                saver=Saver(
                    self.state, self._checkpoints, config, writes=cluster.is_chief, clock=self.clock
                ),
                hooks=all_hooks,
                cluster=cluster,
                config=config,
                stop_request=stop_request,
                clock=self.clock,
            )
            try:
                all_hooks.notify("begin", self.run_info())
                yield loop
            finally:
                self._loop = None
                try:
                    loop.saver.wait()
                finally:
                    loop.close_input()
                    all_hooks.notify("end", loop.last_report)

    def run_info(self) -> RunInfo:
        """What a hook's `begin` is told."""
        params, cluster = self.params, self.cluster
        values = params.as_dict() if isinstance(params, Settings) else params
        settings = dict(values) if isinstance(values, Mapping) else {}
        step = self.state.step
        return RunInfo(self.model_dir, step, self.networks, cluster.replicas, cluster, settings)

    def _batch_norm_recomputer(self, input_fn: InputFn) -> Callable[[], None] | None:
        """It reads the start of the training input, and at most one epoch of it."""
        if not (limit := self.config.bn_recompute_examples):
            return None
        limit = min(limit, getattr(self.params, "num_train_examples", None) or limit)
        open_input = functools.partial(self.feed.training, input_fn, 0)
        return functools.partial(self.train_step.recompute_batch_norm, open_input, limit)

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Iterable[Any] | None = None,
        checkpoint_path: files.PathLike | None = None,
        eval_sets: Mapping[str, InputFn] = {},
    ) -> dict[str, Any]:
        """Returns the loss and the metrics, with `global_step` and `eval_examples`.

        Each example counts once, on any number of replicas. `steps` limits the batches of each
        set. The results of further `eval_sets` are named SET/METRIC.
        """
        steps, loop = steps or self._options.eval_steps, self._loop
        further = {name: self.feed.evaluation(each, steps) for name, each in eval_sets.items()}
        batches = self.feed.evaluation(input_fn, steps)
        own = hooks if loop else [SummaryHook(self.model_dir, None), *self._with_capture(hooks)]
        named = Hooks(() if loop else self._of_chief(self._options.named_hooks()))
        listeners = Hooks([*(loop.hooks if loop else named), *self._of_chief(own)])
        with named.told_of_errors():
            with self.clock.on("evaluation"), self._weights_of(checkpoint_path):
                named.notify("begin", self.run_info())
                listeners.notify("before_evaluation", self.state.step)
                of_further = {
                    f"{name}/{key}": value
                    for name, each in further.items()
                    for key, value in self._scores(each, Hooks(()), name).items()
                }
                results = self._scores(batches, listeners) | of_further  # last, to keep its records
            results["global_step"] = step = self.state.step
            listeners.notify("after_evaluation", results)
        if loop:
            loop.hooks.stopped_by = loop.hooks.stopped_by or listeners.stopped_by
        named.notify("end", None)
        named.notify("after_run", {"global_step": step, "metrics": metrics_of(results)})
        return results

    def _scores(self, batches: tf.data.Dataset, watchers: Hooks, name: str = "") -> dict[str, Any]:
        interrupted = self._loop.stop_request.is_set if self._loop else lambda: False
        if (results := self._inference.evaluate(batches, watchers, interrupted, name)) is None:
            raise Preempted(self.state.step)
        return results

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Iterable[str] | None = None,
        checkpoint_path: files.PathLike | None = None,
        yield_single_examples: bool = True,
        hooks: Iterable[Any] | None = None,
    ) -> Iterator[dict[str, np.ndarray]]:
        """Returns an iterator over a dict of predictions for each example, or each batch, in order.

        The checkpoint is read and the input opened by this call, so their faults are raised here.
        """
        if self._loop:
            self._require_no_path(checkpoint_path)
            holding: Callable[[], Any] = self.state.averaged
        else:
            self.restore(checkpoint_path, allow_untrained=False)
            holding = nullcontext
        batches = self.feed.stacked(input_fn, ModeKeys.PREDICT)
        own = Hooks(self._of_chief(hooks if self._loop else self._with_capture(hooks)))
        put_back = (lambda: None) if self._loop else self._keeper_of_weights()
        predicted = self._inference.predict(batches, own)

        def each_batch() -> Iterator[dict[str, np.ndarray]]:
            with holding():
                while True:
                    put_back()
                    with runtime.tensor_float_32(self.config.tf32):
                        batch = next(predicted, None)
                    if batch is None:
                        return
                    yield batch

        return _selected(each_batch(), list(predict_keys or ()), yield_single_examples)

    def export_saved_model(
        self,
        export_dir_base: files.PathLike,
        serving: Serving | None = None,
        checkpoint_path: files.PathLike | None = None,
    ) -> str:
        """Writes a SavedModel to a new, numbered folder in `export_dir_base`, and returns that."""
        if not isinstance(serving, Serving | None):
            raise InputError(
                "a serving_input_receiver_fn is replaced by a Serving: give "
                "Serving(inputs=TENSOR_SPECS, preprocess=FUNCTION), or nothing to take the features"
            )
        if serving is None and self.model_fn.serving_fn:
            serving = self.model_fn.serving_fn(self.params)
        chosen = serving or Serving(
            self.feed.features_spec or self.model_fn.input_spec(self.networks)
        )
        if chosen.inputs is None:
            raise InputError("the input's shape is unknown: give a Serving, or evaluate first")

        def export() -> str:
            params = self.params.for_export() if isinstance(self.params, Settings) else self.params
            networks = self.networks
            if params is not self.params:
                with runtime.python_seeded(self.config.seed):
                    networks = build_networks(self.model_fn, params, self.config)
                Adapted(networks).assign(named_weights(networks), self._weights())
            base, step = os.fspath(export_dir_base), self.state.step
            return saved_model.write(base, self.model_fn, params, networks, chosen, step)

        with self._weights_of(checkpoint_path, allow_untrained=False):
            return self.cluster.on_chief(export)

    def export_savedmodel(
        self, export_dir_base: files.PathLike, serving_input_receiver_fn: Any = None
    ) -> str:
        """TensorFlow 1's spelling of `export_saved_model`."""
        return self.export_saved_model(export_dir_base, serving_input_receiver_fn)

    def rehearse(self, train_input_fn: InputFn, eval_input_fn: InputFn) -> None:
        """Traces and compiles the steps on synthetic batches, and then puts the state back.

        It reads no example. Later calls with these inputs start without that delay.
        """
        self._forget_outdated_steps()
        before, examples = self.state.snapshot(), self.state.examples.numpy()
        try:
            with self.feed.synthetic(), runtime.tensor_float_32(self.config.tf32):
                self.train_step.run(batches := self.feed.training(train_input_fn, 0), 1)
                self._inference.rehearse(self.feed.stacked(eval_input_fn, ModeKeys.EVAL))
            specs = tf.nest.flatten(batches.element_spec, expand_composites=True)
            if self.config.xla and not all(each.shape.is_fully_defined() for each in specs):
                _log.warning("XLA compiles for each shape of batch, and most of that comes later")
        except (tf.errors.InvalidArgumentError, NotImplementedError) as error:
            _log.warning("the steps are compiled later, on real data: %s", first_line(error))
        self.state.load(before, "the initial state")
        self.state.examples.assign(examples)

    def _of_chief(self, hooks: Iterable[Any] | None) -> list[Any]:
        return list(hooks or ()) if self.cluster.is_chief else []

    def _with_capture(self, hooks: Iterable[Any] | None) -> list[Any]:
        """Adds the hook that params or the environment ask for, unless one is given."""
        hooks = list(hooks or ())
        if any(isinstance(hook, attach.EstimatorHook) for hook in hooks):
            return hooks
        return [*hooks, *self.capture]

    @functools.cached_property
    def capture(self) -> list[Any]:
        return attach.hooks_for(self.params)


def _selected(
    batches: Iterator[dict[str, np.ndarray]], keys: list[str], single_examples: bool
) -> Iterator[dict[str, np.ndarray]]:
    for batch in batches:
        if unknown := [key for key in keys if key not in batch]:
            raise InputError(f"no prediction is named {unknown[0]!r}; see {list(batch)}")
        chosen = {key: batch[key] for key in keys or batch}
        if single_examples:
            rows = zip(*chosen.values(), strict=True)
            yield from (dict(zip(chosen, row, strict=True)) for row in rows)
        else:
            yield chosen
