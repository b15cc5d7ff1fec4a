"""Makes a run's curve one of the references that the package ships.

    python -m benchmarks.reference_run runs/cifar10_fast cifar10-fast

A run that is not finished gives its curve so far. Its command belongs in docs/results.md.
"""

import argparse
import dataclasses

from official.utils import files
from official.utils.commands.catalog import recipe_of
from official.utils.run import references
from official.utils.run.run_folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run_dir")
    parser.add_argument("name")
    options = parser.parse_args()
    if (recipe := recipe_of(options.run_dir)) is None:
        parser.error(f"{options.run_dir} is no run of one of our recipes")
    made = references.Reference.of_run(options.name, RunFolder(options.run_dir), recipe.settings)
    if not made.evaluations:
        parser.error(f"{options.run_dir} has no evaluation yet")
    path = references.FOLDER / f"{options.name}.json"
    files.write_json(str(path), dataclasses.asdict(made))
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
