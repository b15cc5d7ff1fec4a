"""Counts the bytes and the calls that a training step exchanges, on workers of this machine.

    python -m benchmarks.cluster_traffic

Linux counts the bytes that each worker receives, with gRPC's headers, TensorFlow's profiler the
all-reduces, and its log the requests to another worker. None depends on the machine's speed.
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from official import _internals as internals
from official.utils import Estimator, ModeKeys, RunSettings, model
from official.utils.training.classification import classifier_spec

# isort: split
import keras
import tensorflow as tf  # after `official`, which sets its environment

FIRST, LAST = 20, 40
"""The steps between which it counts. They include two polls for a signal, as any 20 steps do."""
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info
_RING_REQUEST = b"DispatchRecv rank="


class Counts(NamedTuple):
    """The bytes of the model's weights, and what one worker does in a step."""

    weights: int
    received: float
    all_reduces: float
    requests: float


def networks(params: Any) -> dict[str, keras.Model]:
    hidden = [keras.layers.Dense(512), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    return {"net": keras.Sequential([keras.Input((512,)), *hidden, keras.layers.Dense(10)])}


@model(networks, lambda params: {"net": keras.optimizers.SGD()}, settings=RunSettings)
def model_fn(features: Any, labels: Any, mode: ModeKeys, params: Any, networks: Any) -> Any:
    logits = networks["net"](features, training=mode == ModeKeys.TRAIN)
    return classifier_spec(mode, logits, labels, network="net")


def input_fn() -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors((tf.ones([64, 512]), tf.ones([64], tf.int64))).repeat()


def bytes_received() -> int:
    """Adds up this process's open TCP connections."""
    total = 0
    for each in psutil.Process().net_connections("tcp"):
        with socket.fromfd(each.fd, each.family, each.type) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            total += _BYTES_RECEIVED.unpack(info)[0]
    return total


def work(addresses: list[str], index: int) -> Counts:
    """Trains as one worker."""
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(buffering=0) as log:
        os.dup2(log.fileno(), 2)
        params = {"distribution_strategy": "multi_worker_mirrored", "batch_size": 64}
        estimator = Estimator(model_fn, folder, params=params)
        with estimator.training(input_fn) as loop:
            loop.run_until(FIRST)
            before, start = bytes_received(), log.tell()
            with tf.profiler.experimental.Profile(f"{folder}/profile"):
                loop.run_until(LAST)
            received, end = bytes_received() - before, log.tell()
        estimator.cluster.any(False)  # no worker leaves while another counts
        sums = count_sums(next(Path(folder).rglob("*.xplane.pb")))
        requests = os.pread(log.fileno(), end - start, start).count(_RING_REQUEST)
    steps = LAST - FIRST
    return Counts(
        4 * estimator.networks["net"].count_params(),
        received / steps,
        sums / steps,
        requests / steps,
    )


def count_sums(profile: Path) -> int:
    return sum(
        plane.event_metadata[event.metadata_id].name.endswith(":CollectiveReduceV2")
        for plane in internals.parse_profile(profile.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    )


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8])
    counts = parser.parse_args().workers
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "ring_alg=3"}
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["official.utils.run.estimator"])
    print("| Workers | Bytes received | Over the weights' | All-reduces | Requests |")
    print("|---|---|---|---|---|")
    for count in counts:
        with ProcessPoolExecutor(count, forks) as pool:
            found = list(pool.map(work, [free_addresses(count)] * count, range(count)))
        weights, received, sums, requests = map(statistics.mean, zip(*found, strict=True))
        cells = f"{received:,.0f} | {received / weights:.3f} | {sums:.1f} | {requests:.1f}"
        print(f"| {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
