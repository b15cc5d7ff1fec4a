"""Clusters whose workers have their own addresses and folders, in network namespaces."""

import json
import re
import selectors
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests import hosts
from tests.hosts import PORT, Worker, network, tf_config, wait_until

pytestmark = pytest.mark.slow

SETTINGS = {"train_steps": 60, "steps_per_eval": 20, "batch_norm": True, "dropout": 0.1}
TIMEOUT = 10
LATE = 30
"""How much later than its limit a worker may exit, on a loaded machine."""
FOR_EVER = 10**6


@pytest.fixture(scope="module")
def start():
    """Starts workers, and kills any that a failed test has left."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            worker = Worker(*arguments, **options)
            stack.callback(worker.process.kill)
            return worker

        yield start


def weights_of(chief):
    result = json.loads((chief.folder / "result.json").read_text())
    assert (result["replicas"], result["global_step"]) == (3, 60)
    return result["weights_sha256"]


def try_to_connect(addresses):
    """Returns the addresses at which the port accepts a connection within 20 ms."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for address in addresses:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            client = stack.enter_context(socket.socket(family))
            client.setblocking(False)
            client.connect_ex((address, PORT))
            selector.register(client, selectors.EVENT_WRITE, address)
        time.sleep(0.02)
        ready = [key for key, _ in selector.select(0)]
        return {
            k.data for k in ready if not k.fileobj.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        }


@contextmanager
def kept_out(stranger, members, *, ipv6=True):
    """The stranger reaches a plain server on each member's port, but nothing during the block."""
    addresses = [each.ipv4 for each in members] + [each.ipv6 for each in members if ipv6]
    options = {"family": socket.AF_INET6, "dualstack_ipv6": True} if ipv6 else {}
    with ExitStack() as stack:
        for member in members:
            stack.enter_context(member.call(lambda: socket.create_server(("", PORT), **options)))
        wait_until(lambda: stranger.call(try_to_connect, addresses) == set(addresses))
    is_over = threading.Event()

    def keep_trying():
        reached = set()
        while not is_over.is_set():
            reached |= try_to_connect(addresses)
        return reached

    with ThreadPoolExecutor(1) as thread:
        reached = thread.submit(stranger.call, keep_trying)
        try:
            yield
        finally:
            is_over.set()
    assert reached.result() == set()


