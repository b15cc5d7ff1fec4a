"""Runs benchmark tasks, in the format of awslabs/deeplearning-benchmark."""

from official.utils.benchmark.runner import Measurement, run_task
from official.utils.benchmark.task_file import Task, generate_cfg, read_task

__all__ = ["Measurement", "Task", "generate_cfg", "read_task", "run_task"]
