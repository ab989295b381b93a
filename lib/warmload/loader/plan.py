"""What a load will do, decided from plain data before a byte is read. `run.py` then does it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from ..formats.header import Header
from ..store.layout import Dtypes, can_serve, widened


class Origin(Enum):
    """Where tensors come from."""

    RAM = auto()  # The RAM cache.
    UNPACKED = auto()  # Tensors that exist already, as after the web UI's reader has opened a pickle.
    STAGED = auto()  # The staged copy.
    FILE = auto()  # The original.


@dataclass(frozen=True)
class Inventory:
    """What there is of a file outside the original, and what would take more of it."""

    cached: Collection[str] = ()  # In the RAM cache, in a precision that serves this load.
    to_cache: Collection[str] = ()  # Those that the RAM cache has made room for.
    page_cache_bytes: int = 0  # Free, for a prefetch that the RAM cache has too little room for.
    unpacked: Collection[str] = ()
    unpacked_is_staged: bool = False  # They came from the staged copy.
    staged: Dtypes = field(default_factory=dict)
    may_stage: bool = False
    needs_hash: bool = False
    is_read_again: bool = False  # As for its hash. That read should find the file in the page cache.


@dataclass(frozen=True)
class Step:
    """One pass over one origin, in storage order."""

    origin: Origin
    names: frozenset[str]


@dataclass(frozen=True)
class LoadPlan:
    """The steps of a load, and what else gets the bytes of the last one as they pass."""

    steps: tuple[Step, ...]
    keeps: bool = False  # In the RAM cache.
    hashes: bool = False
    stages: Dtypes = field(default_factory=dict)  # What a new staged copy is to hold.
    fills_page_cache: bool = False  # Reads must then not bypass it.
    reads_whole_file: bool = False

    @property
    def origin(self) -> Origin:
        """That of the last step, which is the slowest."""
        return self.steps[-1].origin


def plan_load(header: Header, needed: Collection[str], wanted: Dtypes, inventory: Inventory) -> LoadPlan:
    """`needed` go into the model, and are none for a prefetch. `wanted` has them and all else that is worth keeping."""
    cached = frozenset(inventory.cached)
    from_ram = cached.intersection(needed)
    rest = frozenset((*needed, *inventory.to_cache)) - cached
    if from_ram and not rest:
        return LoadPlan((Step(Origin.RAM, from_ram),))

    uncached = frozenset(wanted) - cached
    uncached_bytes = sum(header.tensors[name].nbytes for name in uncached)
    fills_page_cache = not needed and uncached != rest and uncached_bytes <= inventory.page_cache_bytes
    if fills_page_cache:
        rest = uncached
    origin = _nearest_origin(header, {name: wanted[name] for name in rest}, inventory)
    first_steps = (Step(Origin.RAM, from_ram),) if from_ram else ()
    return LoadPlan(
        steps=(*first_steps, Step(origin, rest)),
        keeps=bool(inventory.to_cache),
        hashes=inventory.needs_hash and origin is Origin.FILE,
        stages=_to_stage(header, wanted, origin, inventory),
        fills_page_cache=fills_page_cache or inventory.is_read_again,
    )


def plan_page_cache_read(*, needs_hash: bool) -> LoadPlan:
    """For a file of any format that a web UI is about to map."""
    return LoadPlan((Step(Origin.FILE, frozenset()),), hashes=needs_hash, fills_page_cache=True, reads_whole_file=True)


def _nearest_origin(header: Header, wanted: Dtypes, inventory: Inventory) -> Origin:
    if inventory.unpacked and wanted.keys() <= set(inventory.unpacked):
        return Origin.UNPACKED
    if inventory.staged and can_serve(inventory.staged, header, wanted):
        return Origin.STAGED
    return Origin.FILE if header.is_in_file else Origin.UNPACKED


def _to_stage(header: Header, wanted: Dtypes, origin: Origin, inventory: Inventory) -> Dtypes:
    """A new copy also serves what the old one did, so that two web UIs do not keep replacing each other's."""
    is_staged = origin is Origin.STAGED or (origin is Origin.UNPACKED and inventory.unpacked_is_staged)
    if is_staged or not inventory.may_stage:
        return {}
    dtypes = widened(inventory.staged, wanted, header)
    lacks_some = origin is Origin.UNPACKED and header.is_in_file and not dtypes.keys() <= set(inventory.unpacked)
    return {} if lacks_some else dtypes
