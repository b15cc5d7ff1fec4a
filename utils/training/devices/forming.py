"""Forms a cluster: closes the port, waits for every worker, and starts the watchdog."""

import faulthandler
import logging
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from official import _internals as internals
from official.utils.errors import ZooError, first_line
from official.utils.flags.run_settings import RunSettings
from official.utils.training.devices.cluster import Cluster
from official.utils.training.devices.links import CHIEF, Links
from official.utils.training.devices.port import Port
from official.utils.training.devices.watchdog import Watchdog

_log = logging.getLogger(__name__)

_SECONDS_BEFORE_NOTICE, _SECONDS_BETWEEN_NOTICES = 3, 30
_LOST_AT_START = "the cluster did not form: a worker was lost while TensorFlow was starting"
_formed: list[tf.distribute.Strategy] = []
"""The cluster's strategy, once there is one. Creating a second would hang."""


def join(
    resolver: tf.distribute.cluster_resolver.ClusterResolver,
    options: tf.distribute.experimental.CommunicationOptions,
    settings: RunSettings,
) -> tf.distribute.Strategy:
    """Returns the cluster's strategy, once every worker has come."""
    if _formed:
        return _formed[0]
    links = Links(resolver, settings.worker_timeout)
    port = _port(links, links.workers[links.index].port, settings)
    with port.listen() as listener:
        _meet(links, port, listener, links.workers[CHIEF].port)
        # TensorFlow's own limits lie beyond ours, which name the cause.
        internals.set_cluster_timeouts(resolver.cluster_spec(), 3 * links.timeout)
        with port.handed_over(listener), _exiting_after(2 * links.timeout):
            links.send(missing=[])  # only now, or a worker's TensorFlow might reach `listener`
            try:
                strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
            except tf.errors.OpError as error:
                raise ZooError(f"{_LOST_AT_START}: {first_line(error)}") from None
    _watch(strategy, links)
    return strategy


def adopt(strategy: tf.distribute.Strategy, settings: RunSettings) -> None:
    """Does what can still be done for a cluster whose strategy the user has created."""
    if _formed or not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return
    if (cluster := Cluster(strategy)).size == 1:
        return
    links = Links(strategy.cluster_resolver, settings.worker_timeout)
    of_tensorflow = _port(links, links.workers[links.index].port, settings)
    of_tensorflow.look_up_hosts()
    of_tensorflow.close_to_strangers()
    if not settings.trusted_network:
        _log.warning(
            "port %d was open to every host until now. To keep it closed from the start, give "
            "distribution_strategy='multi_worker_mirrored' in params instead of train_distribute",
            of_tensorflow.number,
        )
    port = _port(links, 0, settings)
    with port.listen() as listener:
        _meet(links, port, listener, cluster.on_chief(lambda: listener.getsockname()[1]))
    links.send(missing=[])
    _watch(strategy, links)


def _port(links: Links, number: int, settings: RunSettings) -> Port:
    return Port(number, [worker.host for worker in links.workers], settings)


def _watch(strategy: tf.distribute.Strategy, links: Links) -> None:
    _formed.append(strategy)
    Watchdog(links).start()


@contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    """Ends the process with status 1 if the block hangs, even while it holds Python's lock.

    Only faulthandler's thread runs then. A shell prints our message in place of its traceback.
    """
    script = 'read _ && echo "$0" >&2; cat > /dev/null'
    command = ["sh", "-c", script, f"error: {_LOST_AT_START}; restart them all"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as shell:
        assert shell.stdin
        faulthandler.dump_traceback_later(seconds, file=shell.stdin, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def _meet(links: Links, port: Port, listener: socket.socket, chief_port: int) -> None:
    """Waits until all have reached the chief, who then has to tell them that none is missing."""
    started = time.monotonic()
    notice_at, missing = started + _SECONDS_BEFORE_NOTICE, {CHIEF}
    while True:
        unknown = port.look_up_hosts()
        port.restrict(listener)
        links.connect(listener, chief_port)
        for message in links.receive():
            if "failure" in message:
                _give_up(links, message["failure"])
            missing = {CHIEF} if "has_left" in message else set(message.get("missing", missing))
        if links.index == CHIEF:
            missing = set(range(1, len(links.workers))) - set(links.peers.values())
        awaited = missing or {i for i, each in enumerate(links.workers) if each.host in unknown}
        if not awaited:
            return
        links.send(missing=sorted(awaited))
        names = links.names(awaited)
        names += f"; no address is known for {', '.join(sorted(unknown))}" if unknown else ""
        if time.monotonic() - started >= links.timeout:
            _give_up(
                links, f"the cluster did not form within {links.timeout:g} s, for lack of {names}"
            )
        if time.monotonic() >= notice_at:
            notice_at += _SECONDS_BETWEEN_NOTICES
            _log.warning("waiting for %s", names)


def _give_up(links: Links, failure: str) -> None:
    links.send(failure=failure)
    raise ZooError(
        f"{failure}. --worker_timeout sets the limit. If a host has several addresses, give the "
        "others as --trusted_addresses"
    )
