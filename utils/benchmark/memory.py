"""Samples the memory of a task as it runs. Sizes are in MiB.

It samples ten times a second. Pages that processes share count once for each of them.
"""

import os
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import suppress

import psutil

_SECONDS_BETWEEN_GPU_SAMPLES = 1.0
_GPU_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits")


class MemoryMonitor:
    """Watches a process with its children, and the first `num_gpus` visible GPUs."""

    def __init__(self, num_gpus: int) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(num_gpus))))
        self._gpus = set(visible.split(",")[:num_gpus]) if shutil.which(_GPU_QUERY[0]) else set()
        self._peak = 0
        self._by_gpu: dict[str, list[int]] = defaultdict(list)
        self._next_gpu_sample = 0.0

    def sample(self, process_id: int) -> None:
        total, root = 0, psutil.Process(process_id)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):  # it has just ended
                total += process.memory_info().rss
        self._peak = max(self._peak, total)
        if self._gpus and time.monotonic() >= self._next_gpu_sample:
            self._sample_gpus()
            self._next_gpu_sample = time.monotonic() + _SECONDS_BETWEEN_GPU_SAMPLES

    def metrics(self) -> dict[str, float]:
        """Returns peak CPU memory, and GPU memory's statistics over time, averaged over GPUs."""
        found = {"cpu_memory_usage": self._peak / 2**20}
        for name, statistic in (
            ("mean", statistics.fmean),
            ("std", statistics.pstdev),
            ("max", max),
        ):
            if self._by_gpu:
                per_gpu = [statistic(each) for each in self._by_gpu.values()]
                found[f"gpu_memory_usage_{name}"] = statistics.fmean(per_gpu)
        return found

    def _sample_gpus(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            table = subprocess.run(_GPU_QUERY, capture_output=True, text=True, timeout=10).stdout
            for line in table.splitlines():
                *names, used = line.replace(" ", "").split(",")
                if self._gpus.intersection(names) and used.isdecimal():
                    self._by_gpu[names[0]].append(int(used))
