"""The stop rule that tensorflow/models' recipes share."""

import numbers


def past_stop_threshold(stop_threshold: float | None, eval_metric: float) -> bool:
    """Whether `eval_metric` has reached `stop_threshold`. None is never reached."""
    if stop_threshold is None:
        return False
    if not isinstance(stop_threshold, numbers.Real):
        raise ValueError(f"stop_threshold must be a number or None; got {stop_threshold!r}")
    if not isinstance(eval_metric, numbers.Real):
        raise ValueError(f"eval_metric must be a number; got {eval_metric!r}")
    return bool(eval_metric >= stop_threshold)
