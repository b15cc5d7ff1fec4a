"""A recipe as a program: from a command line to the driver."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from official.utils.errors import InputError
from official.utils.flags import resolution, script_mode
from official.utils.flags.resolution import Source
from official.utils.logs import console
from official.utils.run import driver, program
from official.utils.run.driver import Result, S
from official.utils.run.experiment import Experiment
from official.utils.run.finished import FinishedModel, TextReader
from official.utils.run.records.model_code import import_given, module_of
from official.utils.training.model_fn import ModelFn


@dataclass(frozen=True)
class Recipe(Generic[S]):
    """A settings class and a plan, which together make a main. A module names its own `recipe`."""

    settings: type[S]
    plan: Callable[[S], Experiment]
    """Reads the data, and returns what the driver is to run."""
    small: Mapping[str, Any] = field(default_factory=dict)
    """Settings under which `python -m official check` is quick and needs no download."""
    implied: Callable[[S], Mapping[str, Any]] = lambda settings: {}
    """Defaults that follow from other settings in a main only, as `eval_only` from `do_train`.

    Those that hold for an Estimator too belong in `Settings.implied`.
    """
    model_fn: ModelFn | None = None
    """The model without its data, from which `export` and `predict` rebuild a run's."""
    text_reader: Callable[[FinishedModel], TextReader] | None = None
    """For a model of texts, gives what `predict` hands them to."""
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What `python -m official list` shows: by a flag, the values that it is known to work with."""

    @property
    def module(self) -> str:
        """The name of the module that has the plan. A run folder records it."""
        return module_of(self.plan)

    def main(self, arguments: Sequence[str] | None = None) -> None:
        """Parses flags, runs, and turns a failure into one line and an exit status."""
        about = inspect.getdoc(inspect.getmodule(self.plan))
        program.run(self.settings, self._run_as_main, arguments, about)

    def _run_as_main(self, given: Mapping[str, Any]) -> None:
        script_mode.join_hosts()
        self.run(script_mode.completed(self.settings, given))

    def run(self, settings: Source, hooks: Iterable[Any] = ()) -> Result:
        """Does what the main does, and returns the content of result.json.

        `settings` is a settings object, a dict of overrides, or parsed absl flags. `hooks` run
        beside those that the setting of that name gives.
        """
        with console.for_python_caller():
            return driver.run(self.resolve(settings), self.plan, hooks)

    def resolve(self, given: Source, unless_given: Mapping[str, Any] = {}) -> S:
        """The settings that `run` would use. For `eval_only`, the run folder fills in the rest."""
        return resolution.resolve(
            self.settings,
            given,
            main=self.module,
            implied_in_main=self.implied,
            unless_given=unless_given,
        )


def load_recipe(module: str) -> Recipe[Any]:
    """Imports a module, by its name or as a .py file, and returns its `recipe`."""
    recipe = getattr(import_given(module), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise InputError(f"{module} has no `recipe = Recipe(settings, plan)`")
    return recipe
