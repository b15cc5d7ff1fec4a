"""The tasks, heads and outputs of run_classifier."""
