"""The sizes and dropout rates of QANet, as settings. The defaults are the paper's."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from official.models.qanet import QANetConfig
from official.qanet import upstream
from official.utils import Group, InputError, RunSettings, Scope, setting

shape = partial(setting, scope=Scope.MODEL)
"""Declares a setting that a trained run can never change."""
Size = Annotated[int, Field(ge=1, le=4096)]
Count = Annotated[int, Field(ge=0, le=64)]
Blocks = Annotated[int, Field(ge=1, le=64)]
Convs = Annotated[Count, BeforeValidator(upstream.count_convs)]
Rate = Annotated[float, Field(ge=0, lt=1)]


def _of_encoder(encoder: str, name: str, scope: Scope = Scope.MODEL) -> Any:
    return setting(None, f"Use this in place of {name} in the {encoder} encoder.", scope=scope)


@dataclass(frozen=True, kw_only=True)
class Network(Group):
    vocabulary_size: PositiveInt | None = shape(
        None, "The number of words, with those for padding and for unknown words.", flag=False
    )
    frozen_words: bool = shape(
        False, "Whether the word vectors came from a file, and so are not trained.", flag=False
    )
    word_dim: Size = shape(300, "The length of the word vectors, if they are learned.")
    char_dim: Annotated[int, Field(ge=0, le=4096)] = shape(
        200, "The length of the character vectors. 0 leaves characters out."
    )
    highway_layers: Count = shape(2, "The number of highway layers on top of the embeddings.")
    hidden_size: Size = shape(128, "The number of channels in the encoders.")
    num_heads: Size = shape(8, "The number of heads in each self-attention layer.")
    ffn_ratio: Size = shape(
        1, "The width of the feed-forward layers, as a multiple of hidden_size."
    )
    embedding_blocks: Blocks = shape(1, "The number of blocks in the embedding encoder.")
    embedding_convs: Convs = shape(
        4, "The number of convolutions in each block of the embedding encoder."
    )
    embedding_kernel_size: Size = shape(
        7, "The width of the embedding encoder's convolutions, in tokens."
    )
    model_blocks: Blocks = shape(7, "The number of blocks in the model encoder.")
    model_convs: Convs = shape(2, "The number of convolutions in each block of the model encoder.")
    model_kernel_size: Size = shape(5, "The width of the model encoder's convolutions, in tokens.")
    model_passes: Annotated[int, Field(ge=2, le=16)] = shape(
        3, "How many times the passage goes through the model encoder."
    )
    word_dropout: Rate = setting(0.1, "The dropout rate on the word vectors.")
    char_dropout: Rate = setting(0.05, "The dropout rate on the character vectors.")
    layer_dropout: Rate = setting(0.1, "The dropout rate on each sublayer's output.")
    attention_dropout: Rate = setting(0.0, "The dropout rate on self-attention's weights.")
    output_dropout: Rate = setting(0.0, "The dropout rate just before the logits.")
    stochastic_depth: Rate = setting(
        0.1,
        "The chance that training skips an encoder's last sublayer. Earlier ones are skipped less"
        " often.",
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

    def validate(self, settings: RunSettings) -> None:
        for size, heads in (
            (self.embedding_hidden_size, self.embedding_num_heads),
            (self.model_hidden_size, self.model_num_heads),
        ):
            size, heads = size or self.hidden_size, heads or self.num_heads
            if size % 2 or size % heads:
                raise InputError(
                    f"hidden_size {size} must be even, and a multiple of num_heads {heads}"
                )
        settings.require_effect(char_dropout=(self.char_dim or settings.eval_only, "char_dim"))

    def config(self) -> QANetConfig:
        if self.vocabulary_size is None:
            raise InputError(
                "QANet's size depends on its vocabulary. Give an Estimator data_dir or a trained "
                "run in its params, or give vocabulary_size"
            )
        return QANetConfig(**vars(self))
