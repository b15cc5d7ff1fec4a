"""Wires everything below it into a run: recipes, the driver, the Estimator and the run folder."""
