"""The model_fn contract, the Estimator and the driver, with optimizers and schedules."""
