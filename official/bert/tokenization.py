"""BERT's WordPiece tokenizer and those of its variants, from the `tokenizers` library."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from official.utils import InputError, files
from official.utils.data import cache
from official.utils.errors import first_line

CLS, SEP, MASK, UNKNOWN = "[CLS]", "[SEP]", "[MASK]", "[UNK]"
VOCAB_FILE, OPTIONS_FILE, TOKENIZER_FILE = "vocab.txt", "tokenizer_config.json", "tokenizer.json"
ADDED_FILE, SPECIAL_FILE = "added_tokens.json", "special_tokens_map.json"
_USUAL_MARKS = {"cls_token": CLS, "sep_token": SEP, "mask_token": MASK, "unk_token": UNKNOWN}
_SPECIAL = ("[PAD]", UNKNOWN, CLS, SEP, MASK)
ADDED = "added_tokens_decoder"
"""The option that describes, by their ids, the tokens that are found before a text is split."""
_ADDED_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
GENERIC_CLASSES = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")
"""The classes of transformers that follow tokenizer.json. The others go by their options."""
_WORDPIECE_CLASSES = r"(Bert|DistilBert|Electra|MobileBert)Tokenizer(Fast)?"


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
    tokenizer.add_special_tokens([each for each in _SPECIAL if each in ids])
    return with_added_tokens(tokenizer, options.get(ADDED, {}))


def with_added_tokens(tokenizer: Tokenizer, added: Mapping[str, Any]) -> Tokenizer:
    """Adds those of the tokens that it does not set apart already. See ADDED."""
    known = tokenizer.get_added_tokens_decoder()
    for number in sorted(map(int, added)):
        token = {k: v for k, v in added[str(number)].items() if k in _ADDED_FIELDS}
        if number not in known:
            tokenizer.add_tokens([AddedToken(**token)])
        if (found := tokenizer.token_to_id(token["content"])) != number:
            raise ValueError(f"the added token {token['content']!r} has id {found}, not {number}")
    return tokenizer


def with_prefix_space(tokenizer: Tokenizer, adds: bool) -> Tokenizer:
    """A tokenizer that does, or does not, read a text's first word as if it followed a space."""
    if is_wordpiece(tokenizer) or adds == _adds_prefix_space(tokenizer):
        return tokenizer
    copy = Tokenizer.from_str(tokenizer.to_str())
    if isinstance(copy.pre_tokenizer, pre_tokenizers.ByteLevel):
        copy.pre_tokenizer.add_prefix_space = copy.post_processor.add_prefix_space = adds
    else:
        marked = pre_tokenizers.Metaspace(prepend_scheme="always" if adds else "never")
        copy.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marked])
    return copy


def _adds_prefix_space(tokenizer: Tokenizer) -> bool:
    splitter = tokenizer.pre_tokenizer
    return bool(getattr(splitter, "add_prefix_space", "prepend_scheme=never" not in str(splitter)))


def read_vocabulary(path: str) -> list[str]:
    """Returns the tokens of a vocab.txt. A token's id is its line number, from 0."""
    lines = files.read_text(path, limit=2**27).rstrip("\n \t").split("\n")
    return _complete([line.strip(" \t") for line in lines], path)


def require_plain(options: Mapping[str, Any], origin: str) -> None:
    """Refuses the options of transformers' tokenizer files that `create` would not follow."""
    kind = options.get("tokenizer_class") or "BertTokenizer"
    if not (kind in GENERIC_CLASSES or re.fullmatch(_WORDPIECE_CLASSES, str(kind))):
        raise InputError(f"{origin}: its tokenizer_class is {kind}; only BERT's is supported")
    for name, usual in _USUAL_MARKS.items():
        if _content(given := options.get(name) or usual) != usual:
            raise InputError(f"{origin}: its {name} is {given!s:.80}; only {usual} is supported")
    added = [*map(_content, options[ADDED].values())]
    for name in ("additional_special_tokens", "extra_special_tokens", "never_split"):
        if others := [each for each in options.get(name) or () if _content(each) not in added]:
            raise InputError(f"{origin}: {others[0]!r} is in its {name}, but is no added token")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def load_file(path: str) -> Tokenizer:
    """The tokenizer in a tokenizer.json, of any kind, with its padding and truncation off."""
    content = files.read_text(path, limit=2**27)
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def is_wordpiece(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer.model, models.WordPiece)


def marks(tokenizer: Tokenizer) -> tuple[int, list[int], int]:
    """The ids that start a sequence, that stand between its two texts, and that end it."""
    start, *between, end = tokenizer.encode("", "").ids
    return start, between, end


def unknown_id(tokenizer: Tokenizer) -> int:
    return int(tokenizer.token_to_id(UNKNOWN if is_wordpiece(tokenizer) else "<unk>") or 0)


def read_tokenizer_file(path: str) -> tuple[list[str], dict[str, Any]]:
    """Returns the tokens and the options in the tokenizer.json of a WordPiece."""
    if not is_wordpiece(tokenizer := load_file(path)):
        raise InputError(f"{path}: only BERT's own WordPiece is supported")
    return _complete(tokens_of(tokenizer, added=False), path), options_of(tokenizer)


def has_capitals(tokens: Sequence[str]) -> bool:
    """Returns whether over 0.5% of tokens have capitals. People add a few to uncased models."""
    count = sum(bool(re.search("[A-Z]", token)) and token[0] not in "[<" for token in tokens)
    return count > len(tokens) / 200


def tokens_of(tokenizer: Tokenizer, added: bool = True) -> list[str]:
    """Returns the tokens in order of id. A token that is listed twice leaves "" at its first id."""
    tokens = {number: token for token, number in tokenizer.get_vocab(added).items()}
    return [tokens.get(number, "") for number in range(max(tokens) + 1)]


def options_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """A WordPiece's options, as `create` takes them."""
    added = {
        str(number): {name: getattr(token, name) for name in _ADDED_FIELDS}
        for number, token in sorted(tokenizer.get_added_tokens_decoder().items())
        if token.content not in _SPECIAL
    }
    options = {ADDED: added} if added else {}
    if not isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        return options
    return options | {
        "do_lower_case": tokenizer.normalizer.lowercase,
        "strip_accents": tokenizer.normalizer.strip_accents,
        "tokenize_chinese_chars": tokenizer.normalizer.handle_chinese_chars,
    }


def digest(tokenizer: Tokenizer) -> str:
    if not is_wordpiece(tokenizer):
        return cache.fingerprint(tokenizer.to_str())
    return cache.fingerprint(tokens_of(tokenizer), options_of(tokenizer))


def to_files(tokenizer: Tokenizer, options: Mapping[str, Any] = {}) -> dict[str, str]:
    """Returns tokenizer files, by name, for this project, the original and transformers.

    `options` are added to those of tokenizer_config.json.
    """
    if is_wordpiece(tokenizer):
        own = {"tokenizer_class": "BertTokenizer"} | options_of(tokenizer)
        texts = {VOCAB_FILE: "".join(f"{token}\n" for token in tokens_of(tokenizer, added=False))}
    else:
        own = {"add_prefix_space": _adds_prefix_space(tokenizer)}
        texts = {TOKENIZER_FILE: tokenizer.to_str()}
    return texts | {OPTIONS_FILE: json.dumps({**own, **options}, indent=2) + "\n"}


def _complete(tokens: list[str], path: str) -> list[str]:
    for token in (UNKNOWN, CLS, SEP):
        if token not in tokens:
            raise InputError(f"{path}: not a BERT vocabulary: no line holds {token} alone")
    return tokens
