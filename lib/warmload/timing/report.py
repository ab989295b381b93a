"""The record of one load."""

from dataclasses import dataclass, field, replace

from ..common.units import format_bytes, format_seconds, format_speed

# The kinds of phase.
READ = "read"
COPY = "copy"
HASH = "hash"
BUILD = "build"  # Constructing a model, and discarding the previous one.
HOST = "host"
EXTENSION = "extension"
OWN = "warmload"

# The names of two phases.
READ_ORIGINAL = "Read weights from disk"
READ_STAGED = "Read the staged copy"
ORIGINS = {"disk": "disk", "staged": "its staged copy", "ram": "RAM"}  # Each source, after "from".


@dataclass(frozen=True)
class Phase:
    """A stretch of a load. Phases follow one another; the `parts` of one ran at the same time."""

    name: str
    seconds: float
    bytes: int = 0
    start: float = 0.0  # Seconds after the load began.
    parts: tuple["Phase", ...] = ()
    kind: str = OWN


@dataclass
class Evidence:
    """What was measured during a load, beside its phases."""

    read_bytes: int = 0  # By our own reader, also before the load began.
    read_seconds: float = 0.0  # For which the disk was busy with them.
    storage: str = ""
    storage_kind: str = ""
    surplus_bytes: int = 0  # Read, and then lost to a narrower precision.
    ema_bytes: int = 0  # Skipped, and left for the hash to read.
    budget_bytes: int = 0
    lacking_bytes: int = 0  # What the cache lacked to keep the model, now or earlier.
    swapped_bytes: int = 0
    rebuilt_because: str = ""
    staging_is_on: bool = False


@dataclass(frozen=True)
class LoadReport:
    """What one load did, and where its time went."""

    checkpoint: str
    source: str  # "disk", "staged" or "ram".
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
    evidence: Evidence = field(default_factory=Evidence, hash=False)

    def seconds_of(self, *kinds: str) -> float:
        return sum(phase.seconds for phase in self.phases if phase.kind in kinds)

    def bytes_of(self, kind: str) -> int:
        return sum(phase.bytes for phase in self.phases if phase.kind == kind)

    @property
    def speed(self) -> str:
        """The pace of the read, or of the slowest copy if nothing was read. A read made beforehand has none here."""
        move = self._longest_move
        return format_speed(move.bytes, move.seconds) if move else ""

    @property
    def _longest_move(self) -> Phase | None:
        moves = (phase for phase in self.phases if phase.bytes and (not self.bytes_read or phase.kind == READ))
        return max(moves, key=lambda phase: phase.seconds, default=None)

    def followed_by(self, name: str, seconds: float, nbytes: int, kind: str) -> "LoadReport":
        """Adds work that a host put off until the model was first used."""
        phase = Phase(name, seconds, nbytes, self.seconds, kind=kind)
        return replace(self, seconds=self.seconds + seconds, phases=(*self.phases, phase))

    def summary(self) -> str:
        if self.error:
            return f"{self.checkpoint} was not loaded. {self.error}"
        origin = ORIGINS.get(self.source, self.source)
        details = []
        if self._longest_move and self.speed:
            details.append(f"{format_bytes(self._longest_move.bytes)} at {self.speed}")
        if self.precision:
            details.append(f"{self.precision} on {self.device}")
        if self.phases:
            longest = max(self.phases, key=lambda phase: phase.seconds)
            details.append(f"longest step: {longest.name}, {format_seconds(longest.seconds)}")
        headline = f"{self.checkpoint} loaded from {origin} in {format_seconds(self.seconds)}"
        return " ".join([f"{headline} ({'; '.join(details)}).", *self.notes])
