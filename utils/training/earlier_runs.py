"""Chooses a classifier's classes and held-out examples, for images and texts alike.

Both depend on the runs that the weights come from: a trained head fixes the classes, and an
example that such a run has trained on is never evaluated.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from official.utils import files
from official.utils.data import holdout
from official.utils.errors import InputError
from official.utils.flags.fields import Group, Seed, setting
from official.utils.flags.run_settings import RunSettings
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

NamesById = dict[str, str]
"""The name of each class by its id in the data, in the order of the outputs."""


@dataclass(frozen=True, kw_only=True)
class OwnData(Group):
    """How a user's own images or texts are labelled, and which of them are held out."""

    help_topic: ClassVar[str] = "Your own data"
    input_settings: ClassVar = ("validation_fraction", "split_seed", "label_delimiter")

    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "Of data that has no validation split, hold out this share of each class. Unset: 0.2.",
        "holdout",
    )
    split_seed: Seed = setting(0, "The seed that decides which examples are held out.")
    label_delimiter: str | None = setting(
        None, "What stands between an example's labels. Unset: a comma, a semicolon or a bar."
    )


class EarlierRuns:
    """The run that `settings` resume, and those that they take weights or a teacher from."""

    def __init__(self, settings: RunSettings, ids_setting: str, resumes: bool = True) -> None:
        """`ids_setting` names the setting in which a run keeps the ids of its classes."""
        self._settings, self._ids_setting = settings, ids_setting
        self.resumed = TrainedRun.resumed_by(settings) if resumes else None
        found = (TrainedRun.find(settings[name]) for name in settings.source_paths)
        self.sources = [run for run in found if run]

    def choose_classes(
        self, of_data: Callable[[], Iterable[str]], of_weights: Callable[[str], NamesById]
    ) -> NamesById:
        """Training takes the data's classes. Evaluation alone takes the head's, if it names them.

        Args:
            of_data: returns the ids of the data's classes.
            of_weights: returns the classes of pretrained weights that are no run of this recipe.
        """
        source, classes = self._settings.pretrained_model_checkpoint_path, {}
        if self._settings.eval_only:
            classes = self.trained_classes() or (of_weights(source) if source else {})
        return classes or {class_id: class_id for class_id in of_data()}

    def trained_classes(self) -> NamesById:
        """The classes that the settings hold, or else the run of the initial weights, if any."""
        values, name = self._settings.as_dict(), self._ids_setting
        if not self.resumed and values[name] == self._settings.defaults()[name]:
            run = TrainedRun.find(self._settings.pretrained_model_checkpoint_path)
            values = run.settings if run else {}
        ids = values.get(name)
        return dict(zip(ids, values["label_names"], strict=True)) if ids else {}

    @functools.cached_property
    def sides(self) -> holdout.Sides:
        """What the resumed run has trained on and held out, or else what the sources have."""
        own = holdout.Sides.read(self.resumed.path) if self.resumed else None
        return own or holdout.Sides.joined(*(holdout.Sides.read(run.path) for run in self.sources))

    def overrules_validation_split(self) -> bool:
        """Whether training resumes with a hold-out, although the data has a validation split."""
        if self._settings.eval_only or self._settings.allow_changed_data or not self.resumed:
            return False
        if keeps := bool(len(holdout.Sides.read(self.resumed.path).held_out)):
            _log.warning("this run keeps its hold-out; for the validation split, give --eval_only")
        return keeps

    def hold_out(
        self,
        origin: str,
        keys: np.ndarray,
        looks: np.ndarray,
        groups: Sequence[str],
        class_ids: Iterable[str],
        from_every_group: bool = True,
        evaluates: bool = True,
    ) -> holdout.Division:
        """Training holds out a share of the data. Evaluation alone takes all that is unseen.

        Args:
            origin: where the data is, for messages.
            keys: a hash of each example's content.
            looks: a hash of what the network sees of each example.
            groups: the group of each example, such as its class. Each gives the same share.
            class_ids: the data's classes. A source that has some of them may know these examples.
            from_every_group: whether even a small group must be on both sides.
            evaluates: False for a run that is not evaluated, and so need hold nothing out.
        """
        settings, leaders = self._settings, holdout.leaders(keys, looks, self.sides)
        if settings.eval_only:
            division = holdout.Division(~np.isin(leaders, self.sides.trained), self.sides)
        else:
            fraction = settings.validation_fraction or holdout.FRACTION * evaluates
            is_held_out = holdout.divide(
                leaders, groups, fraction, settings.split_seed, self.sides, from_every_group
            )
            division = holdout.Division.of(keys, is_held_out, self.sides)
        count = division.is_held_out.sum()
        if evaluates and not count:
            raise InputError(
                f"{origin} has no examples left to evaluate on that the model does not train on. "
                "Add more examples, or a validation split"
            )
        if count == len(keys) and not settings.eval_only:
            raise InputError(f"{origin} has no examples left to train on; all are held out")
        if count:
            _log.info("%d examples of %s are held out for evaluation", count, origin)
        if count and not settings.eval_only:
            self._warn_if_unrecorded({*class_ids})
        return division

    def _warn_if_unrecorded(self, class_ids: set[str]) -> None:
        """A run for the same classes may have had the same examples, in a ready-made split."""
        for run in self.sources:
            is_related = class_ids.intersection(run.settings.get(self._ids_setting, ()))
            if is_related and not files.exists(run.file(holdout.RECORD)):
                _log.warning(
                    "%s has no record of the examples that it trained on. If it had some of those "
                    "that are held out here, the score will be too high",
                    run.path,
                )
