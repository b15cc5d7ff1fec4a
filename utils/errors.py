"""The failures that a user can act on. A main prints each as one line and exits with its status."""


class ZooError(Exception):
    exit_status = 1


class InputError(ZooError, ValueError):
    """Bad settings or data. The message names the setting or the file."""

    exit_status = 2


class NoSuchData(InputError):
    """A folder holds none of a dataset's files, as opposed to damaged ones."""


class FolderInUse(InputError):
    """Another process is training into the run folder."""


class StorageError(ZooError):
    """A file could not be written."""


class RunStopped(ZooError):
    """Training ended early, at `step`."""

    stop_reason: str

    def __init__(self, step: int, message: str) -> None:
        super().__init__(message)
        self.step = step


class Diverged(RunStopped):
    """Training stopped because the loss, or another value, is not finite."""

    stop_reason = "diverged"
    exit_status = 3

    def __init__(self, step: int, what: str = "the loss") -> None:
        super().__init__(
            step, f"diverged: {what} is not finite at step {step}; earlier checkpoints are kept"
        )


class RuleFired(RunStopped):
    """A rule of official.utils.debug found a fault, and was told to stop the run."""

    stop_reason = "rule"
    exit_status = 4


class Preempted(RunStopped):
    """Training was asked to stop before its end, and can be resumed."""

    stop_reason = "preempted"
    exit_status = 75  # EX_TEMPFAIL: try again

    def __init__(self, step: int, how: str = "the same command") -> None:
        super().__init__(step, f"preempted at step {step}; rerun {how} to resume")


def first_line(error: BaseException) -> str:
    """Returns the first line of an error, cut to 400 characters, for quoting in a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
