"""The signature of an export that takes strings. It needs the extra `text`, also to load.

Exporting warns if its ids differ from the tokenizer's on the first 2,000 dev examples.
"""

import importlib
import importlib.util
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import tokenization
from official.bert.classifier import task_features, windows
from official.bert.settings import BertSettings
from official.bert.tokenization import ADDED
from official.utils.data.serving import OtherInput

_log = logging.getLogger(__name__)

NAME = "predict_text"
TEXTS_COMPARED = 2000
_LONGEST_WORD = 100
_CHINESE = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}"
    r"\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
)


def signatures(
    tokenizer: Tokenizer | None,
    params: BertSettings,
    is_pair: bool,
    texts: Sequence[str],
    truncate: bool = True,
) -> dict[str, OtherInput]:
    """Returns the signature if it can be built, and warns if it tokenizes `texts` differently."""
    if not (tokenizer and params.text_signature and importlib.util.find_spec("tensorflow_text")):
        return {}
    if not tokenization.is_wordpiece(tokenizer) or ADDED in tokenization.options_of(tokenizer):
        _log.warning("the export has no %s: that needs WordPiece with no added tokens", NAME)
        return {}
    to_ids = ids_function(tokenizer)
    if others := differing(tokenizer, to_ids, texts):
        _log.warning(
            "the export's %s gives other ids than the tokenizer for %d of %d texts, such as %.80r",
            *(NAME, len(others), len(texts), others[0]),
        )
    _log.info("The export has %s, so import tensorflow_text before you load it", NAME)
    start, _, end = tokenization.marks(tokenizer)

    def to_features(batch: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        first = to_ids(batch["text"])
        second = to_ids(batch["text_pair"]) if is_pair else first[:, :0]
        if truncate:
            return _packed(first, second, start, end, params.max_seq_length)
        lengths = tf.cast(tf.stack([first.row_lengths(), second.row_lengths()], 1), tf.int32)
        whole = _packed(first, second, start, end, task_features.WHOLE)
        return whole | {windows.TEXT_LENGTHS: lengths}

    names = ("text", "text_pair")[: 1 + is_pair]
    return {NAME: OtherInput(dict.fromkeys(names, tf.TensorSpec([None], tf.string)), to_features)}


def ids_function(tokenizer: Tokenizer) -> Callable[[tf.Tensor], tf.RaggedTensor]:
    """Rebuilds the tokenizer from TensorFlow's ops. The function adds no special tokens."""
    text_ops: Any = importlib.import_module("tensorflow_text")
    options = tokenization.options_of(tokenizer)
    is_lower, strips = options["do_lower_case"], options["strip_accents"]
    tokens = [each or f"\0{n}" for n, each in enumerate(tokenization.tokens_of(tokenizer))]
    pieces = text_ops.FastWordpieceTokenizer(
        tokens,
        max_bytes_per_word=4 * _LONGEST_WORD,
        token_out_type=tf.int32,
        no_pretokenization=True,
    )
    replace = tf.strings.regex_replace

    def to_ids(texts: tf.Tensor) -> tf.RaggedTensor:
        texts = replace(replace(texts, r"[\t\n\r\p{Z}]", " "), r"[\p{C}\x{FFFD}]", "")
        if options["tokenize_chinese_chars"]:
            texts = replace(texts, f"[{_CHINESE}]", r" \0 ")
        if is_lower if strips is None else strips:
            texts = replace(text_ops.normalize_utf8(texts, "NFD"), r"\p{Mn}", "")
        if is_lower:  # letter by letter, so that the end of a word has no sigma of its own
            texts = tf.strings.lower(replace(texts, r"\x{3A3}", "\u03c3"), "utf-8")
        texts = replace(texts, r"[[:punct:]\p{P}]", r" \0 ")
        texts = replace(texts, rf"[^ ]{{{_LONGEST_WORD + 1},}}", tokenization.UNKNOWN)
        return pieces.tokenize(tf.strings.split(texts)).merge_dims(1, 2)

    return to_ids


def differing(tokenizer: Tokenizer, to_ids: Callable[..., Any], texts: Sequence[str]) -> list[str]:
    """The texts for which `to_ids` and the tokenizer disagree."""
    expected = tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    found = to_ids(tf.constant(list(texts), tf.string)).to_list() if texts else []
    return [text for text, a, b in zip(texts, expected, found, strict=True) if a.ids != b]


def _packed(
    first: tf.RaggedTensor, second: tf.RaggedTensor, start: int, end: int, length: int
) -> dict[str, tf.Tensor]:
    """Truncates as `truncated_lengths` does, and adds special tokens and padding."""
    one, two = (tf.cast(each.row_lengths(), tf.int32) for each in (first, second))
    has_second = tf.minimum(two, 1)
    room = length - 2 - has_second
    two = tf.minimum(two, tf.maximum(room - one, room // 2))
    one = tf.minimum(one, room - two)

    def cut(ids: tf.RaggedTensor, counts: tf.Tensor) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_tensor(ids[:, :length].to_tensor(), counts)

    def marks(mark: int, counts: tf.Tensor) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_tensor(tf.fill([tf.size(counts), 1], mark), counts)

    ones = tf.ones_like(one)
    parts = [marks(start, ones), cut(first, one), marks(end, ones), cut(second, two)]
    ids = tf.concat([*parts, marks(end, has_second)], axis=1)
    mask = tf.ones_like(ids).to_tensor()
    is_second = tf.range(tf.shape(mask)[1]) >= one[:, None] + 2
    segments = tf.cast(is_second, tf.int32) * mask
    return {"input_ids": ids.to_tensor(), "input_mask": mask, "segment_ids": segments}
