"""The steps of training, evaluation and prediction."""
