"""Evaluates a recipe's initial weights, as the floor for its trained scores.

python -m benchmarks.untrained official.gan.dcgan_main --data_dir DIR --feature_model RUN_DIR
"""

import sys
import tempfile

from official.utils import Estimator, files
from official.utils.flags import command_line
from official.utils.logs import console
from official.utils.run.recipe import load_recipe


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    with console.program(), tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(sys.argv[1])
        given = command_line.overrides_from_arguments(recipe.settings, sys.argv[2:])
        experiment = recipe.plan(recipe.resolve(given | {"model_dir": folder}))
        estimator = Estimator(experiment.model_fn, folder, params=experiment.params.settled())
        assert experiment.eval_input_fn
        print(files.to_json(estimator.evaluate(experiment.eval_input_fn)))


if __name__ == "__main__":
    main()
