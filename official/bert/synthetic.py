"""Random text, which takes the same path through a recipe as real text."""

import numpy as np
from tokenizers import Tokenizer

from official.bert import tokenization

_SPECIAL = ("[PAD]", tokenization.UNKNOWN, tokenization.CLS, tokenization.SEP, tokenization.MASK)


def tokenizer(vocab_size: int) -> Tokenizer:
    words = [f"w{number}" for number in range(vocab_size - len(_SPECIAL))]
    return tokenization.create([*_SPECIAL, *words], {"do_lower_case": True})


def texts(tokenizer: Tokenizer, count: int, shortest: int, longest: int, seed: int) -> list[str]:
    """Of so many words each, and as many tokens."""
    words = [
        each for each in tokenization.tokens_of(tokenizer) if each.isascii() and each.isalnum()
    ]
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, max(shortest, longest) + 1, count)
    return [" ".join(words[i] for i in random.integers(len(words), size=n)) for n in lengths]
