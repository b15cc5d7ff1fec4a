"""Fingerprints of data and of pretrained weights, which follow content and not paths or times.

A fingerprint costs no pass of its own: shards hold checksums, and images are hashed when they are
first checked, and again only if their size or times change. result.json, metric.log,
eval_results.txt and the report name the data beside its scores.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from official.utils import files, hub_files
from official.utils.data import cache

_CHUNK_BYTES = 2**26
_DIGITS = 16


@dataclass(frozen=True)
class DataIdentity:
    """Tells one split of a dataset from any other. A run folder records it."""

    origin: str
    """Where the data is, for messages. Comparisons go by the digest alone."""
    examples: int
    digest: str

    @classmethod
    def of(cls, origin: object, examples: int, *content: Any) -> "DataIdentity":
        """Fingerprints `content`: arrays, texts and numbers, also in lists, dicts and iterators."""
        return cls(str(origin), examples, digest(*content))

    @classmethod
    def of_questions(cls, origin: str, questions: Collection[Any]) -> "DataIdentity | None":
        """Fingerprints SQuAD questions by their texts and answers. None if there are none."""
        texts = (
            "\0".join([q.text, q.passage, repr(tuple(map(tuple, q.answers)))]) for q in questions
        )
        return cls.of(origin, len(questions), texts) if len(questions) else None

    def __str__(self) -> str:
        origin = files.without_credentials(self.origin)
        return f"{origin} ({self.examples:,} examples, fingerprint {self.digest[:8]})"


def digest(*content: Any) -> str:
    """A short hash of arrays, texts and numbers, which may be nested."""
    hasher = hashlib.sha256()

    def add(item: Any) -> None:
        if hasattr(item, "numpy"):
            item = item.numpy()
        if isinstance(item, np.ndarray) and item.dtype != object:
            hasher.update(f"{item.dtype}{item.shape}".encode())
            hasher.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        elif isinstance(item, str | bytes):
            encoded = item if isinstance(item, bytes) else item.encode(errors="surrogatepass")
            hasher.update(b"%d:%b" % (len(encoded), encoded))
        elif isinstance(item, Iterable):
            hasher.update(b"[")
            for each in sorted(item.items()) if isinstance(item, Mapping) else item:
                add(each)
            hasher.update(b"]")
        else:
            add(str(item))

    add(content)
    return hasher.hexdigest()[:_DIGITS]


def files_key(paths: Sequence[str]) -> str:
    """A cache key from the files' names, sizes and times, which changes when they are written."""
    hasher = hashlib.sha256()
    for path, version in zip(paths, files.ask_each(files.version_of, paths), strict=True):
        place = path if files.is_remote(path) else os.path.abspath(path)
        hasher.update(ascii((place, version)).encode())
    return hasher.hexdigest()


def of_file(path: str) -> str:
    """The digest of a file's content. It is cached until the file changes."""

    def compute() -> np.ndarray:
        starts = range(0, files.size_of(path), _CHUNK_BYTES)
        return np.array(digest(files.read_range(path, at, _CHUNK_BYTES) for at in starts))

    return str(cache.array(f"digest-{files_key([path])}", compute))


def of_source(source: str) -> str | None:
    """The digest of a file, a checkpoint, a folder with weights, or a model on the hub.

    A checkpoint's index has a checksum of every tensor, so only that is read. None means that
    `source` is none of these.
    """
    if files.exists(f"{source}.index"):
        return of_file(f"{source}.index")
    if hub_files.is_hub_model(source) and (paths := hub_files.weight_files(source)):
        return of_file(paths[0]) if len(paths) == 1 else digest(map(of_file, paths))
    if not files.is_dir(source):
        return of_file(source) if files.exists(source) else None
    for folder in (files.join(source, "checkpoints"), source):
        if indices := [name for name in files.list_dir(folder) if name.endswith(".index")]:
            return of_file(files.join(folder, max(indices, key=lambda name: (len(name), name))))
    return None
