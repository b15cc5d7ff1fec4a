"""Ends every worker, and names the cause, when a cluster has stopped making progress."""

import logging
import math
import os
import threading
import time

from official.utils.flags import script_mode
from official.utils.training.devices.links import CHIEF, Links, Message
from official.utils.training.devices.progress import PROGRESS, Status

_log = logging.getLogger(__name__)

_LIMITS = {
    "exchange": (1, "an exchange between workers"),
    "input": (1, "the input"),
    "compute": (1, "a step"),
    "first input": (10, "the first batch of the input"),
    "startup": (10, "the first step"),
    "evaluation": (10, "an evaluation"),
    "watching": (10, "capture or profiling"),
    "checkpoints": (math.inf, "a checkpoint"),
    "tracing": (math.inf, "tracing"),
    "other": (math.inf, "work outside of the steps"),
}
"""For each activity, how many timeouts it may go without progress, and its name in a message."""
_MOST_TIMEOUTS_OF_SILENCE = 3
_SECONDS_AFTER_AN_EXIT = 10
_SECONDS_TO_LEAVE = 3
_SECONDS_BETWEEN_NOTICES = 60


class Watchdog:
    """Each worker reports its status at each tick. The chief judges, or in its absence each one."""

    def __init__(self, links: Links) -> None:
        self._links = links
        peers = range(len(links.workers)) if links.index == CHIEF else [CHIEF, links.index]
        self._statuses = dict.fromkeys(peers, Status("other"))
        self._heard_at = dict.fromkeys(peers, 0.0)
        self._exited: set[int] = set()
        self._now = self._progress_at = self._notice_at = 0.0

    def start(self) -> None:
        PROGRESS.start_marking()
        # It is no daemon, so Python waits for it at the end, even in a child of multiprocessing.
        threading.Thread(target=self._watch, name="watchdog", daemon=False).start()

    def _watch(self) -> None:
        links = self._links
        while threading.main_thread().is_alive():
            started, status = time.monotonic(), PROGRESS.status()
            links.send(status=status)
            messages = [*links.receive(), {"sender": links.index, "status": status}]
            # While this process is suspended or starved, time does not count against the others.
            seconds = min(time.monotonic() - started, 5 * links.tick)
            if failure := self.judge(messages, seconds):
                self._end(failure)
        self._leave()

    def _leave(self) -> None:
        """Waits until all are done, since another may still be reading our last exchange."""
        links, deadline = self._links, time.monotonic() + _SECONDS_TO_LEAVE
        awaited = set(self._statuses) - self._exited - {links.index}
        while awaited and time.monotonic() < deadline:
            if links.index != CHIEF:
                links.send(is_done=True)
            ended = (each for each in links.receive() if each.keys() & {"is_done", "has_left"})
            awaited -= {each["sender"] for each in ended}
        links.send(is_done=True)

    def judge(self, messages: list[Message], seconds: float) -> str | None:
        """Takes in what has come in the last `seconds`, and returns any reason to end the run."""
        self._now += seconds
        links, timeout = self._links, self._links.timeout
        for message in messages:
            if failure := message.get("failure") or self._note(message):
                return failure
        present = [index for index in self._statuses if index not in self._exited]
        limits = [_LIMITS[self._statuses[index].activity][0] for index in present]
        # A long call that holds Python's lock silences a worker too, so the activity counts here.
        for index, limit in zip(present, limits, strict=True):
            if self._silence(index) >= min(limit, _MOST_TIMEOUTS_OF_SILENCE) * timeout:
                return self._no_answer(index)
        if max(map(self._silence, present)) >= timeout / 2:
            return None  # then that is the cause to name
        if links.index != CHIEF and CHIEF not in self._exited:
            return None
        still = self._now - self._progress_at
        if self._exited and still >= max(limits) * min(timeout, _SECONDS_AFTER_AN_EXIT):
            return f"{links.names(self._exited)} exited while the others were still at work"
        if still >= max(limits) * timeout:
            return f"{self._awaited()} hangs: no progress for {max(limits) * timeout:g} s"
        unsaid = self._now - max(self._progress_at, self._notice_at)
        if min(limits) < math.inf and unsaid >= min(timeout / 2, _SECONDS_BETWEEN_NOTICES):
            self._notice_at = self._now
            _log.warning("the cluster has waited %.0f s for %s", still, self._awaited())
        return None

    def _note(self, message: Message) -> str | None:
        sender = message["sender"]
        if "has_left" in message and self._silence(sender) >= self._links.timeout / 2:
            return self._no_answer(sender)
        self._heard_at[sender] = self._now
        if "has_left" in message:
            self._exited.add(sender)
            self._progress_at = self._now
        elif "status" in message and Status(*message["status"]) != self._statuses[sender]:
            self._statuses[sender], self._progress_at = Status(*message["status"]), self._now
        return None

    def _silence(self, index: int) -> float:
        return self._now - self._heard_at[index]

    def _no_answer(self, index: int) -> str:
        return (
            f"the link to {self._links.names([index])} is down, or that worker is frozen: no "
            f"answer for {self._silence(index):.0f} s"
        )

    def _awaited(self) -> str:
        """Names the workers that are furthest behind, and what they are doing."""
        ranks = {
            index: (status.position, status.activity == "exchange", status.activity)
            for index, status in self._statuses.items()
            if index not in self._exited
        }
        last = min(ranks.values())
        behind = [index for index, rank in ranks.items() if rank == last]
        return f"{_LIMITS[last[2]][1]} on {self._links.names(behind)}"

    def _end(self, failure: str) -> None:
        """The main thread cannot be interrupted in an op, so the process ends without it."""
        # The delay lets the others hear the cause before they see TensorFlow's connection break.
        ending = threading.Timer(2 * self._links.tick + 1, os._exit, [1])
        ending.start()
        self._links.send(failure=failure)
        message = f"{failure}. --worker_timeout sets the limit; restart them all to resume"
        script_mode.report_failure(message)
        _log.error("%s", message)
        ending.join()
