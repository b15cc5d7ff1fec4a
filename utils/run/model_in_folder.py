"""The half of an Estimator that builds the networks, and puts the right weights into them."""

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from official.utils import files, run_record, shipped_weights
from official.utils.errors import InputError
from official.utils.flags.settings import Settings
from official.utils.run.estimator_options import EstimatorOptions
from official.utils.run.records.model_code import ModelCode
from official.utils.training.contract import Networks
from official.utils.training.devices import runtime
from official.utils.training.devices.cluster import Cluster
from official.utils.training.devices.feed import Feed
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.loop import TrainLoop
from official.utils.training.model_fn import ModelFn, require_decorated
from official.utils.training.state.clock import Clock
from official.utils.training.state.train_state import TrainState
from official.utils.training.step.inference import Inference
from official.utils.training.step.train_step import TrainStep
from official.utils.training.weights import checkpoints, trained_run
from official.utils.training.weights.checkpoints import Values
from official.utils.training.weights.warm_start import WarmStart

_log = logging.getLogger(__name__)


class ModelInFolder:
    """A model_fn with its networks, its compiled steps, and the checkpoints of `model_dir`."""

    train_input_fn: Any = None
    """The driver sets it, so that the fingerprint of the code covers an augmentation."""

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

    @functools.cached_property
    def code(self) -> ModelCode:
        """The fingerprint of the model's code, which `model_dir` keeps once it is trained."""
        return ModelCode.of(self.model_fn, self.params, self.train_input_fn)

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
            if not self._is_wholly_warm:
                untrained = "an untrained head" if self.warm_start else "untrained weights"
                _log.warning("%s has no checkpoint; using %s", self.model_dir, untrained)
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
