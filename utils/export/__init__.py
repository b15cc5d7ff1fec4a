"""SavedModels: writing them and predicting with them."""
