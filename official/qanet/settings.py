"""The settings of qanet_main. The dotted names are those of tensorflow/tpu's config."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from official.models.qanet import QANetConfig
from official.utils import InputError, RunSettings, Scope, run_record, setting
from official.utils.flags.fields import Beta, Decay, Path, free
from official.utils.training.trained_run import TrainedRun

shape = partial(setting, scope=Scope.MODEL)
Size = Annotated[int, Field(ge=1, le=4096)]
Count = Annotated[int, Field(ge=0, le=64)]
Rate = Beta


def _count_convs(value: Any) -> Any:
    """Takes tensorflow/tpu's `structure` of a block, such as conv,conv,att,ffn, for a count."""
    if not (isinstance(value, str) and re.search("conv|att|ffn", value)):
        return value
    if not re.fullmatch("(conv,)*att,ffn", value):
        raise ValueError("a block must be any number of conv, and then att,ffn")
    return value.count("conv")


def _of_encoder(encoder: str, name: str, scope: Scope = Scope.MODEL) -> Any:
    return setting(None, f"Use this in place of {name} in the {encoder} encoder.", scope=scope)


Convs = Annotated[Count, BeforeValidator(_count_convs)]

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
_CONFIG_KEYS = {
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
"""Keys of tensorflow/tpu's config that have no flag, each with the setting that it gives."""
_IGNORED = {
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
_OF_EVALUATION = (
    *("stop_threshold", "patience", "mlperf_log", "predict_file", "predict_path"),
    *("steps_per_eval", "epochs_between_evals", "max_eval_steps"),
)
_UPSTREAM = {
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
_SMALL = {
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


@dataclass(frozen=True, kw_only=True)
class QANetSettings(RunSettings):
    """The settings of qanet_main."""

    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"upstream": _UPSTREAM, "small": _SMALL}
    ignored: ClassVar[Mapping[str, str]] = _IGNORED
    override_flags: ClassVar[tuple[str, ...]] = ("params_override", "config")
    common_flags: ClassVar[tuple[str, ...]] = (
        *("mode", "data_dir", "vectors_file", "model_dir", "recipe", "num_gpus", "batch_size"),
        *("train_epochs", "learning_rate", "predict_file", "predict_path", "clean"),
    )
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_file", "predict_file")
    source_paths: ClassVar[tuple[str, ...]] = (*RunSettings.source_paths, "vectors_file")
    main_only: ClassVar[tuple[str, ...]] = (*RunSettings.main_only, "predict_path")
    evaluation_settings: ClassVar[tuple[str, ...]] = ("max_answer_length", "eval_split")

    mode: Literal["train", "eval", "predict", "train_and_eval"] = free(
        "train",
        "What to do: train, eval, predict or train_and_eval. Any flag of evaluation implies "
        "train_and_eval.",
    )
    data_dir: Path | None = free(
        None,
        "The folder with train-v1.1.json and dev-v1.1.json, and perhaps word vectors as vocab.vec.",
        *("data_path", "dataset.data_path", "dd"),
    )
    train_split: str = free(
        "train", "Train on the file NAME-v1.1.json in data_dir.", "dataset.train_split"
    )
    eval_split: str = free(
        "dev", "Evaluate on the file NAME-v1.1.json in data_dir.", "dataset.eval_split"
    )
    train_file: Path | None = free(
        None, "Train on this SQuAD JSON file, in place of data_dir's training set."
    )
    predict_file: Path | None = free(
        None, "Answer the questions in this SQuAD JSON file, in place of data_dir's dev set."
    )
    predict_path: Path | None = free(None, "Also write predictions.json to this path.")
    vectors_file: Path | None = shape(
        None,
        "Take frozen word vectors from this GloVe or fastText text file. Unset: data_dir's "
        "vocab.vec, or else the vectors are learned.",
    )
    model_dir: Path = "runs/qanet"

    max_length: Annotated[int, Field(ge=2, le=4096)] = setting(
        400, "Read a longer passage in windows of this many tokens.", "dataset.max_length"
    )
    max_question_length: Size = setting(
        50, "Cut questions off after this many tokens.", "dataset.max_question_length"
    )
    max_word_length: Annotated[int, Field(ge=5, le=64)] = shape(
        16, "Read only this many characters of each word.", "dataset.max_word_length"
    )
    max_answer_length: Size = free(
        30, "Give answers of at most this many tokens.", "model.max_answer_length"
    )
    length_buckets: Annotated[int, Field(ge=1, le=16)] = setting(
        16,
        "Group examples by length, and pad each batch to one of this many lengths. A TPU needs 1.",
        "dataset.length_buckets",
    )
    batch_size: PositiveInt = setting(
        32,
        "The number of examples in one training step, over all replicas together.",
        "dataset.train_batch_size",
        "train_batch_size",
        "bs",
    )
    eval_batch_size: PositiveInt = free(
        16, "The number of examples in one step of evaluation.", "dataset.eval_batch_size"
    )
    train_epochs: PositiveInt | PositiveFloat = free(
        30, "Train for this many epochs.", "num_epochs", "te"
    )
    epoch_steps: NonNegativeInt = free(
        0,
        "Count this many steps as an epoch. With 0, an epoch is one pass over the data.",
        "steps_per_epoch",
    )

    vocabulary_size: PositiveInt | None = shape(
        None, "The number of words, with those for padding and for unknown words.", flag=False
    )
    frozen_words: bool = shape(
        False, "Whether the word vectors came from a file, and so are not trained.", flag=False
    )
    word_dim: Size = shape(
        300, "The length of the word vectors, if they are learned.", "model.word_dim"
    )
    char_dim: Annotated[int, Field(ge=0, le=4096)] = shape(
        200, "The length of the character vectors. 0 leaves characters out.", "model.char_dim"
    )
    highway_layers: Count = shape(
        2, "The number of highway layers on top of the embeddings.", "model.highway_layers"
    )
    hidden_size: Size = shape(128, "The number of channels in the encoders.", "model.hidden_size")
    num_heads: Size = shape(
        8, "The number of heads in each self-attention layer.", "model.num_heads"
    )
    ffn_ratio: Size = shape(
        1, "The width of the feed-forward layers, as a multiple of hidden_size.", "model.ffn_ratio"
    )
    embedding_blocks: Annotated[int, Field(ge=1, le=64)] = shape(
        1, "The number of blocks in the embedding encoder."
    )
    embedding_convs: Convs = shape(
        4,
        "The number of convolutions in each block of the embedding encoder.",
        "model.embedding_convs",
    )
    embedding_kernel_size: Size = shape(
        7,
        "The width of the embedding encoder's convolutions, in tokens.",
        "model.embedding_kernel_size",
    )
    model_blocks: Annotated[int, Field(ge=1, le=64)] = shape(
        7, "The number of blocks in the model encoder.", "model.blocks"
    )
    model_convs: Convs = shape(
        2, "The number of convolutions in each block of the model encoder.", "model.convs"
    )
    model_kernel_size: Size = shape(
        5, "The width of the model encoder's convolutions, in tokens.", "model.kernel_size"
    )
    model_passes: Annotated[int, Field(ge=2, le=16)] = shape(
        3, "How many times the passage goes through the model encoder.", "model.passes"
    )
    word_dropout: Rate = setting(0.1, "The dropout rate on the word vectors.", "model.word_dropout")
    char_dropout: Rate = setting(
        0.05, "The dropout rate on the character vectors.", "model.char_dropout"
    )
    layer_dropout: Rate = setting(
        0.1, "The dropout rate on each sublayer's output.", "model.layer_dropout"
    )
    attention_dropout: Rate = setting(
        0.0, "The dropout rate on self-attention's weights.", "model.attention_dropout"
    )
    output_dropout: Rate = setting(
        0.0, "The dropout rate just before the logits.", "model.output_dropout"
    )
    stochastic_depth: Rate = setting(
        0.1,
        "The chance that training skips an encoder's last sublayer. Earlier ones are skipped less"
        " often.",
        "model.stochastic_depth",
    )
    embedding_hidden_size: Size | None = _of_encoder("embedding", "hidden_size")
    embedding_num_heads: Size | None = _of_encoder("embedding", "num_heads")
    embedding_ffn_ratio: Size | None = _of_encoder("embedding", "ffn_ratio")
    embedding_layer_dropout: Rate | None = _of_encoder("embedding", "layer_dropout", Scope.TRAINING)
    embedding_attention_dropout: Rate | None = _of_encoder(
        "embedding", "attention_dropout", Scope.TRAINING
    )
    model_hidden_size: Size | None = _of_encoder("model", "hidden_size")
    model_num_heads: Size | None = _of_encoder("model", "num_heads")
    model_ffn_ratio: Size | None = _of_encoder("model", "ffn_ratio")
    model_layer_dropout: Rate | None = _of_encoder("model", "layer_dropout", Scope.TRAINING)
    model_attention_dropout: Rate | None = _of_encoder("model", "attention_dropout", Scope.TRAINING)

    learning_rate: PositiveFloat = setting(
        1e-3, "Adam's learning rate, once the warm-up is over.", "opt.lr", "lr"
    )
    warmup_steps: NonNegativeInt = setting(
        1000, "Raise the learning rate over this many steps.", "opt.warmup_steps"
    )
    warmup: Literal["log", "linear"] = setting(
        "log",
        "How the learning rate rises: log, as a logarithm of the step, or linear, from 0.",
        "opt.warmup",
    )
    beta_1: Beta = setting(0.8, "The decay of Adam's running mean of the gradient.", "opt.beta_1")
    beta_2: Beta = setting(
        0.999, "The decay of Adam's running mean of the squared gradient.", "opt.beta_2"
    )
    epsilon: PositiveFloat = setting(
        1e-7,
        "Adam adds this to the root of the mean squared gradient before it divides by that.",
        "opt.epsilon",
    )
    grad_clip_norm: NonNegativeFloat = setting(
        5.0,
        "Scale the gradient down to at most this norm. 0 turns clipping off.",
        "opt.grad_clip_norm",
    )
    l2_reg: NonNegativeFloat = setting(
        3e-7,
        "The strength of L2 regularisation: the loss gains this times sum(w^2) / 2.",
        "opt.l2_reg",
    )
    ema_decay: Decay | None = setting(
        0.9999,
        "Evaluate and export a moving average of the weights, with this decay for each step.",
        "opt.ema_decay",
    )

    @classmethod
    def names(cls) -> dict[str, str]:
        return super().names() | _CONFIG_KEYS

    def validate(self) -> None:
        super().validate()
        for encoder in _ENCODERS.values():
            size, heads = (self[f"{encoder}_{n}"] or self[n] for n in ("hidden_size", "num_heads"))
            if size % 2 or size % heads:
                raise InputError(
                    f"hidden_size {size} must be even, and a multiple of num_heads {heads}"
                )
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise InputError(f"stop_threshold is a fraction, as in 0.7; got {self.stop_threshold}")
        if self.tpu and self.length_buckets > 1:
            raise InputError("a TPU needs one shape: give --length_buckets 1")
        self.require_effect(char_dropout=(self.char_dim or self.eval_only, "char_dim"))

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """Weights that exist bring the size of their vocabulary and of their word vectors."""
        folder = self.folder_of_weights(in_model_dir)
        stored = run_record.settings_of(folder) if folder else {}
        names = (
            "vocabulary_size",
            "frozen_words",
            *["word_dim"] * bool(stored.get("frozen_words")),
        )
        return {name: stored[name] for name in names if name in stored}

    @property
    def eval_batch(self) -> int:
        return self.eval_batch_size

    def folder_of_weights(self, in_model_dir: bool = True) -> str | None:
        """The run folder that this run resumes or starts from, if there is one."""
        if in_model_dir and bool(TrainedRun.resumed_by(self)):
            return self.model_dir
        source = self.pretrained_model_checkpoint_path
        return run_record.folder_of(source) if source else None

    def require_fit_to_mode(self) -> None:
        """Refuses resolved settings that `mode` contradicts, or under which they do nothing."""
        if self.eval_only != (self.mode in ("eval", "predict")):
            raise InputError(f"mode is {self.mode}, but eval_only is {self.eval_only}")
        reads_dev = (self.mode != "train", "--mode train_and_eval")
        self.require_effect(**dict.fromkeys(_OF_EVALUATION, reads_dev))

    @property
    def steps_per_epoch(self) -> int:
        return self.epoch_steps or super().steps_per_epoch

    @property
    def network(self) -> QANetConfig:
        if self.vocabulary_size is None:
            raise InputError("vocabulary_size is needed to build the network")
        names = (field.name for field in dataclasses.fields(QANetConfig))
        return QANetConfig(**{name: getattr(self, name) for name in names})

    def as_config(self) -> dict[str, Any]:
        """The recipe in sections, as --config_file takes it."""
        config: dict[str, Any] = {
            **({} if self.train_steps else {"num_epochs": self.train_epochs}),
            "steps_per_epoch": self.epoch_steps,
        }
        for name, about in self.describe().items():
            if dotted := next((alias for alias in about.aliases if "." in alias), None):
                section, key = dotted.split(".")
                config.setdefault(section, {})[key] = getattr(self, name)
            elif about.flag and (
                about.scope != Scope.FREE or name in ("recipe", "train_steps", "train_file")
            ):
                config[name] = getattr(self, name)
        return config


def implied(settings: QANetSettings) -> Mapping[str, Any]:
    """Derives `eval_only` from `mode`, or `mode` from `eval_only` and the flags of evaluation."""
    watched = any(
        settings.asks_for(n) or settings[n] != getattr(QANetSettings, n) for n in _OF_EVALUATION
    )
    return {
        "eval_only": settings.mode in ("eval", "predict"),
        "mode": "eval" if settings.eval_only else "train_and_eval" if watched else "train",
    }
