"""How an Estimator runs a model, as opposed to what the model is."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from official.utils.errors import InputError
from official.utils.flags.fields import Path, Seed, group
from official.utils.flags.run_groups import Computation, Saving
from official.utils.flags.settings import Settings

_log = logging.getLogger(__name__)

DEFAULT_CHECKPOINT_SECS = 600


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    """Says where and how an Estimator runs. A field that is given overrides `params`."""

    computation = group(Computation)
    saving = group(Saving)

    model_dir: Path | None = None
    train_distribute: Any = None
    """A tf.distribute strategy, for evaluation too. Unset: the first GPU, or else the CPU."""
    tf_random_seed: Seed | None = None
    """Unset: the `seed` in params, or else 0."""
    datasets_num_private_threads: int | None = None
    session_config: Any = None
    """There is no session, so only None is accepted."""

    def validate(self) -> None:
        super().validate()
        if self.session_config is not None:
            raise InputError(
                "session_config is replaced by the settings inter_op_parallelism_threads, "
                "intra_op_parallelism_threads, allow_soft_placement and xla, which go in params. "
                "GPU memory always grows on demand"
            )
        if self.save_checkpoints_steps and self.save_checkpoints_secs:
            raise InputError("give save_checkpoints_steps or save_checkpoints_secs, not both")

    @classmethod
    def values_in(cls, params: Any) -> dict[str, Any]:
        """The entries of settings or of a plain dict that are fields of a RunConfig, `seed` too."""
        values = params.as_dict() if isinstance(params, Settings) else params
        if not isinstance(values, Mapping):
            return {}
        found = {name: values[name] for name in cls.describe() if name in values}
        found.pop("session_config", None)  # which in params is the model's own
        found |= {"tf_random_seed": values["seed"]} if "seed" in values else {}
        return found if values is not params else dict(filter(cls._is_ours, found.items()))

    @classmethod
    def _is_ours(cls, entry: tuple[str, Any]) -> bool:
        """A key of a plain dict may be the model's own, with a value that means nothing here."""
        try:
            cls.converted(dict([entry]))
        except InputError as error:
            if entry[1] is not None:
                _log.warning("this entry of params is left to the model alone: %s", error)
            return False
        return True

    def overrides_for(self, settings: type[Settings]) -> dict[str, Any]:
        """The fields that override `params`, under the names that this settings class has."""
        renamed = {"seed" if k == "tf_random_seed" else k: v for k, v in self._chosen.items()}
        if not self.datasets_num_private_threads:  # 0 is TensorFlow's way to leave it unset
            renamed.pop("datasets_num_private_threads", None)
        return {name: value for name, value in renamed.items() if name in settings.describe()}

    def completed_by(self, params: Any) -> Self:
        """Takes each field that was not given from the setting of that name in `params`."""
        return self.assemble(self.values_in(params) | self._chosen, self._chosen)

    @property
    def _chosen(self) -> dict[str, Any]:
        """The fields that were given or differ from their defaults. None is no choice."""
        return {
            name: value
            for name, value in self.as_dict().items()
            if value != getattr(type(self), name) or (name in self.given and value is not None)
        }

    @property
    def seed(self) -> int:
        return self.tf_random_seed or 0

    @property
    def seconds_between_checkpoints(self) -> float | None:
        if self.save_checkpoints_steps:
            return None
        return self.save_checkpoints_secs or DEFAULT_CHECKPOINT_SECS
