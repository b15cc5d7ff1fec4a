"""Says what a run has understood of its data, so that a misreading shows before training."""

import logging
from collections import Counter
from collections.abc import Mapping

_log = logging.getLogger(__name__)

_MOST_LABELS = 10


def log(
    origin: str,
    task: str,
    columns: Mapping[str, str],
    counts: Mapping[str, int],
    example: tuple[str, object],
) -> None:
    """Logs the task, the columns, the commonest labels and one example.

    Args:
        origin: the file or folder that was read.
        task: such as "classification".
        columns: the name of each column that is used, by its role, such as "text". May be empty.
        counts: how often each label occurs. Empty where the labels are numbers to predict.
        example: an input, and its label.
    """
    used = "".join(f", {role} from the column {name!r}" for role, name in columns.items())
    _log.info("Task: %s, in %s%s", task, origin, used)
    if counts:
        commonest = ", ".join(f"{a} ({n:,})" for a, n in Counter(counts).most_common(_MOST_LABELS))
        rest = len(counts) - _MOST_LABELS
        _log.info("Labels: %.400s%s", commonest, f" and {rest:,} more" if rest > 0 else "")
    _log.info("Example: %.200r -> %.200s", *example)
