"""Translates between the keys of tensorflow/tpu's config and QANet's settings."""

import re
from typing import Any

from official.utils import RunSettings, Scope

_SECTIONS = {
    "dataset": (
        *("data_dir", "train_split", "eval_split", "batch_size", "eval_batch_size", "max_length"),
        *("max_question_length", "max_word_length", "length_buckets"),
    ),
    "model": (
        *("word_dim", "char_dim", "highway_layers", "hidden_size", "num_heads", "ffn_ratio"),
        *("embedding_convs", "embedding_kernel_size", "model_blocks", "model_convs"),
        *("model_kernel_size", "model_passes", "word_dropout", "char_dropout", "layer_dropout"),
        *("attention_dropout", "output_dropout", "stochastic_depth", "max_answer_length"),
    ),
    "opt": (
        *("learning_rate", "warmup_steps", "warmup", "beta_1", "beta_2", "epsilon"),
        *("grad_clip_norm", "l2_reg", "ema_decay"),
    ),
}
_RENAMED = {"data_dir": "data_path", "batch_size": "train_batch_size", "learning_rate": "lr"}
DOTTED_FLAGS = {
    name: f"{section}.{_RENAMED.get(name, name.removeprefix('model_'))}"
    for section, names in _SECTIONS.items()
    for name in names
}
"""By a setting's name, its key in the config, which is also a flag: `opt.lr` or `model.blocks`."""
_ENCODERS = {"encoder_emb": "embedding", "encoder_model": "model"}
_ENCODER_KEYS = {
    "layers": "blocks",
    "structure": "convs",
    "kernel_size": "kernel_size",
    "hidden_size": "hidden_size",
    "attention_heads": "num_heads",
    "ffn_multiplier": "ffn_ratio",
    "layer_dropout": "layer_dropout",
    "attention_dropout": "attention_dropout",
}
CONFIG_KEYS = {
    "opt.beta1": "beta_1",
    "opt.beta2": "beta_2",
    "embedding.dropout_rate": "word_dropout",
    "output_dropout_rate": "output_dropout",
    "dataset.vocab_path": "vectors_file",
    "tpu.name": "tpu",
    "tpu.zone": "tpu_zone",
    "tpu.gcp_project": "gcp_project",
    **{
        f"{section}.{key}": f"{encoder}_{name}"
        for section, encoder in _ENCODERS.items()
        for key, name in _ENCODER_KEYS.items()
    },
}
"""Keys of tensorflow/tpu's config that have no flag, each with the setting that it gives.

Upstream also applies `embedding.dropout_rate` to the embedding encoder's output, and
`output_dropout_rate` between the model encoder's passes. Our `ffn_ratio` is a whole number.
"""
IGNORED = {
    **dict.fromkeys(("master", "tpu.enable", "enable_tpu"), "--tpu alone chooses a TPU"),
    "dataset.load_tfrecord": "SQuAD's JSON files are always read",
    "dataset.num_repeats": "num_epochs and steps_per_epoch alone set the length of a run",
    "dataset.train_shuffle": "the training set is always shuffled",
    "dataset.cache": "the examples are always kept in memory",
    "dataset.resample_too_long": "a long passage is always read in windows",
    **{
        f"{section}.{key}": reason
        for section in _ENCODERS
        for key, reason in (
            ("attention_type", "attention is always by dot product"),
            ("separable_conv", "the convolutions are always separable"),
            ("timing_signal", "the positions' sinusoids are always added"),
        )
    },
}
"""Keys that change nothing here, each with the reason."""


def count_convs(value: Any) -> Any:
    """Turns a block's `structure`, such as conv,conv,att,ffn, into its number of convolutions."""
    if not (isinstance(value, str) and re.search("conv|att|ffn", value)):
        return value
    if not re.fullmatch("(conv,)*att,ffn", value):
        raise ValueError("a block must be any number of conv, and then att,ffn")
    return value.count("conv")


def config_of(settings: RunSettings) -> dict[str, Any]:
    """Returns the settings that make the recipe, in the sections that --config_file takes."""
    config: dict[str, Any] = {} if settings.train_steps else {"num_epochs": settings.train_epochs}
    config["steps_per_epoch"] = settings.epoch_steps
    for name, about in settings.describe().items():
        is_of_recipe = about.scope != Scope.FREE or name in ("recipe", "train_steps", "train_file")
        if name in DOTTED_FLAGS:
            section, key = DOTTED_FLAGS[name].split(".")
            config.setdefault(section, {})[key] = settings[name]
        elif about.flag and is_of_recipe:
            config[name] = settings[name]
    return config
