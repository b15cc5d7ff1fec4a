"""Random text, which takes the same path through a recipe as real text."""

import numpy as np
from tokenizers import Tokenizer

from official.bert import tokenization
from official.utils.data.squad import Answer, Question

_SPECIAL = ("[PAD]", tokenization.UNKNOWN, tokenization.CLS, tokenization.SEP, tokenization.MASK)


def tokenizer(vocab_size: int) -> Tokenizer:
    words = [f"w{number}" for number in range(vocab_size - len(_SPECIAL))]
    return tokenization.create([*_SPECIAL, *words], {"do_lower_case": True})


def texts(tokenizer: Tokenizer, count: int, shortest: int, longest: int, seed: int) -> list[str]:
    """Texts of `shortest` to `longest` words, each of which is one token."""
    words = [
        each for each in tokenization.tokens_of(tokenizer) if each.isascii() and each.isalnum()
    ]
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, max(shortest, longest) + 1, count)
    return [" ".join(words[i] for i in random.integers(len(words), size=n)) for n in lengths]


def questions(tokenizer: Tokenizer, count: int, length: int) -> list[Question]:
    """Some passages need several windows of `length`. The answer is always the last word."""
    asked, passages = texts(tokenizer, count, 1, 8, 0), texts(tokenizer, count, 2, length, count)
    answers = (Answer(each.split()[-1], each.rindex(" ") + 1) for each in passages)
    return [Question(str(n), asked[n], passages[n], (each,)) for n, each in enumerate(answers)]
