"""Names that code for google-research/bert and tf.estimator uses work, or name their successor."""

import pytest

from official.bert import run_classifier, run_squad, tokenization
from official.utils import InputError, RunConfig
from tests import toy


def test_the_originals_tokenizer_and_features(pretrained):
    tokenizer = tokenization.FullTokenizer(pretrained / "vocab.txt")
    tokens = tokenizer.tokenize("The Café, playing")
    assert tokens == ["the", "cafe", ",", "play", "##ing"]
    assert tokenizer.convert_ids_to_tokens(tokenizer.convert_tokens_to_ids(tokens)) == tokens
    example = run_classifier.InputExample("1", "good film", "bad", "yes")
    (found,) = run_classifier.convert_examples_to_features([example], ["no", "yes"], 8, tokenizer)
    spelled = "[CLS] good film [SEP] bad [SEP] [PAD] [PAD]"
    assert " ".join(tokenizer.convert_ids_to_tokens(found.input_ids)) == spelled
    assert (found.input_mask, found.label_id) == ([1] * 6 + [0] * 2, 1)
    assert found.segment_ids == [0, 0, 0, 0, 1, 1, 0, 0]


def test_what_has_no_twin_names_its_replacement(tmp_path):
    with pytest.raises(InputError, match="run_squad.input_fn"):
        run_squad.convert_examples_to_features(examples=[])
    with pytest.raises(InputError, match="session_config is replaced by the settings"):
        RunConfig(session_config=object())
    with pytest.raises(InputError, match="replaced by a Serving"):
        toy.estimator(tmp_path).export_savedmodel(tmp_path, lambda: None)
    assert RunConfig(session_config=None) == RunConfig()
