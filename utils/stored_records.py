"""Reads the JSON file that marks a run folder or a trace as ours and gives its format's version."""

from collections.abc import Mapping
from typing import Any

from official.utils import files
from official.utils.errors import InputError


def read_record(
    path: str, *, newest_format: int, writer: str, fields: Mapping[str, type]
) -> dict[str, Any] | None:
    """The record at `path`, or None if there is no such file.

    Raises:
        InputError: if it lacks one of `fields`, and so is not from `writer`, or is too new.
    """
    if not files.exists(path):
        return None
    record, fields = files.read_json(path), {"format_version": int, **fields}
    if not (
        isinstance(record, dict)
        and all(isinstance(record.get(name), kind) for name, kind in fields.items())
    ):
        raise InputError(f"{path} was not written by {writer}; use another folder")
    if record["format_version"] > newest_format:
        raise InputError(
            f"{path} has format {record['format_version']}, and this release reads up to "
            f"{newest_format}; upgrade reference-zoo"
        )
    return record
