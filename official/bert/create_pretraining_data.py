"""Turns plain text into the records that run_pretraining reads.

    python -m official.bert.create_pretraining_data --input_file 'text/*.txt' \\
        --output_file train.tfrecord --vocab_file vocab.txt

The text has one sentence on a line, and a blank line between documents.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from official import _arguments
from official.bert import records, sequences, tokenization
from official.bert.pretrained import initial_model, sources
from official.bert.pretraining.masking import Document, ExampleMaker, ExampleSettings
from official.utils import InputError, files, setting, user_output
from official.utils.data.text import text_files
from official.utils.flags.fields import Path, Paths
from official.utils.run import program

_log = logging.getLogger("official.bert.create_pretraining_data")

POOL_TOKENS = 2**20
"""The tokens of text that are held, paired and shuffled at a time, which bounds the memory."""
_LINES_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class CreationSettings(ExampleSettings):
    input_file: Paths = setting((), "The text files or patterns to read, comma-separated.")
    output_file: Paths = setting((), "Write records to these comma-separated files in turn.")
    overwrite: bool = setting(False, _arguments.OVERWRITE_HELP)
    vocab_file: Path | None = setting(
        None, "The WordPiece vocabulary file. If unset, init_checkpoint's is used."
    )
    init_checkpoint: Path | None = setting(None, "Use this model's vocabulary and casing.")
    do_lower_case: bool | None = setting(
        None, "Lower-case the text. If unset, the model or the vocabulary decides."
    )

    def validate(self) -> None:
        for name in ("input_file", "output_file"):
            if not getattr(self, name):
                raise InputError(f"give {name}")
        if len(set(map(os.path.abspath, self.output_file))) < len(self.output_file):
            raise InputError("output_file names a file twice")


def create(overrides: Mapping[str, Any]) -> int:
    """Writes the records, given the flags as a dict, and returns how many it wrote."""
    settings = CreationSettings.create(overrides)
    source = sources.locate(settings.init_checkpoint) if settings.init_checkpoint else None
    tokenizer = initial_model.choose_tokenizer(source, settings.vocab_file, settings.do_lower_case)
    if tokenizer is None:
        raise InputError("give vocab_file, or an init_checkpoint that has its vocabulary")
    tokenizer.encode_special_tokens = True  # a [SEP] in the text is text
    inputs = files.expand(settings.input_file)
    read, is_own = (
        [*inputs, settings.vocab_file],
        user_output.starts_with(r".{4}\0{4}.*masked_lm_ids"),
    )
    outputs = [
        user_output.Output(x, is_own, settings.overwrite, read) for x in settings.output_file
    ]
    maker, count = ExampleMaker(tokenizer, settings), 0
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(records.writer(each)) for each in outputs]
        for pool, others in _pools(inputs, tokenizer):
            for _ in range(settings.dupe_factor):
                made = [records.serialize(e) for each in pool for e in maker.examples(each, others)]
                maker.random.shuffle(made)
                for record in made:
                    writers[count % len(writers)](record)
                    count += 1
        if not count:
            raise InputError(f"{', '.join(inputs):.200}: no text")
    _log.info(
        "Wrote %d records to %s; %d tokens were cut from pairs that were too long",
        *(count, ", ".join(settings.output_file), maker.truncated_tokens),
    )
    return count


def _pools(
    paths: Sequence[str], tokenizer: Tokenizer
) -> Iterator[tuple[list[Document], list[Document]]]:
    """Each pool's documents, and those that its random segments come from."""
    earlier: list[Document] = []
    documents = _documents(paths, tokenizer)
    while True:
        pool, size = [], 0
        while size < POOL_TOKENS and (document := next(documents, None)):
            pool.append(document)
            size += sum(map(len, document))
        if not pool:
            return
        if len(pool + earlier) == 1:
            _log.warning("the text is one document: put a blank line between documents")
        unknown = tokenizer.token_to_id(tokenization.UNKNOWN)
        unknowns = sum(sentence.count(unknown) for each in pool for sentence in each)
        _log.info("%d documents of %d tokens read", len(pool), size)
        sequences.warn_of_unknowns(unknowns / size, "the text")
        yield pool, pool + earlier
        earlier = pool


def _documents(paths: Sequence[str], tokenizer: Tokenizer) -> Iterator[Document]:
    """A document ends at a blank line, with its file, or once it would fill a pool."""
    document: list[list[int]] = []
    texts = (itertools.chain(text_files.lines(path, is_utf_8=True), [(0, "")]) for path in paths)
    lines, size = (line for text in texts for _, line in text), 0
    while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
        for line, encoded in zip(chunk, sequences.encode(tokenizer, chunk), strict=True):
            if len(encoded):
                document.append(encoded.ids)
                size += len(encoded)
            if document and (not line.strip() or size >= POOL_TOKENS // 2):
                yield document
                document, size = [], 0


def main(arguments: Sequence[str] | None = None) -> None:
    program.run(CreationSettings, create, arguments, __doc__)


if __name__ == "__main__":
    main()
