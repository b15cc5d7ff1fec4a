"""Finds and reads the model that a run starts from."""
