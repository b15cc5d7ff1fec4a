"""The subcommands of `python -m official` that fit in one file and need a run or a recipe."""
