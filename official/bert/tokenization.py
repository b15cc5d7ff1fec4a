"""BERT's WordPiece tokenizer, built with the `tokenizers` library."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from official.utils import InputError, files
from official.utils.data import cache
from official.utils.errors import first_line

CLS, SEP, MASK, UNKNOWN = "[CLS]", "[SEP]", "[MASK]", "[UNK]"
VOCAB_FILE, OPTIONS_FILE, TOKENIZER_FILE = "vocab.txt", "tokenizer_config.json", "tokenizer.json"
ADDED_FILE = "added_tokens.json"


def from_vocab_file(vocab_file: files.PathLike, do_lower_case: bool | None = None) -> Tokenizer:
    """Builds a tokenizer from a vocab.txt. By default it lower-cases if that has no capitals."""
    tokens = read_vocabulary(str(vocab_file))
    lower = not has_capitals(tokens) if do_lower_case is None else do_lower_case
    return create(tokens, {"do_lower_case": lower})


class FullTokenizer:
    """The tokenizer of google-research/bert, for code that was written with it."""

    def __init__(self, vocab_file: files.PathLike, do_lower_case: bool = True) -> None:
        self.tokenizer = from_vocab_file(vocab_file, do_lower_case)
        self.vocab = dict(sorted(self.tokenizer.get_vocab().items(), key=lambda pair: pair[1]))
        self.inv_vocab = {number: token for token, number in self.vocab.items()}

    def tokenize(self, text: str | bytes) -> list[str]:
        """Unlike the original, it keeps a `[MASK]` or `[SEP]` in the text as one token."""
        text = text.decode(errors="ignore") if isinstance(text, bytes) else text
        return list(self.tokenizer.encode(text, add_special_tokens=False).tokens)

    def convert_tokens_to_ids(self, tokens: Sequence[str]) -> list[int]:
        return [self.vocab[each] for each in tokens]

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str]:
        return [self.inv_vocab[each] for each in ids]


def create(tokens: Sequence[str], options: Mapping[str, Any]) -> Tokenizer:
    """Builds a tokenizer that never pads or truncates, with tokenizer_config.json's `options`."""
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=UNKNOWN))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options["do_lower_case"],
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((SEP, ids[SEP]), (CLS, ids[CLS]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([t for t in ("[PAD]", UNKNOWN, CLS, SEP, MASK) if t in ids])
    return tokenizer


def read_vocabulary(path: str) -> list[str]:
    """Returns the tokens of a vocab.txt. A token's id is its line number, from 0."""
    lines = files.read_text(path, limit=2**27).rstrip("\n \t").split("\n")
    return _complete([line.strip(" \t") for line in lines], path)


def read_tokenizer_file(path: str) -> tuple[list[str], dict[str, Any]]:
    """Returns the tokens and the options in a tokenizer.json."""
    content = files.read_text(path, limit=2**27)
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None
    plain = tokenizer.get_vocab_size(with_added_tokens=False) == tokenizer.get_vocab_size()
    if not (plain and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)):
        raise InputError(f"{path}: only BERT's own WordPiece, with no added words, is supported")
    return _complete(tokens_of(tokenizer), path), options_of(tokenizer)


def has_capitals(tokens: Sequence[str]) -> bool:
    """Returns whether over 0.5% of tokens have capitals. People add a few to uncased models."""
    count = sum(bool(re.search("[A-Z]", token)) and token[0] not in "[<" for token in tokens)
    return count > len(tokens) / 200


def tokens_of(tokenizer: Tokenizer) -> list[str]:
    """Returns the tokens in order of id. A token that is listed twice leaves "" at its first id."""
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    return [tokens.get(number, "") for number in range(max(tokens) + 1)]


def options_of(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "do_lower_case": tokenizer.normalizer.lowercase,
        "strip_accents": tokenizer.normalizer.strip_accents,
        "tokenize_chinese_chars": tokenizer.normalizer.handle_chinese_chars,
    }


def digest(tokenizer: Tokenizer) -> str:
    return cache.fingerprint(tokens_of(tokenizer), options_of(tokenizer))


def to_files(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns tokenizer files, by name, for this project, the original and transformers."""
    options = {"tokenizer_class": "BertTokenizer"} | options_of(tokenizer)
    return {
        VOCAB_FILE: "".join(f"{token}\n" for token in tokens_of(tokenizer)),
        OPTIONS_FILE: json.dumps(options, indent=2) + "\n",
    }


def _complete(tokens: list[str], path: str) -> list[str]:
    for token in (UNKNOWN, CLS, SEP):
        if token not in tokens:
            raise InputError(f"{path}: not a BERT vocabulary: no line holds {token} alone")
    return tokens
