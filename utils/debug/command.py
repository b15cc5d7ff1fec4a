"""Applies rules to the tensors that a run saved, and exits with 1 if one fires."""

from collections.abc import Sequence

from official import _arguments
from official.utils.debug import rules
from official.utils.debug.config import modes
from official.utils.debug.inspector import RuleChecker
from official.utils.debug.trial import create_trial


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("inspect", arguments)
    chosen = rules.resolve(options.rules.replace(",", " ").split() or ["all"])
    trial = create_trial(options.debug_dir)
    print(
        f"{trial.path}: {len(trial.tensor_names())} tensors, {len(trial.steps(modes.TRAIN))} "
        f"training steps, {len(trial.evaluations())} evaluations"
    )
    checker = RuleChecker(trial, chosen)
    findings = dict(checker.new_findings())
    for name in dict.fromkeys(map(rules.name_of, chosen)):
        if name in findings:
            print(f"FAIL  {findings[name]}")
        elif name in checker.unchecked:
            print(f"skip  {name}: {checker.unchecked[name]}")
        else:
            print(f"pass  {name}")
    if checker.unchecked:
        print("To save more, run with --debug_collections all --debug_save_interval N.")
    if findings:
        raise SystemExit(1)
