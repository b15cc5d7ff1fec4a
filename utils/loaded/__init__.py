"""The object that `official.load` returns, for each kind of model. `predict` stands on it."""
