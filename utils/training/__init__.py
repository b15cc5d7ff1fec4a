"""The model_fn contract and what runs it: steps, replicas, checkpoints and optimizers."""
