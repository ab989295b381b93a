"""What a web UI's loads leave to be done once the user has the model."""

from dataclasses import dataclass, field
from pathlib import Path

from ..store.locking import Locking
from ..store.page_tier import PageCacheTier


@dataclass
class Afterwards:
    """A load without one, as in the library, does all its work at once."""

    locking: Locking
    page_tier: PageCacheTier = field(default_factory=PageCacheTier)
    may_read: bool = True
    unfilled: set[Path] = field(default_factory=set)  # Loaded from fast storage, and yet to be kept.
