"""The stop rule that tensorflow/models' recipes share."""

import numbers


def past_stop_threshold(stop_threshold: float | None, eval_metric: float) -> bool:
    """Returns whether `eval_metric` is at least `stop_threshold`; False if that is None."""
    if stop_threshold is None:
        return False
    if not isinstance(stop_threshold, numbers.Real):
        raise ValueError(f"stop_threshold must be a number or None; got {stop_threshold!r}")
    if not isinstance(eval_metric, numbers.Real):
        raise ValueError(f"eval_metric must be a number; got {eval_metric!r}")
    return bool(eval_metric >= stop_threshold)
