"""`python -m official check`: the faults that a recipe can have without failing."""
