"""Each layout of a tokenizer's files gives the ids that transformers 5.27 gave for it."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

from official.bert import run_classifier, tokenization
from official.bert.classifier import tagging
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained import sources
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.pretrained.vocabulary import choose_tokenizer
from tests import bert

TEXT = "Good <URL> Café zoos [E1]"
CASED = [*bert.VOCABULARY[:-2], "Good", "Café"]
ADDED = [AddedToken("zoo"), AddedToken("<URL>", special=True, normalized=False)]
DECODER = {"72": {"content": "zoo"}, "73": {"content": "<URL>", "special": True}}


def wordpiece(tokens=bert.VOCABULARY, added=(), lower=True):
    tokenizer = tokenization.create(tokens, {"do_lower_case": lower})
    tokenizer.add_tokens(list(added))
    return tokenizer.to_str()


def byte_level(prefix_space):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"ĠGodCafzs"]
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), True, False)
    return tokenizer.to_str()


def unigram():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", "Good", "▁Good", "▁zoo", "s", "<mask>"]
    tokenizer = Tokenizer(models.Unigram([(each, -1.0) for each in tokens], 3))
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer.to_str()


def files(kind="bert", vocab=None, tokenizer=None, added=None, **options):
    return {
        "config.json": json.dumps(bert.config() | {"model_type": kind, "vocab_size": 80}),
        "vocab.txt": vocab and "\n".join(vocab),
        "tokenizer.json": tokenizer,
        "added_tokens.json": added and json.dumps(added),
        "tokenizer_config.json": options and json.dumps(options),
        "model.safetensors": "unread",
    }


LAYOUTS = {
    "added in tokenizer.json": files(vocab=bert.VOCABULARY, tokenizer=wordpiece(added=ADDED)),
    "added in the options": files(vocab=bert.VOCABULARY, added_tokens_decoder=DECODER),
    "added in added_tokens.json": files(
        vocab=bert.VOCABULARY, added={"zoo": 72, "<URL>": 73}, additional_special_tokens=["<URL>"]
    ),
    "added inside the vocabulary": files(
        tokenizer=wordpiece([*bert.VOCABULARY, "[E1]"], [AddedToken("[E1]", special=True)])
    ),
    "cased, unstated": files(vocab=CASED),
    "cased in tokenizer.json alone": files(tokenizer=wordpiece(CASED, lower=False)),
    "cased, of the generic class": files(
        tokenizer=wordpiece(CASED, lower=False), tokenizer_class="PreTrainedTokenizerFast"
    ),
    "cased in the options": files(tokenizer=wordpiece(CASED), do_lower_case=False),
    "space in the options": files("roberta", tokenizer=byte_level(False), add_prefix_space=True),
    "space in tokenizer.json alone": files("roberta", tokenizer=byte_level(True)),
    "unigram": files("xlm-roberta", tokenizer=unigram()),
    "unigram with no space": files("xlm-roberta", tokenizer=unigram(), add_prefix_space=False),
}
IDS = {
    "added in tokenizer.json": "2 5 73 13 72 38 1 1 1 3",
    "added in the options": "2 5 73 13 72 38 1 1 1 3",
    "added in added_tokens.json": "2 5 73 13 72 38 1 1 1 3",
    "added inside the vocabulary": "2 5 1 40 63 57 1 13 45 60 60 64 72 3",
    "cased, unstated": "2 5 1 40 63 57 1 13 45 60 60 64 1 1 1 3",
    "cased in tokenizer.json alone": "2 5 1 40 63 57 1 13 45 60 60 64 1 1 1 3",
    "cased, of the generic class": "2 70 1 1 1 71 45 60 60 64 1 1 1 3",
    "cased in the options": "2 70 1 1 1 71 45 60 60 64 1 1 1 3",
    "space in the options": "0 5 6 7 7 8 5 5 9 10 11 5 12 7 7 13 5 2",
    "space in tokenizer.json alone": "0 6 7 7 8 5 5 9 10 11 5 12 7 7 13 5 2",
    "unigram": "0 6 4 3 4 3 7 8 4 3 2",
    "unigram with no space": "0 5 3 3 3 8 3 2",
}


def write(folder, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if text:
            (folder / name).write_text(text)
    return folder


def tokenizer_in(folder, do_lower_case=None):
    return choose_tokenizer(sources.locate(str(folder)), None, do_lower_case)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_transformers_ids_and_a_run_and_an_export_keep_them(tmp_path, name):
    source = sources.locate(str(write(tmp_path / "hub", LAYOUTS[name])))
    kept = ConfigAndTokenizer(source.config(), choose_tokenizer(source, None, None))
    (tmp_path / "assets").mkdir()
    write(tmp_path, kept.to_files())
    of_run = choose_tokenizer(sources.Source(str(tmp_path / "assets"), dict), None, None)
    exported = write(
        tmp_path / "export", files(kept.config.variant) | tokenization.to_files(of_run)
    )
    for tokenizer in (kept.tokenizer, of_run, tokenizer_in(exported)):
        assert tokenizer.encode(TEXT).ids == [*map(int, IDS[name].split())]


def test_unstated_casing_is_warned_of_and_can_be_given(tmp_path, caplog):
    assert (
        tokenizer_in(write(tmp_path, LAYOUTS["cased, unstated"]), False).encode("Good").ids[1] == 70
    )
    assert not caplog.text
    tokenizer_in(tmp_path)
    assert "give --nodo_lower_case" in caplog.text


def test_a_roberta_taggers_export_tokenizes_words_as_its_training_did(tmp_path):
    source = write(tmp_path / "hub", files("roberta", tokenizer=byte_level(False)))
    given = {"init_checkpoint": source, "problem_type": "tagging"}
    params = run_classifier.model_fn.resolve(given)
    written = run_classifier.serving(params).extra_files(
        run_classifier.model_fn.networks_fn(params)
    )
    assert json.loads(written["tokenizer_config.json"])["add_prefix_space"] is True
    words = [InputExample("", "Good\nzoos")]
    trained = tagging.convert(words, tokenizer_in(source), ["O"], 32)[0].ids.tolist()
    served = Tokenizer.from_str(written["tokenizer.json"])
    assert served.encode(["Good", "zoos"], is_pretokenized=True).ids == trained
    assert served.encode("Good zoos").offsets[2] == (0, 1)
