"""Giving up on a mount that has stopped answering. No system can cancel such a call, so a thread is left in it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..common.errors import CheckpointError

Result = TypeVar("Result")

STALL_SECONDS = 120.0  # Disks spin up, and cloud drives fetch a file before they answer.
SECONDS_IF_INTERRUPTED = 10.0

_BRIEF_SECONDS = 2.0
_POLL_SECONDS = 0.1


class StalledError(CheckpointError):
    """A drive did not answer. The call may still return, and write into whatever memory it was given."""


def is_drive_error(error: CheckpointError) -> bool:
    """Whether the drive is at fault rather than the file."""
    return isinstance(error, StalledError) or isinstance(error.__cause__, OSError)


class StallLimit:
    """How long a drive may take to answer. A host sets `is_interrupted` to follow its Interrupt button."""

    def __init__(self) -> None:
        self.is_interrupted: Callable[[], bool] = lambda: False

    def is_exceeded(self, seconds: float) -> bool:
        return seconds >= STALL_SECONDS or (seconds >= SECONDS_IF_INTERRUPTED and self.is_interrupted())


STALL_LIMIT = StallLimit()


def if_responsive(call: Callable[[], Result]) -> Result | None:
    """The result of a call that can be done without, or None if the drive does not answer soon."""
    with suppress(StalledError):
        return unless_stalled(Path(), call, lambda seconds: seconds >= _BRIEF_SECONDS)
    return None


def unless_stalled(
    path: Path, call: Callable[[], Result], is_too_long: Callable[[float], bool] = STALL_LIMIT.is_exceeded
) -> Result:
    """Runs a call on a thread of its own, and raises StalledError if it takes too long."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="warmload-read", daemon=True)
    began = time.monotonic()
    try:
        thread.start()
    except RuntimeError:  # Python is ending, while a copy is still being staged.
        return call()
    while thread.is_alive():
        thread.join(_POLL_SECONDS)
        if thread.is_alive() and is_too_long(seconds := time.monotonic() - began):
            raise StalledError(
                f"{path.name} was given up: its drive did not answer for {seconds:.0f} s. "
                "Reconnect the drive or the network, then load it again."
            )
    if errors:
        raise errors.pop()
    return results.pop()
