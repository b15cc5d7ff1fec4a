"""tf.estimator's contract, on tf.distribute and Keras 3."""

import functools
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data.input_fn import InputFn, takes_context
from official.utils.debug import attach
from official.utils.errors import InputError, Preempted
from official.utils.export import saved_model
from official.utils.flags.settings import Settings
from official.utils.logs.progress import ProgressLines
from official.utils.logs.summaries import SummaryHook
from official.utils.run.run_folder import RunFolder
from official.utils.training import checkpoints, runtime, signals
from official.utils.training.clock import Clock
from official.utils.training.cluster import Cluster
from official.utils.training.contract import ModeKeys, Networks, Serving
from official.utils.training.feed import Feed
from official.utils.training.hooks import Hooks, RunInfo
from official.utils.training.inference import Inference
from official.utils.training.lock import locked_by_chief
from official.utils.training.loop import TrainLoop
from official.utils.training.model_fn import ModelFn, require_decorated
from official.utils.training.names import named_weights
from official.utils.training.run_config import RunConfig
from official.utils.training.saver import Saver
from official.utils.training.state import TrainState, Values, build_networks
from official.utils.training.train_step import TrainStep
from official.utils.training.warm_start import WarmStart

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
        """`warm_start_from` gives the initial weights, which count until there is a checkpoint."""
        self.model_fn = require_decorated(model_fn)
        self.params = model_fn.resolve(params)
        config = (config or RunConfig()).completed_by(self.params)
        folders = {os.path.expanduser(each) for each in (model_dir, config.model_dir) if each}
        if len(folders) > 1:
            raise InputError(f"model_dir is {model_dir}, but RunConfig has {config.model_dir}")
        self.model_dir = folders.pop() if folders else tempfile.mkdtemp(prefix="official-")
        self.config = config.replace(model_dir=self.model_dir)
        if isinstance(warm_start_from, str | os.PathLike):
            warm_start_from = WarmStart(os.fspath(warm_start_from))
        self._warm_start = warm_start_from or model_fn.warm_start_fn(self.params)
        self.cluster = Cluster(config.train_distribute or _one_device())
        self.feed = Feed(self.cluster, self.config, self.params)
        self._checkpoints = checkpoints.Checkpoints(
            files.join(self.model_dir, checkpoints.FOLDER), keep=config.keep_checkpoint_max
        )
        self._loop: TrainLoop | None = None
        self.clock = Clock()
        self._build()

    @property
    def networks(self) -> Networks:
        """The Keras networks, with the weights that the last call left in them."""
        return self.state.networks

    def latest_checkpoint(self) -> str | None:
        """The newest checkpoint that is whole."""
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
        progress = ProgressLines(self.config.log_step_count_steps)
        self.clock = Clock()
        with self.training(input_fn, [progress, *self._with_capture(hooks)]) as loop:
            target = loop.step + steps if steps else max_steps
            if target is None or target > loop.step:
                self.cluster.on_chief(folder.withdraw_result)
            if not loop.run_until(target) and target:
                _log.warning("the input ended at step %d, before step %d", loop.step, target)
        self.clock.report()
        return self

    @contextmanager
    def training(self, input_fn: InputFn, hooks: Iterable[Any] = ()) -> Iterator[TrainLoop]:
        """A loop that keeps its input and its hooks between evaluations.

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
            path = cluster.on_chief(lambda: self._checkpoints.newest(set_aside=True))
            if path is None:
                self.initialize()
            else:
                self.state.load(self._read(path), path)
                if not takes_context(input_fn):
                    _log.warning(
                        "resuming at step %d, but the data order is not exact: an input_fn "
                        "without a `context` parameter starts afresh",
                        self.state.step,
                    )
            self._is_initial = False
            self._loop = loop = TrainLoop(
                state=self.state,
                train_step=self.train_step,
                open_input=lambda step: self.feed.training(input_fn, step),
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

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Iterable[Any] | None = None,
        checkpoint_path: files.PathLike | None = None,
    ) -> dict[str, Any]:
        """The loss and the metrics, with `global_step` and `eval_examples`.

        Each example counts once, on any number of replicas. `steps` limits the batches.
        """
        batches = self.feed.evaluation(input_fn, steps)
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
        """A dict of predictions for each example, or for each batch, in order."""
        keys = list(predict_keys or ())
        with self._weights_of(checkpoint_path):
            batches = self.feed.stacked(input_fn, ModeKeys.PREDICT)
            own = hooks if self._loop else self._with_capture(hooks)
            for batch in self._inference.predict(batches, Hooks(self._of_chief(own))):
                if unknown := [key for key in keys if key not in batch]:
                    raise InputError(f"no prediction is named {unknown[0]!r}; see {list(batch)}")
                chosen = {key: batch[key] for key in keys or batch}
                if yield_single_examples:
                    rows = zip(*chosen.values(), strict=True)
                    yield from (dict(zip(chosen, row, strict=True)) for row in rows)
                else:
                    yield chosen

    def export_saved_model(
        self,
        export_dir_base: files.PathLike,
        serving: Serving | None = None,
        checkpoint_path: files.PathLike | None = None,
    ) -> str:
        """Writes a SavedModel to a new, numbered folder in `export_dir_base`, and returns that."""
        if serving is None and self.model_fn.serving_fn:
            serving = self.model_fn.serving_fn(self.params)
        chosen = serving or Serving(self.feed.features_spec)
        if chosen.inputs is None:
            raise InputError("the input's shape is unknown: give a Serving, or evaluate first")

        def export() -> str:
            # A copy on one device: a mirrored variable would be stored once for each replica.
            params = self.params.for_export() if isinstance(self.params, Settings) else self.params
            networks = build_networks(self.model_fn, params, self.config)
            for name, variable in named_weights(networks).items():
                variable.assign(self.state.weights[name].numpy())
            base, step = os.fspath(export_dir_base), self.state.step
            return saved_model.write(base, self.model_fn, params, networks, chosen, step)

        with self._weights_of(checkpoint_path):
            return self.cluster.on_chief(export)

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
        model_fn, params, config, cluster = self.model_fn, self.params, self.config, self.cluster
        self.state = TrainState(model_fn, params, config, cluster.strategy)
        self.train_step = TrainStep(model_fn, params, config, cluster, self.state)
        self._inference = Inference(model_fn, params, cluster, self.state, xla=config.xla)
        self._is_initial, self._is_warm = True, False

    def initialize(self) -> None:
        """Puts the initial weights in place. Other methods do so when there is no checkpoint."""
        if not self._is_initial:
            self._build()
        if self._warm_start and not self._is_warm:
            self._warm_start.apply(self.state)
            self._is_warm = True

    def restore(self, checkpoint_path: files.PathLike | None = None) -> None:
        """Puts a checkpoint's weights into `networks`: by default the newest's, or the initial."""
        given = checkpoint_path and os.fspath(checkpoint_path)
        path = given and self.cluster.on_chief(lambda: checkpoints.locate(given))
        if path := path or self.latest_checkpoint():
            self.state.load_for_inference(self._read(path), path)
            self._is_initial = False
        else:
            self.initialize()
            if not self._warm_start:
                _log.warning("%s has no checkpoint; using untrained weights", self.model_dir)

    def _read(self, path: str) -> Values:
        return self.cluster.arrays_from_chief(lambda: checkpoints.read(path))

    @contextmanager
    def _weights_of(self, checkpoint_path: files.PathLike | None) -> Iterator[None]:
        if self._loop and checkpoint_path:
            raise InputError("checkpoint_path would replace the weights in training")
        if not self._loop:
            self.restore(checkpoint_path)
        with self.state.averaged(), runtime.tensor_float_32(self.config.tf32):
            yield


def _one_device() -> tf.distribute.Strategy:
    return tf.distribute.OneDeviceStrategy(
        "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    )
