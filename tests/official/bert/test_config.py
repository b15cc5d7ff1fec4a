"""A key of a config is read, known to change nothing, or named in an error."""

import json

import pytest

from official.bert import BertConfig, run_squad
from official.utils import InputError
from tests import bert

SIZES = {
    **bert.config(2),
    "attention_probs_dropout_prob": 0.1,
    "hidden_dropout_prob": 0.1,
    "initializer_range": 0.02,
}
MULTILINGUAL = SIZES | {
    "directionality": "bidi",
    "pooler_fc_size": 768,
    "pooler_num_attention_heads": 12,
    "pooler_num_fc_layers": 3,
    "pooler_size_per_head": 128,
    "pooler_type": "first_token_transform",
}
TRANSFORMERS = SIZES | {
    "model_type": "bert",
    "architectures": ["BertForMaskedLM"],
    "_name_or_path": "a/b",
    "gradient_checkpointing": False,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
    "position_embedding_type": "absolute",
    "transformers_version": "4.6.0",
    "use_cache": True,
    "classifier_dropout": None,
    "torch_dtype": "float32",
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "chunk_size_feed_forward": 0,
    "num_beams": 1,
}
DISTILBERT = {
    "model_type": "distilbert",
    "activation": "gelu",
    "attention_dropout": 0.1,
    "dim": 16,
    "dropout": 0.1,
    "hidden_dim": 32,
    "initializer_range": 0.02,
    "max_position_embeddings": 64,
    "n_heads": 2,
    "n_layers": 2,
    "pad_token_id": 0,
    "qa_dropout": 0.1,
    "vocab_size": 72,
    "seq_classif_dropout": 0.2,
    "sinusoidal_pos_embds": False,
    "tie_weights_": True,
}


@pytest.mark.parametrize(
    "values",
    [
        MULTILINGUAL,
        TRANSFORMERS,
        TRANSFORMERS | {"model_type": "roberta", "pad_token_id": 1, "eos_token_ids": 0},
        DISTILBERT | {"bad_words_ids": None},
        SIZES | {"cell": {}, "emb_size": 312, "pre_trained": "", "structure": []},  # TinyBERT's
        bert.config(2) | {"id2label": {}, "output_past": True},
    ],
)
def test_published_configs_load_with_their_extra_keys(values):
    config = BertConfig.from_dict(values)
    assert config.num_hidden_layers == 2
    assert BertConfig.from_dict(config.to_dict()) == config


@pytest.mark.parametrize(
    ("values", "right", "wrong"),
    [
        (SIZES, "num_hidden_layers", "num_hiden_layers"),
        (SIZES, "num_hidden_layers", "depth"),
        (SIZES, "num_hidden_layers", "n_layers"),
        (SIZES, "vocab_size", "vocabsize"),
        (SIZES, "hidden_dropout_prob", "dropout"),
        (TRANSFORMERS, "layer_norm_eps", "layer_norm_epsilon"),
        (TRANSFORMERS, "model_type", "Model_Type"),
        (DISTILBERT, "n_layers", "num_layers"),
    ],
)
def test_a_key_under_another_name_is_refused(values, right, wrong):
    renamed = {wrong if key == right else key: value for key, value in values.items()}
    with pytest.raises(ValueError, match=f"unknown key '{wrong}'"):
        BertConfig.from_dict(renamed)


def test_the_error_names_the_key_in_a_file_and_in_params(tmp_path):
    values, path = SIZES | {"num_hidden_layer": 1}, tmp_path / "bert_config.json"
    path.write_text(json.dumps(values))
    message = "unknown key 'num_hidden_layer'; did you mean 'num_hidden_layers'"
    for given in ({"bert_config_file": path}, {"bert_config": values}):
        with pytest.raises(InputError, match=f"bert_config.*{message}"):
            run_squad.model_fn.resolve(given)