@pytest.fixture(scope="module")
def on_loopback(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loopback")
    addresses = [f"127.0.0.1:{PORT + index}" for index in range(3)]
    with network(1) as (host,):
        workers = [
            start(folder / str(i), SETTINGS, tf_config(addresses, i), host=host) for i in range(3)
        ]
        for worker in workers:
            worker.finish()
    return weights_of(workers[0])


def test_three_hosts_end_as_on_loopback_and_a_fourth_never_connects(start, on_loopback, tmp_path):
    """The last host is listed by IPv6, so it reaches the others from an address that is not."""
    with network(4) as (*members, stranger), kept_out(stranger, members):
        addresses = [f"{each.ipv4}:{PORT}" for each in members[:2]] + [
            f"[{members[2].ipv6}]:{PORT}"
        ]
        settings = SETTINGS | {"trusted_addresses": f"{members[2].ipv4},fd77::/126"}
        workers = [
            start(tmp_path / str(index), settings, tf_config(addresses, index), host=host)
            for index, host in enumerate(members)
        ]
        for worker in workers:
            worker.finish()
    assert weights_of(workers[0]) == on_loopback
    assert not any(worker.folder.exists() for worker in workers[1:])


def test_a_cut_link_ends_all_and_a_restart_ends_in_the_unbroken_bits(start, on_loopback, tmp_path):
    """These hosts have no IPv6. The restart is SageMaker's, where a host's name may come late."""
    with network(4, ipv6=False) as (*members, stranger):
        addresses = [f"{each.ipv4}:{PORT}" for each in members]
        settings = SETTINGS | {"worker_timeout": TIMEOUT}
        pauses = {f"step {step}": 1 for step in range(30, 60)}
        with kept_out(stranger, members, ipv6=False):
            workers = [
                start(
                    tmp_path / str(i), settings, tf_config(addresses, i), host=host, pauses=pauses
                )
                for i, host in enumerate(members)
            ]
            wait_until(lambda: "pausing" in workers[2].log.read_text())
        members[2].ip("link set dev eth0 down")
        cut_at = time.monotonic()
        for worker, lost in zip(workers, (2, 2, 0), strict=True):
            assert f"error: the link to worker {lost} ({addresses[lost]}) is down" in worker.finish(
                1
            )
        assert time.monotonic() - cut_at < TIMEOUT + LATE

        members[2].ip("link set dev eth0 up")
        lines = [f"{each.ipv4} algo-{each.number}\n" for each in members]
        (names := tmp_path / "hosts").write_text("".join(lines[:2]))

        def in_job(index):
            env = {
                "SM_HOSTS": '["algo-1", "algo-2", "algo-3"]',
                "SM_CURRENT_HOST": f"algo-{index + 1}",
            }
            return start(tmp_path / str(index), SETTINGS, env, host=members[index], names=names)

        workers = [in_job(0), in_job(1)]
        awaited = "waiting for worker 2 (algo-3:2224); no address is known for algo-3"
        wait_until(lambda: all(awaited in worker.log.read_text() for worker in workers))
        names.write_text("".join(lines))
        outputs = [worker.finish() for worker in (*workers, in_job(2))]
    assert "Resuming toy from step 20 " in outputs[0]
    assert weights_of(workers[0]) == on_loopback


@pytest.fixture(scope="module")
def troubled(start, tmp_path_factory):
    """Clusters that mostly wait, and so run side by side. Any fault is the second worker's."""
    long = TIMEOUT + 2
    in_python = {"distribution_strategy": "multi_worker_mirrored"}
    cases = {
        "absent": (hosts.main, SETTINGS, {}, {}),
        "lost": (hosts.main_that_loses_a_worker_at_the_start, SETTINGS, {}, {}),
        "input": (
            hosts.second_estimator,
            in_python | {"iterations_per_loop": 100},
            {},
            {"input 25": FOR_EVER},
        ),
        "step": (hosts.estimator_with_own_strategy, {}, {}, {"step 25": FOR_EVER}),
        "slow": (
            hosts.main,
            {"train_steps": 20, "steps_per_eval": 20, "iterations_per_loop": 100},
            dict.fromkeys(("trace", "save", "evaluation 2"), long)
            | {f"step {step}": 1 for step in range(3, 3 + long)},
            {"data": 2 * long},
        ),
    }
    with ExitStack() as stack:
        clusters = {}
        for name, (program, settings, *pauses) in cases.items():
            folder, members = tmp_path_factory.mktemp(name), stack.enter_context(network(3))
            addresses = [f"{each.ipv4}:{PORT}" for each in members[: 2 + (name == "absent")]]
            settings = settings | {"worker_timeout": TIMEOUT}
            workers = [
                start(
                    folder / str(i),
                    settings,
                    tf_config(addresses, i),
                    host=members[i],
                    program=program,
                    pauses=pauses[i],
                )
                for i in range(2)
            ]
            clusters[name] = workers
        yield clusters


def test_a_worker_that_never_comes_is_named(troubled):
    for worker in troubled["absent"]:
        output = worker.finish(1)
        assert "warning: waiting for worker" in output
        assert (
            "error: the cluster did not form within 10 s, for lack of worker 2 (10.77.0.3:"
            in output
        )


def test_a_worker_that_is_lost_while_tensorflow_starts_ends_the_other(troubled):
    chief, _ = troubled["lost"]
    chief.finish(1)
    wait_until(lambda: "a worker was lost while TensorFlow was starting" in chief.log.read_text())


@pytest.mark.parametrize(("fault", "cause"), [("input", "the input"), ("step", "a step")])
def test_a_hang_ends_both_estimators_and_is_named(troubled, fault, cause):
    for worker in troubled[fault]:
        output = worker.finish(1)
        assert f"{cause} on worker 1 (10.77.0.2:2222) hangs: no progress for 10 s" in output
        assert ("was open to every host until now" in output) == (fault == "step")


def test_long_preparation_tracing_loops_saves_and_evaluations_are_waited_for(troubled):
    output = "".join(worker.finish() for worker in troubled["slow"])
    for place in ("data", "trace", "step 14", "save", "evaluation 2"):
        assert f"pausing in {place}\n" in output
    assert re.search(r"the cluster has waited \d+ s for an evaluation on worker 0", output)
