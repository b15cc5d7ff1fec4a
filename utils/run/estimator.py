"""tf.estimator's contract, on tf.distribute and Keras 3."""

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils import files, run_record, shipped_weights
from official.utils.data.input_fn import InputFn, takes_context
from official.utils.data.serving import Serving
from official.utils.debug import attach
from official.utils.errors import InputError, Preempted, first_line
from official.utils.export import saved_model
from official.utils.flags.settings import Settings
from official.utils.logs.progress import ProgressLines
from official.utils.logs.summaries import SummaryHook
from official.utils.run.estimator_options import EstimatorOptions
from official.utils.run.records.model_code import ModelCode
from official.utils.run.records.run_folder import RunFolder
from official.utils.training.contract import ModeKeys, Networks
from official.utils.training.devices import runtime
from official.utils.training.devices.cluster import Cluster
from official.utils.training.devices.feed import Feed
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.hooks import Hooks, RunInfo
from official.utils.training.loop import TrainLoop
from official.utils.training.model_fn import ModelFn, require_decorated
from official.utils.training.state import signals
from official.utils.training.state.building import build_networks
from official.utils.training.state.clock import Clock
from official.utils.training.state.lock import locked_by_chief
from official.utils.training.state.saver import Saver
from official.utils.training.state.train_state import TrainState
from official.utils.training.step.inference import Inference
from official.utils.training.step.train_step import TrainStep
from official.utils.training.weights import checkpoints, trained_run
from official.utils.training.weights.checkpoints import Values
from official.utils.training.weights.layer_state import Adapted
from official.utils.training.weights.names import named_weights
from official.utils.training.weights.warm_start import WarmStart

_log = logging.getLogger(__name__)


