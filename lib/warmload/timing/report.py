"""The record of one load."""

from dataclasses import dataclass

from ..units import format_bytes, format_seconds, format_speed


@dataclass(frozen=True)
class Phase:
    """A stretch of a load. Phases follow one another; the `parts` of one ran at the same time."""

    name: str
    seconds: float
    bytes: int = 0
    start: float = 0.0  # Seconds after the load began.
    parts: tuple["Phase", ...] = ()


@dataclass(frozen=True)
class LoadReport:
    checkpoint: str
    source: str  # "disk" or "ram".
    seconds: float
    bytes_read: int  # From the file: zero for a warm load.
    phases: tuple[Phase, ...]  # Their seconds add up to `seconds`.
    error: str | None = None
    bytes_loaded: int = 0  # Written into tensors, in their own precision.
    precision: str = ""
    device: str = ""
    started_at: float = 0.0  # Unix time.
    missing: tuple[str, ...] = ()  # The module's tensors that the file lacks.
    notes: tuple[str, ...] = ()

    @property
    def speed(self) -> str:
        """The pace of the phases that moved weights."""
        seconds = sum(phase.seconds for phase in self.phases if phase.bytes)
        return format_speed(self.bytes_read or self.bytes_loaded, seconds)

    def summary(self) -> str:
        if self.error:
            return f"{self.checkpoint} was not loaded. {self.error}"
        origin = "RAM" if self.source == "ram" else self.source
        details = []
        if self.speed:
            details.append(f"{format_bytes(self.bytes_read or self.bytes_loaded)} at {self.speed}")
        if self.precision:
            details.append(f"{self.precision} on {self.device}")
        if self.phases:
            longest = max(self.phases, key=lambda phase: phase.seconds)
            details.append(f"longest step: {longest.name}, {format_seconds(longest.seconds)}")
        headline = f"{self.checkpoint} loaded from {origin} in {format_seconds(self.seconds)}"
        return " ".join([f"{headline} ({'; '.join(details)}).", *self.notes])
