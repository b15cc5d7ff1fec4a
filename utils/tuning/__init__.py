"""Profiles a run, and tunes its input pipeline and its step."""

from official.utils.tuning.pipeline import optimize_input_fn
from official.utils.tuning.profiler import StepProfiler

__all__ = ["StepProfiler", "optimize_input_fn"]
