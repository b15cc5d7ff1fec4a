"""Connects each worker to the chief, apart from TensorFlow, whose own calls wait for ever."""

import json
import selectors
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import tensorflow as tf

Message = dict[str, Any]
CHIEF = 0
_SECONDS_TO_CONNECT = 3


class Worker(NamedTuple):
    task: str
    address: str

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])


class Links:
    """Carries lines of JSON between the chief and each other worker."""

    def __init__(
        self, resolver: tf.distribute.cluster_resolver.ClusterResolver, timeout: float
    ) -> None:
        jobs = resolver.cluster_spec().as_dict()
        self.workers = [
            Worker(f"{job} {index}", address)
            for job in ("chief", "worker")
            for index, address in enumerate(jobs.get(job, ()))
        ]
        tasks = [worker.task for worker in self.workers]
        self.index = tasks.index(f"{resolver.task_type} {resolver.task_id}")
        self.timeout = timeout
        self.tick = min(1.0, timeout / 20)
        """The seconds between a worker's messages."""
        self.peers: dict[socket.socket, int] = {}
        """The worker at the other end of each connection that has brought a message."""
        self._unread: dict[socket.socket, bytes] = {}
        self._selector = selectors.DefaultSelector()

    def names(self, indices: Iterable[int]) -> str:
        names = [f"{self.workers[i].task} ({self.workers[i].address})" for i in sorted(indices)]
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")

    def connect(self, listener: socket.socket, chief_port: int) -> None:
        """The chief accepts those who have come. Any other tries once to reach the chief."""
        listener.setblocking(False)
        with suppress(OSError):
            while self.index == CHIEF:
                self._add(listener.accept()[0])
            if not self._unread:
                address = (self.workers[CHIEF].host, chief_port)
                self._add(socket.create_connection(address, _SECONDS_TO_CONNECT))

    def send(self, **message: Any) -> None:
        """Sends to every peer. A broken connection shows in `receive`."""
        line = json.dumps({"sender": self.index, **message}).encode() + b"\n"
        for connection in self._unread:
            with suppress(OSError):
                connection.sendall(line)

    def receive(self) -> list[Message]:
        """Waits for a tick, and returns what has come. A closed connection gives `has_left`."""
        time.sleep(self.tick)
        ready: list[Any] = [key.fileobj for key, _ in self._selector.select(0)]
        return [message for connection in ready for message in self._read(connection)]

    def _add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # Linux then ends a dead link
            connection.setsockopt(socket.IPPROTO_TCP, option, round(1000 * self.timeout))
        self._unread[connection] = b""
        self._selector.register(connection, selectors.EVENT_READ)

    def _read(self, connection: socket.socket) -> list[Message]:
        with suppress(OSError, ValueError, TypeError, KeyError):  # such as a health check's bytes
            if data := connection.recv(2**20):
                *lines, self._unread[connection] = (self._unread[connection] + data).split(b"\n")
                messages = list(map(json.loads, lines))
                for message in messages:
                    self.peers[connection] = int(message["sender"])
                return messages
        self._selector.unregister(connection)
        del self._unread[connection]
        connection.close()
        sender = self.peers.pop(connection, None)
        return [] if sender is None else [{"sender": sender, "has_left": True}]
