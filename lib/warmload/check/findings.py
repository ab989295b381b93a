"""What the check of a machine has found."""

from collections import Counter
from dataclasses import dataclass, field

from ..system.speed import DiskSpeed

PASS, FAIL, SKIPPED = "pass", "fail", "skipped"


class SkippedError(Exception):
    """A check cannot be made. The text says why."""


class FailedError(Exception):
    """A check has found a fault. The text says which."""


@dataclass(frozen=True)
class Check:
    """The outcome of one check, with what it measured, what went wrong or why it was skipped."""

    name: str
    outcome: str
    detail: str


@dataclass(frozen=True)
class LoadTime:
    """How long one loader took for a part of the model, in one state of the caches."""

    state: str
    loader: str
    bytes: int
    seconds: float


@dataclass
class Findings:
    """They grow while the check runs, and another thread may read them meanwhile."""

    facts: dict[str, str] = field(default_factory=dict)  # Replaced whole.
    checks: list[Check] = field(default_factory=list)
    times: list[LoadTime] = field(default_factory=list)
    disk: DiskSpeed | None = None
    upload: dict[str, float] | None = None  # Bytes a second, by the way taken.
    stopped_because: str = ""

    @property
    def failures(self) -> list[str]:
        return [check.name for check in self.checks if check.outcome == FAIL]

    @property
    def summary(self) -> str:
        counts = Counter(check.outcome for check in self.checks)
        tally = f"{counts[PASS]} passed, {counts[FAIL]} failed, {counts[SKIPPED]} skipped."
        return f"{self.stopped_because} {tally}".strip()
