"""How an Estimator runs a model, as opposed to what the model is."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from official.utils.errors import InputError
from official.utils.flags.run_settings import CadenceSettings, Seed, StepSettings
from official.utils.flags.settings import Path, Settings

DEFAULT_CHECKPOINT_SECS = 600


@dataclass(frozen=True, kw_only=True)
class RunConfig(CadenceSettings, StepSettings):
    """The fields below, and those of `StepSettings` and `CadenceSettings`."""

    model_dir: Path | None = None
    train_distribute: Any = None
    """A tf.distribute strategy, for evaluation too. Unset: the first GPU, or else the CPU."""
    tf_random_seed: Seed | None = None
    """Unset: the `seed` in params, or else 0."""
    datasets_num_private_threads: int | None = None

    def validate(self) -> None:
        super().validate()
        if self.save_checkpoints_steps and self.save_checkpoints_secs:
            raise InputError("give save_checkpoints_steps or save_checkpoints_secs, not both")

    def completed_by(self, params: Any) -> Self:
        """Fills each field that is at its default from the setting of that name in `params`."""
        settings = params.as_dict() if isinstance(params, Settings) else {}
        settings |= {"model_dir": None, "tf_random_seed": settings.get("seed", 0)}
        return self.replace(
            **{
                field.name: settings[field.name]
                for field in dataclasses.fields(self)
                if field.name in settings and getattr(self, field.name) == field.default
            }
        )

    @property
    def seed(self) -> int:
        return self.tf_random_seed or 0

    @property
    def seconds_between_checkpoints(self) -> float | None:
        if self.save_checkpoints_steps:
            return None
        return self.save_checkpoints_secs or DEFAULT_CHECKPOINT_SECS
