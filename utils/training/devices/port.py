"""Keeps strangers from a worker's port, through which any peer can run TensorFlow ops.

TensorFlow listens on every interface and has no option for that. So Linux is given a socket
filter, in classic BPF, that drops packets by their source address. It needs no privileges.
"""

import ctypes
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import psutil

from official.utils.errors import InputError, ZooError
from official.utils.flags.run_settings import RunSettings

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_PACKET, _STORE, _LOAD_STORED, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 2, 0x60, 0x54, 0x15, 6
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF
_FIRST_WORD_OF_SOURCE = {4: 3, 6: 2}  # in the header of each version of IP
_WHOLE_PACKET, _SECOND_SOCKET = 2**32 - 1, 1
_TRUST = "If you trust the whole network, give --trusted_network"


class Port:
    """A port that only `hosts`, this host and trusted_addresses reach, unless all are trusted."""

    def __init__(self, number: int, hosts: Iterable[str], settings: RunSettings) -> None:
        self.number = number
        self._is_open = settings.trusted_network
        self._unknown = set() if self._is_open else set(hosts)
        interfaces = (each for some in psutil.net_if_addrs().values() for each in some)
        own = [e.address for e in interfaces if e.family in (socket.AF_INET, socket.AF_INET6)]
        self._admitted = set(map(_network, [*own, *settings.trusted_addresses]))
        if not (self._is_open or _filters_work()):
            raise InputError(
                "this system cannot close a worker's port to other hosts, and whoever reaches the "
                f"port can run code as you. {_TRUST}"
            )

    def look_up_hosts(self) -> set[str]:
        """Admits the hosts whose names resolve by now, and returns the others.

        SageMaker and Kubernetes publish a name only once its host has started.
        """
        for host in sorted(self._unknown):
            with suppress(OSError):
                found = socket.getaddrinfo(host, None)
                self._admitted |= {_network(str(address[0])) for *_, address in found}
                self._unknown.remove(host)
        return self._unknown

    def listen(self) -> socket.socket:
        """Takes the port. In the block of `handed_over`, TensorFlow may take it too."""
        is_dual = _has_ipv6()
        listener = socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_dual:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            listener.bind(("", self.number))
        except OSError as error:
            listener.close()
            raise ZooError(f"this worker cannot use port {self.number}: {error.strerror}") from None
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.restrict(listener)
        listener.listen(socket.SOMAXCONN)
        return listener

    def restrict(self, listener: socket.socket) -> None:
        """Lets only the hosts that are admitted so far connect to `listener`."""
        if not self._is_open:
            _attach(listener, _SO_ATTACH_FILTER, self._admitted, _WHOLE_PACKET)

    @contextmanager
    def handed_over(self, listener: socket.socket) -> Iterator[None]:
        """Lets TensorFlow start its server in the block, with no moment open to strangers.

        Its socket can be given a filter only afterwards. Until then it shares the port with
        `listener`, which now drops everything, and Linux steers all strangers to that one.
        """
        with listener, mock.patch.dict(os.environ, TF_GRPC_REUSE_PORT="true"):
            if self._is_open:
                listener.close()
            else:
                _attach(listener, _SO_ATTACH_FILTER, [], _WHOLE_PACKET)
                _attach(listener, _SO_ATTACH_REUSEPORT_CBPF, self._admitted, _SECOND_SOCKET)
            yield
            self.close_to_strangers(besides=listener.fileno())

    def close_to_strangers(self, besides: int | None = None) -> None:
        """Filters the sockets on which this process listens, and ends any stranger's connection."""
        if self._is_open:
            return
        if not (servers := [e for e in self._connections() if not e.raddr and e.fd != besides]):
            raise InputError(f"found no server to close on port {self.number}. {_TRUST}")
        for each in servers:
            with socket.fromfd(each.fd, each.family, each.type) as server:
                self.restrict(server)
        for each in self._connections():
            if each.raddr and not self._admits(each.raddr.ip):
                with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as stranger:
                    stranger.shutdown(socket.SHUT_RDWR)

    def _connections(self) -> list[Any]:
        return [e for e in psutil.Process().net_connections("tcp") if e.laddr.port == self.number]

    def _admits(self, address: str) -> bool:
        return any(_network(address).network_address in each for each in self._admitted)


def _network(text: str) -> Network:
    """Drops an IPv6 address's zone, and unwraps an IPv4 address that is written as IPv6."""
    text = text.partition("%")[0]
    return ipaddress.ip_network(text.removeprefix("::ffff:") if "." in text else text, strict=False)


def _has_ipv6() -> bool:
    """Decides as gRPC does, since only sockets of one family share a port."""
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def _filters_work() -> bool:
    """Tries a filter on a socket of our own, since a sandbox may accept one and ignore it."""
    if sys.platform != "linux":
        return False
    with suppress(OSError, InputError), socket.create_server(("127.0.0.1", 0)) as listener:
        _attach(listener, _SO_ATTACH_FILTER, [], _WHOLE_PACKET)
        try:
            socket.create_connection(listener.getsockname(), timeout=0.1).close()
        except TimeoutError:
            return True
    return False


def _attach(target: socket.socket, option: int, networks: Iterable[Network], result: int) -> None:
    """Attaches a program that returns `result` for a packet from these networks, and else 0."""
    program = []  # of (operation, jump if true, jump if false, operand)
    for word in range(6):
        program += [(_LOAD_PACKET, 0, 0, _IP_HEADER + 4 * word), (_STORE, 0, 0, word)]
    for network in _without_overlaps(networks):
        tests = [(0, 0xF0000000, network.version << 28)]
        words = (struct.iter_unpack("!I", each.packed) for each in (network.netmask, network[0]))
        for word, ((mask,), (value,)) in enumerate(zip(*words, strict=True)):
            tests.append((_FIRST_WORD_OF_SOURCE[network.version] + word, mask, value))
        for done, (word, mask, value) in enumerate(tests, 1):
            to_next_network = 3 * (len(tests) - done) + 1
            program += [(_LOAD_STORED, 0, 0, word), (_AND, 0, 0, mask)]
            program += [(_JUMP_IF_EQUAL, 0, to_next_network, value)]
        program += [(_RETURN, 0, 0, result)]
    program += [(_RETURN, 0, 0, 0)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    try:
        described = struct.pack("HP", len(program), ctypes.addressof(code))
        target.setsockopt(socket.SOL_SOCKET, option, described)
    except OSError as error:
        raise InputError(
            f"Linux refused the filter for this worker's port: {error.strerror}. With hundreds of "
            f"hosts, give their subnet as --trusted_addresses. {_TRUST}"
        ) from None


def _without_overlaps(networks: Iterable[Network]) -> Iterator[Network]:
    """Merges neighbours too, since Linux limits a filter's length."""
    for version in (4, 6):
        of_version: list[Any] = [each for each in networks if each.version == version]
        yield from ipaddress.collapse_addresses(of_version)
