"""Chooses a pretrained model's tokenizer. A Hugging Face model's gives transformers' ids."""

import logging
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from official.bert import tokenization
from official.bert.pretrained.sources import CONFIG_FILE, Source
from official.bert.tokenization import ADDED, GENERIC_CLASSES, TOKENIZER_FILE
from official.utils import InputError

_log = logging.getLogger(__name__)


def choose_tokenizer(
    source: Source | None, vocab_file: str | None, do_lower_case: bool | None
) -> Tokenizer | None:
    """The source's tokenizer, which the flags may repeat but not contradict, or else the flags'."""
    try:
        if not (source and (config := source.config()) and config.variant.endswith("roberta")):
            return _wordpiece(source, vocab_file, do_lower_case)
        if vocab_file or do_lower_case:
            raise InputError(
                f"{source.folder} has its own tokenizer: no vocab_file or do_lower_case"
            )
        return _of_roberta(source)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        origin = source.folder if source else vocab_file
        raise InputError(f"{origin}: its tokenizer's files are not supported: {error}") from None


def _of_roberta(source: Source) -> Tokenizer:
    if not (path := source.find(TOKENIZER_FILE)):
        raise InputError(f"{source.folder} has no {TOKENIZER_FILE}")
    options = _options(source, {})
    tokenizer = tokenization.with_added_tokens(tokenization.load_file(path), options[ADDED])
    if source.config_name == CONFIG_FILE or options.get("tokenizer_class") in GENERIC_CLASSES:
        return tokenizer
    by_default = not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
    return tokenization.with_prefix_space(tokenizer, options.get("add_prefix_space", by_default))


def _wordpiece(
    source: Source | None, vocab_file: str | None, do_lower_case: bool | None
) -> Tokenizer | None:
    tokens, options = _vocabulary(source) if source else ([], {})
    origin = source.folder if source and tokens else vocab_file
    is_transformers = bool(source and tokens and source.config_name != CONFIG_FILE)
    if vocab_file:
        given = tokenization.read_vocabulary(vocab_file)
        if tokens and _ids(tokens) != _ids(given):
            raise InputError(f"vocab_file {vocab_file} is not the vocabulary of {origin}")
        tokens = given
    if not tokens:
        return None
    proof = "" if "do_lower_case" in options else ", going by the capitals in its vocabulary"
    lower = options.setdefault("do_lower_case", not tokenization.has_capitals(tokens))
    if proof and is_transformers and not lower:
        lower = options["do_lower_case"] = do_lower_case is not False
        if do_lower_case is None:
            _log.warning(
                "%s has capitals in its vocabulary, but does not state do_lower_case. So text is "
                "lower-cased, as transformers does. To keep its case, give --nodo_lower_case",
                origin,
            )
    if do_lower_case not in (None, lower):
        casing = "uncased" if lower else "cased"
        raise InputError(f"do_lower_case is {do_lower_case}, but {origin} is {casing}{proof}")
    return tokenization.create(tokens, options)


def _vocabulary(source: Source) -> tuple[list[str], dict[str, Any]]:
    """A source's WordPiece tokens, if it has any, and the options of its tokenizer."""
    tokens: list[str] = []
    in_file: dict[str, Any] = {}
    if path := source.find(TOKENIZER_FILE):
        tokens, in_file = tokenization.read_tokenizer_file(path)
    elif path := source.find(tokenization.VOCAB_FILE):
        tokens = tokenization.read_vocabulary(path)
    options = _options(source, in_file.pop(ADDED, {}))
    tokenization.require_plain(options, source.folder)
    if source.config_name == CONFIG_FILE:
        return tokens, in_file | options
    if options.get("tokenizer_class") not in GENERIC_CLASSES:
        return tokens, options
    if not in_file:
        raise InputError(f"{source.folder} needs a {TOKENIZER_FILE} with BERT's own normalizer")
    return tokens, options | in_file


def _options(source: Source, added: dict[str, Any]) -> dict[str, Any]:
    """Those of tokenizer_config.json. If it lists no added tokens, the older files may."""
    options = source.json(tokenization.SPECIAL_FILE) | source.json(tokenization.OPTIONS_FILE)
    special = options.get("additional_special_tokens") or ()
    listed = {
        str(number): {"content": text, "special": text in special}
        for text, number in source.json(tokenization.ADDED_FILE).items()
    }
    return {ADDED: listed | added} | options


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens) if token}
