"""Forms a cluster: closes the port, waits for every worker, and starts the watchdog."""

import logging
import socket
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
_watchdogs: list[Watchdog] = []
"""It holds one once the cluster has formed. A process joins only one cluster in its life."""


@contextmanager
def joining(
    resolver: tf.distribute.cluster_resolver.ClusterResolver, settings: RunSettings
) -> Iterator[None]:
    """Returns once every worker has come. The block must then create the strategy."""
    if _watchdogs:
        yield
        return
    links = Links(resolver, settings.worker_timeout)
    port = _port(links, links.workers[links.index].port, settings)
    with port.listen() as listener:
        _meet(links, port, listener, links.workers[CHIEF].port)
        internals.set_cluster_timeouts(resolver.cluster_spec(), links.timeout)
        with port.handed_over(listener):
            links.send(missing=[])  # only now, or a worker's TensorFlow might reach `listener`
            try:
                yield
            except tf.errors.OpError as error:
                raise ZooError(f"the cluster did not form: {first_line(error)}") from None
    _watch(links)


def adopt(strategy: tf.distribute.Strategy, settings: RunSettings) -> None:
    """Does what can still be done for a cluster whose strategy the user has created."""
    if _watchdogs or not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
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
    _watch(links)


def _port(links: Links, number: int, settings: RunSettings) -> Port:
    return Port(number, [worker.host for worker in links.workers], settings)


def _watch(links: Links) -> None:
    _watchdogs.append(Watchdog(links))
    _watchdogs[0].start()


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
            _give_up(links, f"the cluster did not form within {links.timeout:g} s: no {names}")
        if time.monotonic() >= notice_at:
            notice_at += _SECONDS_BETWEEN_NOTICES
            _log.warning("waiting for %s", names)


def _give_up(links: Links, failure: str) -> None:
    links.send(failure=failure)
    raise ZooError(
        f"{failure}. --worker_timeout sets the limit. If a host has several addresses, give the "
        "others as --trusted_addresses"
    )
