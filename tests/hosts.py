"""Hosts in network namespaces of a test's own making, and workers that run on them.

The workers are forked from one process that has imported TensorFlow, which saves each the import.
"""

import ctypes
import dataclasses
import json
import multiprocessing
import os
import shutil
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from official.utils import Estimator, ModeKeys, Recipe, RunConfig, model
from official.utils.training.weights import checkpoints
from tests import toy

# isort: split
import tensorflow as tf  # after `official`, which sets its environment

PORT = 2222
PATIENCE = 300
"""How long a test waits for what should take seconds, since the machine may be loaded."""
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__])


@dataclasses.dataclass(frozen=True)
class Host:
    namespace: str
    number: int

    @property
    def ipv4(self):
        return f"10.77.0.{self.number}"

    @property
    def ipv6(self):
        return f"fd77::{self.number}"

    def ip(self, *commands):
        batch = ["ip", "-netns", self.namespace, "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)

    def enter(self):
        """Moves the calling thread to this host."""
        with open(f"/run/netns/{self.namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _NEW_NETWORK) == 0

    def call(self, function, *arguments):
        with ThreadPoolExecutor(1, initializer=self.enter) as thread:
            return thread.submit(function, *arguments).result()


@contextmanager
def network(count, *, ipv6=True):
    """Yields `count` hosts on a switch, which has a namespace too. No route leads out of them."""
    if not shutil.which("ip"):
        pytest.skip("needs the ip command of iproute2")
    prefix = f"zoo-test-{uuid.uuid4().hex[:8]}"
    switch, *hosts = (Host(f"{prefix}-{number}", number) for number in range(count + 1))
    with ExitStack() as stack:
        for each in (switch, *hosts):
            made = subprocess.run(["ip", "netns", "add", each.namespace], capture_output=True)
            if made.returncode:
                pytest.skip(f"network namespaces are not allowed: {made.stderr.decode().strip()}")
            stack.callback(subprocess.run, ["ip", "netns", "delete", each.namespace])
        try:
            switch.ip("link add name hub type bridge", "link set dev hub up")
            for host in hosts:
                plug, end = f"plug{host.number}", f"eth0 netns {host.namespace}"
                switch.ip(f"link add name {plug} type veth peer name {end}")
                switch.ip(f"link set dev {plug} master hub up")
                if ipv6:
                    host.ip(f"address add {host.ipv6}/64 dev eth0 nodad")
                else:
                    host.call(Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text, "1")
                host.ip(f"address add {host.ipv4}/24 dev eth0")
                host.ip("link set dev lo up", "link set dev eth0 up")
        except (subprocess.CalledProcessError, OSError) as error:
            pytest.skip(f"this kernel cannot join network namespaces: {error}")
        yield hosts


def tf_config(addresses, index):
    task = {"type": "worker", "index": index}
    return {"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": task})}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Worker:
    """Runs `program(folder, settings)` in a process of its own, on `host`.

    `pauses` gives, by the name of a place in the program, the seconds to sleep there once.
    """

    def __init__(self, folder, settings, env, *, host, program=None, names=None, pauses=None):
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.log.write_text("")
        arguments = (program or main, folder, settings, env, host, names, pauses or {})
        self.process = _FORKS.Process(target=_work, args=arguments, daemon=True)
        self.process.start()

    def finish(self, status=0):
        """Waits for it to exit with `status`, and returns all that it has printed."""
        self.process.join(PATIENCE)
        self.process.kill()
        assert self.process.exitcode == status, self.log.read_text()
        return self.log.read_text()


def _work(program, folder, settings, env, host, names, pauses):
    with open(folder.with_suffix(".log"), "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    host.enter()
    if names:  # this process alone sees the file in place of /etc/hosts
        assert ctypes.CDLL(None).unshare(_NEW_MOUNTS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", names, "/etc/hosts"], check=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(env | {f"PAUSE {place}": str(seconds) for place, seconds in pauses.items()})
    program(folder, settings)


def _pause(place):
    if seconds := int(os.environ.pop(f"PAUSE {place}", 0)):
        print(f"pausing in {place}", flush=True)
        if place == "data":  # like a long call into C, this holds Python's lock
            ctypes.PyDLL(None).sleep(seconds)
        else:
            time.sleep(seconds)


def _after_pause(kind, number, tensor):
    """Returns `tensor`, after any pause that is named like "input 30"."""
    paused = tf.numpy_function(lambda n: _pause(f"{kind} {n}") or n, [number], tf.int64)
    with tf.control_dependencies([paused]):
        return tf.identity(tensor)


@model(toy.networks, toy.optimizers, settings=toy.ToySettings)
def model_fn(features, labels, mode, params, networks):
    _pause("trace")
    if mode == ModeKeys.TRAIN:
        features = _after_pause("step", labels[0] // 10, features)
    logits = networks["net"](features, training=mode == ModeKeys.TRAIN)
    return toy.classifier_spec(mode, logits, None if labels is None else labels % 10, network="net")


def input_fn(is_training, context):
    """A label's tens give the number of its step, for the model_fn to pause at."""
    kind = "input" if is_training else "evaluation"
    batches = toy.input_fn(is_training, 12, context=context).enumerate(context.start_step + 1)
    return batches.map(lambda n, batch: (_after_pause(kind, n, batch[0]), batch[1] + 10 * n))


def plan(settings):
    _pause("data")
    return dataclasses.replace(
        toy.plan(settings),
        model_fn=model_fn,
        train_input_fn=lambda context: input_fn(True, context),
        eval_input_fn=lambda context: input_fn(False, context),
    )


recipe = Recipe(toy.ToySettings, plan)


def main(folder, settings):
    save = checkpoints.Checkpoints.save
    checkpoints.Checkpoints.save = lambda *arguments: _pause("save") or save(*arguments)
    settings = {"model_dir": folder, "batch_size": 12, "export": False, **settings}
    recipe.main([f"--{name}={value}" for name, value in settings.items()])


def estimator(folder, settings, config=None):
    Estimator(model_fn, folder, config, settings).train(
        lambda context: input_fn(True, context), steps=50
    )


def second_estimator(folder, settings):
    Estimator(model_fn, folder, params=settings)
    estimator(folder, settings)


def main_that_loses_a_worker_at_the_start(folder, settings):
    if folder.name == "1":
        tf.distribute.MultiWorkerMirroredStrategy = lambda *_: os._exit(9)
    main(folder, settings)


def estimator_with_own_strategy(folder, settings):
    config = RunConfig(train_distribute=tf.distribute.MultiWorkerMirroredStrategy())
    estimator(folder, settings, config)
