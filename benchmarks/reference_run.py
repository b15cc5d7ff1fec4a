"""Makes a run one of the references that the package ships.

    python -m benchmarks.reference_run runs/cifar10_fast fast-cifar10 --weights

It stores the run's curve, or the curve so far if the run is not finished. With --weights, a
finished run also becomes `zoo:NAME`. The run's command belongs in docs/results.md.
"""

import argparse
import dataclasses
from typing import Any

from official.utils import InputError, files, shipped_weights
from official.utils.commands.catalog import recipe_of
from official.utils.logs import console
from official.utils.run import references
from official.utils.run.records.run_folder import RunFolder
from official.utils.run_record import RESULT
from official.utils.training.weights import checkpoints
from official.utils.training.weights.trained_run import TrainedRun


def ship_curve(run_dir: str, name: str) -> None:
    recipe = recipe_of(TrainedRun.open(run_dir))
    made = references.Reference.of_run(name, RunFolder(run_dir), recipe.settings)
    if not made.evaluations:
        raise InputError(f"{run_dir} has no evaluation yet")
    files.write_json(str(references.FOLDER / f"{name}.json"), dataclasses.asdict(made))


def ship_weights(run_dir: str, name: str) -> None:
    """Copies the settings and the last weights, without the optimizer or this machine's paths."""
    run, target = RunFolder(run_dir), RunFolder(str(shipped_weights.FOLDER / name))
    record = run.record()
    if not record or (run.read(RESULT) or {}).get("stop_reason") != "completed":
        raise InputError(f"{run_dir} has not run to its end")
    if target.record():
        raise InputError(f"zoo:{name} exists, and a name never changes its weights")
    values = checkpoints.load(run_dir)[1]
    weights = {f"networks/{k}": v for k, v in checkpoints.inference_weights(values).items()}
    step = values["global_step"]
    target.checkpoints.save(int(step), weights | {"global_step": step})
    places = {"data_dir": None, "model_dir": f"runs/{name}"}
    bare: Any = {"settings": record.settings | places, "data": {}, "files": [], "outputs": []}
    dataclasses.replace(record, **bare).write(target.path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run_dir")
    parser.add_argument("name")
    parser.add_argument("--weights", action="store_true", help="Also ship the last weights.")
    options = parser.parse_args()
    with console.program():
        if options.weights:
            ship_weights(options.run_dir, options.name)
        ship_curve(options.run_dir, options.name)


if __name__ == "__main__":
    main()
