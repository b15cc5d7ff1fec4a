"""The state of a run in training, and what saves and guards it."""
