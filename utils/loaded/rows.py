"""Turns a model's outputs for one input into a row of results."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from official.utils.errors import InputError
from official.utils.export.saved_model import FEATURE_SIGNATURE

Row = dict[str, Any]


def to_row(given: Row, outputs: Row, label_names: Sequence[str], top_k: int) -> Row:
    """The columns of one input, from what the model gave for it."""
    if top_k < 1:
        raise InputError(f"top_k must be 1 or more; got {top_k}")
    last = {"embedding": outputs[FEATURE_SIGNATURE]} if FEATURE_SIGNATURE in outputs else {}
    shares = np.array(outputs.get("probabilities", ()))
    if shares.shape != (len(label_names),) or not label_names:
        return given | {k: v for k, v in outputs.items() if k != FEATURE_SIGNATURE} | last
    ranking, row = np.argsort(-shares, kind="stable"), dict(given)
    if "present" in outputs:
        chosen = ranking[: max(top_k * (top_k > 1), sum(outputs["present"]))]
        row |= {"label": [label_names[n] for n in chosen], "probability": shares[chosen].tolist()}
        return row | last
    for rank, number in enumerate(ranking[:top_k], 1):
        end = f"_{rank}" * (rank > 1)
        row |= {f"label{end}": label_names[number], f"probability{end}": float(shares[number])}
    return row | last


def without_unsure_labels(row: Row, min_probability: float | None) -> Row:
    """The row, without the labels that `predict`'s `min_probability` rules out."""
    if min_probability is None or "error" in row:
        return row
    if not 0 <= min_probability <= 1:
        raise InputError(f"min_probability goes from 0 to 1; got {min_probability}")
    if (share := row.get("probability")) is None:
        raise InputError("min_probability needs a model that gives probabilities")
    if isinstance(share, list):
        is_sure = [each >= min_probability for each in share]
        names = row.keys() & {"label", "probability", "spans"}
        return row | {name: list(itertools.compress(row[name], is_sure)) for name in names}
    labels = [name for name in row if re.fullmatch(r"label(_\d+)?", name)]
    return row if share >= min_probability else row | dict.fromkeys(labels, "")


def joined(row: Row, others: Sequence[tuple[str, str]]) -> Row:
    """The row and then a table's other columns. One whose name is taken gets `table_` before it."""
    row = dict(row)
    for name, cell in others:
        while name in row:
            name = f"table_{name}"
        row[name] = cell
    return row


def plain(value: Any) -> Any:
    """Python's own lists, numbers and strings."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list) and value and isinstance(value[0], list | bytes):
        return list(map(plain, value))
    return value.decode() if isinstance(value, bytes) else value