class Estimator:
    """Trains, evaluates and exports a model_fn. Each call starts from the newest checkpoint.

    With several workers, each makes the same calls.
    """

    def __init__(
        self,
        model_fn: ModelFn,
        model_dir: files.PathLike | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: WarmStart | files.PathLike | None = None,
    ) -> None:
        """Builds the networks and their optimizers.

        Args:
            model_fn: a function that is decorated with `@model`.
            model_dir: the folder of the checkpoints. By default it is that of `config` or of
                `params`, or else a temporary one.
            config: where and how to run. What it gives overrides `params`.
            params: a settings object, a dict or parsed flags, resolved as a main resolves them.
            warm_start_from: the initial weights, which count until there is a checkpoint.

        Raises:
            InputError: for a bad setting, or one that only a main acts on, such as `patience`.
        """
        require_decorated(model_fn)
        config = config or RunConfig()
        self._named_dir = _choose_model_dir(model_dir, config, model_fn.given_in(params))
        self.model_dir = self._named_dir or tempfile.mkdtemp(prefix="official-")
        config = config.replace(model_dir=self.model_dir)
        cls = type(params) if isinstance(params, Settings) else model_fn.settings
        params = model_fn.resolve(params, config.overrides_for(cls) if cls else {})
        model_fn, params = model_fn.data_fn(model_fn, params)
        self.model_fn, self.params = model_fn, params
        self.config = config = config.completed_by(self.params)
        self._options = EstimatorOptions(self.params)
        if isinstance(warm_start_from, str | os.PathLike):
            warm_start_from = WarmStart(os.fspath(warm_start_from))
        self.warm_start = warm_start_from or model_fn.initial_weights(self.params)
        self.cluster = Cluster(self._options.strategy(config.train_distribute))
        if self.cluster.devices[0].startswith("GPU"):
            runtime.warn_of_newer_gpus()
        self.feed = Feed(self.cluster, config, model_fn, self.params)
        self._checkpoints = checkpoints.Checkpoints(
            files.join(self.model_dir, run_record.CHECKPOINTS), keep=config.keep_checkpoint_max
        )
        self._loop: TrainLoop | None = None
        self._weights_token = object()
        self._compared_code: bool | None = None
        self.clock = Clock()
        self._build()

    @property
    def networks(self) -> Networks:
        """The Keras networks, with the weights that the last call left in them."""
        return self.state.networks

    @property
    def scored_predictions(self) -> dict[str, np.ndarray] | None:
        """The predictions that the last evaluation gave to the model's `score_fn`, if any."""
        return self._inference.scored_predictions

    @property
    def evaluation_records(self) -> dict[str, np.ndarray]:
        """The model_fn's `records` for every example of the last evaluation."""
        return self._inference.records

    @functools.cached_property
    def code(self) -> ModelCode:
        """The fingerprint of the model's code, which `model_dir` keeps once it is trained."""
        return ModelCode.of(self.model_fn, self.params)

    @property
    def code_changed(self) -> bool:
        """Whether it has read a checkpoint of `model_dir` that other code had trained."""
        return bool(self._compared_code)

    def _compare_code(self) -> None:
        if self._compared_code is None:
            self._compared_code = self.cluster.on_chief(
                lambda: bool(self._checkpoints.steps()) and self.code.compare_with(self.model_dir)
            )

    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest whole checkpoint, or None if there is none."""
        return self.cluster.on_chief(self._checkpoints.newest)

    def train(
        self,
        input_fn: InputFn,
        hooks: Iterable[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> "Estimator":
        """Takes `steps` more steps, or goes on to step `max_steps`, or until the input ends.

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
        with (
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
                run = RunInfo(self.model_dir, loop.step, self.networks, cluster.replicas, cluster)
                all_hooks.notify("begin", run)
                yield loop
            finally:
                self._loop = None
                try:
                    loop.saver.wait()
                finally:
                    all_hooks.notify("end", loop.last_report)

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
    ) -> dict[str, Any]:
        """Returns the loss and the metrics, with `global_step` and `eval_examples`.

        Each example counts once, on any number of replicas. `steps` limits the batches.
        """
        batches = self.feed.evaluation(input_fn, steps or self._options.eval_steps)
        loop = self._loop
        own = hooks if loop else [SummaryHook(self.model_dir, None), *self._with_capture(hooks)]
        listeners = Hooks([*(loop.hooks if loop else ()), *self._of_chief(own)])
        with self.clock.on("evaluation"), self._weights_of(checkpoint_path):
            listeners.notify("before_evaluation", self.state.step)
            results = self._inference.evaluate(
                batches,
                listeners,
                interrupted=loop.stop_request.is_set if loop else lambda: False,
            )
        if results is None:
            raise Preempted(self.state.step)
        results["global_step"] = self.state.step
        listeners.notify("after_evaluation", results)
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

    def _keeper_of_weights(self) -> Callable[[], None]:
        """A function that puts the present weights back, if another call has replaced them."""
        state, step, token = self.state, self.state.step, self._weights_token
        weights = self._weights()

        def put_back() -> None:
            if self._weights_token is not token:
                if self._loop:
                    raise InputError("predictions from before training cannot be read during it")
                state.assign_weights(weights)
                state.global_step.assign(step)
                self._weights_token, self._is_initial = token, False

        return put_back

    def _weights(self) -> Values:
        weights = {name: each.numpy() for name, each in self.state.weights.items()}
        return weights | self.state.adapted.snapshot()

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

    def _build(self) -> None:
        self.state = TrainState(self.model_fn, self.params, self.config, self.cluster.strategy)
        self._is_initial, self._traced_for = True, ""
        self._is_warm = self._is_wholly_warm = False
        self._forget_outdated_steps()

    def _forget_outdated_steps(self) -> None:
        """A traced step has vocabularies and a Normalization's moments as constants."""
        model_fn, params, config, cluster = self.model_fn, self.params, self.config, self.cluster
        if (fingerprint := self.state.adapted.fingerprint()) != self._traced_for:
            self._traced_for = fingerprint
            self.train_step: TrainStep = TrainStep(model_fn, params, config, cluster, self.state)
            self._inference = Inference(model_fn, params, config, cluster, self.state)

    def initialize(self) -> None:
        """Puts the initial weights in place. Other methods do so when there is no checkpoint."""
        self.cluster.on_chief(self._require_no_older_run)
        if not self._is_initial:
            self._build()
        if self.warm_start and not self._is_warm:
            source = self.warm_start.source
            if self._options.only_evaluates and (folder := run_record.folder_of(source)):
                self.cluster.on_chief(lambda: self.code.require_own_functions_of(folder))
            self._is_warm, self._is_wholly_warm = True, self.warm_start.apply(self.state)

    def start_from(self, weights: Values, params: Any) -> None:
        """Changes some initial weights, and the settings that the optimizers are built from."""
        weights = self._weights() | weights
        if params != self.params:
            self.params = params
            self._build()
        self.state.assign_weights(weights)
        self._is_warm = True

    def _require_no_older_run(self) -> None:
        """Starting afresh beside tf.estimator's checkpoints would look like resuming from them."""
        old, source = checkpoints.of_tf_estimator(self.model_dir), self.warm_start
        if old and not (
            source and os.path.abspath(source.source).startswith(os.path.abspath(self.model_dir))
        ):
            raise InputError(
                f"{self.model_dir} holds tf.estimator's checkpoint {os.path.basename(old)}, which "
                "cannot be resumed. Give another model_dir, and this one as the initial weights"
            )

    def restore(
        self, checkpoint_path: files.PathLike | None = None, *, allow_untrained: bool = True
    ) -> None:
        """Puts a checkpoint's weights into `networks`: by default the newest's, or the initial.

        `checkpoint_path` may also be a run folder or a `zoo:` name. Without `allow_untrained`, a
        `model_dir` that has no checkpoint is refused, unless a warm start gives every weight.
        """
        self._weights_token = object()
        self._compare_code()
        if checkpoint_path:
            source = os.fspath(checkpoint_path)
            found = self._read(lambda: checkpoints.load(trained_run.checkpoint_of(source)))
        else:
            found = self._read(self._checkpoints.load_newest)
        if found:
            self.state.load_for_inference(found[1], found[0])
            self._is_initial = False
        else:
            self.initialize()
            if self._named_dir and not (allow_untrained or self._is_wholly_warm):
                raise InputError(
                    f"model_dir {self.model_dir} has no checkpoint, so weights would be untrained. "
                    "Train first, or correct the path"
                )
            if not self.warm_start:
                _log.warning("%s has no checkpoint; using untrained weights", self.model_dir)
        self._forget_outdated_steps()

    def _read(self, load: Callable[[], tuple[str, Values] | None]) -> tuple[str, Values] | None:
        """Runs `load` on the chief, and gives every worker the checkpoint's prefix and tensors."""
        values: Values = {}

        def read_once() -> str | None:
            path, tensors = load() or (None, {})
            values.update(tensors)
            return path

        path = self.cluster.on_chief(read_once)
        return (path, self.cluster.arrays_from_chief(lambda: values)) if path else None

    def _require_no_path(self, checkpoint_path: files.PathLike | None) -> None:
        if checkpoint_path:
            raise InputError("checkpoint_path would replace the weights in training")

    @contextmanager
    def _weights_of(
        self, checkpoint_path: files.PathLike | None, *, allow_untrained: bool = True
    ) -> Iterator[None]:
        if self._loop:
            self._require_no_path(checkpoint_path)
        else:
            self.restore(checkpoint_path, allow_untrained=allow_untrained)
        with self.state.averaged(), runtime.tensor_float_32(self.config.tf32):
            yield


def _choose_model_dir(
    argument: files.PathLike | None, config: RunConfig, given: dict[str, Any]
) -> str | None:
    folders = {os.path.expanduser(each) for each in (argument, config.model_dir) if each}
    if len(folders) > 1:
        raise InputError(f"model_dir is {argument}, but RunConfig has {config.model_dir}")
    chosen = folders.pop() if folders else given.get("model_dir")
    if chosen and shipped_weights.is_shipped(os.fspath(chosen)):
        raise InputError(
            f"model_dir {chosen} is part of the package. Give a folder of your own, and this as "
            "--pretrained_model_checkpoint_path or warm_start_from"
        )
    return os.path.expanduser(chosen) if chosen else None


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
