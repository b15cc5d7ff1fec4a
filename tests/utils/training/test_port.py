"""The filter on a worker's port, on loopback, where 127.0.0.2 is a stranger."""

import socket
import sys
from contextlib import ExitStack

import pytest

from official.utils import InputError, RunSettings
from official.utils.errors import ZooError
from official.utils.training.devices import port as module
from official.utils.training.devices.port import Port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket filters")


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def closed(server, hosts=(), **settings):
    port = Port(server.getsockname()[1], hosts, RunSettings(**settings))
    assert not port.look_up_hosts()
    port.close_to_strangers()
    return port


def connect(server, source):
    return socket.create_connection(server.getsockname(), 0.1, (source, 0))


def admitted(server, *sources):
    found = []
    for source in sources:
        try:
            connect(server, source).close()
            found.append(source)
        except TimeoutError:
            pass
    return found


def test_only_this_host_the_workers_and_the_trusted_addresses_connect(server):
    closed(server, ["127.0.0.3", "::ffff:127.0.0.5"], trusted_addresses="127.1.0.0/16,::/0")
    members = ["127.0.0.1", "127.0.0.3", "127.0.0.5", "127.1.200.7"]
    assert admitted(server, "127.0.0.2", "127.2.0.1", *members) == members


def test_a_connection_from_before_the_filter_ends_only_if_it_is_a_strangers(server):
    with ExitStack() as stack:
        stranger, member = (stack.enter_context(connect(server, f"127.0.0.{n}")) for n in (2, 3))
        _, of_member = (stack.enter_context(server.accept()[0]) for _ in range(2))
        closed(server, ["127.0.0.3"])
        of_member.sendall(b"a")
        assert (stranger.recv(1), member.recv(1)) == (b"", b"a")


@pytest.mark.parametrize("system", ["macOS", "a sandbox that ignores filters"])
def test_without_filters_a_cluster_needs_a_trusted_network(server, monkeypatch, system):
    if system == "macOS":
        monkeypatch.setattr(module, "sys", type("sys", (), {"platform": "darwin"}))
    else:
        monkeypatch.setattr(module, "_attach", lambda *_: None)
    with pytest.raises(InputError, match="cannot close a worker's port.*--trusted_network"):
        closed(server)
    closed(server, trusted_network=True)
    assert admitted(server, "127.0.0.2")


def test_a_filter_that_is_too_long_is_an_error_until_a_subnet_covers_it(server):
    hosts = [f"127.3.{n // 100}.{2 * (n % 100)}" for n in range(1000)]
    with pytest.raises(InputError, match="give their subnet as --trusted_addresses"):
        closed(server, hosts)
    closed(server, hosts, trusted_addresses="127.3.0.0/16")
    assert admitted(server, "127.0.0.2", hosts[-1]) == [hosts[-1]]


def test_a_port_that_another_worker_holds_is_not_shared():
    with Port(0, [], RunSettings()).listen() as first:
        number = first.getsockname()[1]
        with pytest.raises(ZooError, match=f"cannot use port {number}: Address already in use"):
            Port(number, [], RunSettings()).listen()


def test_a_trusted_address_must_be_one():
    with pytest.raises(InputError, match="trusted_addresses: 'node7' does not appear to be"):
        RunSettings(trusted_addresses="node7")
