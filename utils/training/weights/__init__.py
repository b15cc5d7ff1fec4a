"""Names, stores and finds a model's weights: checkpoints, trained runs and warm starts."""
