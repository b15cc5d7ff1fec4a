"""The watchdog's verdicts, on made-up reports. test_hosts.py has real clusters."""

import pytest
import tensorflow as tf

from official.utils.training.devices.links import Links
from official.utils.training.devices.watchdog import Watchdog

EXITED, SILENT = "exited", "silent"


def verdict(*statuses, index=0, later=()):
    """Returns the seconds to the verdict and its text, when workers keep reporting `statuses`.

    `later` replaces them after one report. The timeout is 100 s.
    """
    jobs = tf.train.ClusterSpec({"chief": ["a:1"], "worker": ["b:1", "c:1"]})
    task = [("chief", 0), ("worker", 0), ("worker", 1)][index]
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(jobs, "", *task)
    watchdog = Watchdog(Links(resolver, 100))
    for second in range(2000):
        messages = []
        for sender, status in enumerate(later if second and later else statuses):
            if status == EXITED:
                messages += [{"sender": sender, "has_left": True}] * (second == 1)
            elif status != SILENT:
                messages += [{"sender": sender, "status": status}]
        if failure := watchdog.judge(messages, 1):
            return second, failure
    return None


@pytest.mark.parametrize(
    ("statuses", "seconds", "cause"),
    [
        ([("compute", 9), ("compute", 9), ("input", 7)], 100, "the input on worker 1 (c:1)"),
        ([("exchange", 9), ("compute", 9), ("exchange", 9)], 100, "a step on worker 0 (b:1)"),
        ([("startup", 3), ("first input", 1), ("startup", 3)], 1000, "the first batch of the"),
        ([("evaluation", 9), ("exchange", 9), ("exchange", 9)], 1000, "an evaluation on chief 0"),
    ],
)
def test_a_hang_names_who_is_furthest_behind(statuses, seconds, cause):
    found = verdict(*statuses)
    assert found[0] == seconds and found[1].startswith(cause)


@pytest.mark.parametrize("activity", ["checkpoints", "tracing", "other"])
def test_work_without_a_limit_is_waited_for_aloud(activity, log):
    assert verdict((activity, 9), ("compute", 12), ("compute", 12)) is None
    assert "the cluster has waited 50 s for" in log.text and " on chief 0 (a:1)" in log.text


def test_a_worker_may_exit_first_unless_another_waits():
    busy, waiting = ("other", 9), ("exchange", 9)
    assert verdict(busy, busy, busy, later=[busy, EXITED, EXITED]) is None
    found = verdict(waiting, busy, waiting, later=[waiting, EXITED, waiting])
    assert found == (11, "worker 0 (b:1) exited while the others were still at work")
    assert verdict(busy, waiting, index=1, later=[EXITED, waiting])[1].startswith(
        "chief 0 (a:1) ex"
    )


@pytest.mark.parametrize(("activity", "seconds"), [("compute", 100), ("checkpoints", 300)])
def test_a_frozen_chief_is_named_by_the_others(activity, seconds):
    found = verdict((activity, 9), ("compute", 9), index=1, later=[SILENT, ("compute", 9)])
    assert found[0] == seconds and found[1].startswith("the link to chief 0 (a:1) is down, or")
