"""Named sets of QANet's settings. Each changes the defaults, which are the paper's."""

from typing import Any

UPSTREAM = {
    "char_dim": 0,
    "highway_layers": 0,
    "num_heads": 4,
    "ffn_ratio": 2,
    "model_blocks": 1,
    "model_kernel_size": 7,
    "model_passes": 4,
    "word_dropout": 0.15,
    "layer_dropout": 0.25,
    "attention_dropout": 0.1,
    "output_dropout": 0.3,
    "stochastic_depth": 0.0,
    "max_length": 256,
    "warmup": "linear",
    "beta_1": 0.9,
    "grad_clip_norm": 10.0,
    "l2_reg": 5e-8,
    "ema_decay": 0.999,
}
"""The cut-down model of tensorflow/tpu."""
SMALL = {
    "word_dim": 64,
    "char_dim": 32,
    "max_word_length": 12,
    "highway_layers": 1,
    "hidden_size": 64,
    "num_heads": 1,
    "embedding_convs": 2,
    "model_blocks": 1,
    "word_dropout": 0.0,
    "char_dropout": 0.0,
    "layer_dropout": 0.0,
    "stochastic_depth": 0.0,
    "max_question_length": 24,
    "learning_rate": 2e-3,
    "warmup_steps": 200,
    "l2_reg": 0.0,
    "ema_decay": 0.995,
    "train_epochs": 3,
}
"""A model that a CPU can train."""
BY_NAME: dict[str, dict[str, Any]] = {"upstream": UPSTREAM, "small": SMALL}
FOR_CHECK = {
    "use_synthetic_data": True,
    "mode": "train_and_eval",
    "word_dim": 8,
    "char_dim": 4,
    "highway_layers": 1,
    "hidden_size": 8,
    "num_heads": 2,
    "embedding_convs": 0,
    "model_blocks": 1,
    "model_convs": 1,
    "model_passes": 2,
    "layer_dropout": 0.0,
    "stochastic_depth": 0.0,
    "max_length": 16,
    "batch_size": 8,
    "warmup_steps": 0,
}
"""A tiny model on synthetic data, for `python -m official check`."""
