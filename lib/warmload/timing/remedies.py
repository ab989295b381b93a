"""What would help with a slow file, out of what its host can do for it now."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..system import drives

# What the tab can do at the press of a button.
PIN, PRELOAD, OPTIMISE, STAGE, BUDGET = "pin", "preload", "optimise", "stage", "budget"

_MOVES = {
    drives.WSL: "Move it to the file system of the side that runs Warmload.",
    drives.NETWORK: "Copy it to a local NVMe drive.",
}


@dataclass(frozen=True)
class Means:
    """What can be done about one file, and what has been. By default, nothing."""

    stays_warm: bool = False  # It is pinned, and fits.
    is_staged: bool = False  # Or its copy is being written.
    optimised_name: str | None = None  # Of the smaller file beside it.
    can_pin: bool = False
    can_preload: bool = False
    can_stage: bool = False
    can_optimise: bool = False
    can_raise_budget: bool = False
    can_lower_budget: bool = False
    has_other_pins: bool = False
    budget_bytes: int = 0


class Remedy(NamedTuple):
    """Sentences, and the buttons that go with them."""

    text: str
    actions: tuple[str, ...] = ()
    is_in_force: bool = False  # The cause has been dealt with since.


NO_MEANS = Means()
_PINNED = Remedy("It is pinned, so it comes from RAM from now on.", is_in_force=True)


def for_slow_drive(means: Means, storage_kind: str, *, came_from_copy: bool = False, move: str = "") -> Remedy:
    if means.stays_warm:
        return _PINNED
    if means.is_staged and not came_from_copy:
        return Remedy("It is staged, so it comes from the fast drive from now on.", is_in_force=True)
    if came_from_copy:
        return _any_of([_pin(means), Remedy("Stage on an NVMe drive instead.", (STAGE,)) if means.can_stage else None])
    stage = Remedy("Stage it, which keeps a copy on a fast drive.", (STAGE,)) if means.can_stage else None
    return _any_of([_pin(means), stage, Remedy(move or _MOVES.get(storage_kind, "Move it to an NVMe drive."))])


def for_fast_drive(means: Means) -> Remedy:
    preload = Remedy("Preload it before you need it.", (PRELOAD,)) if means.can_preload else None
    return _PINNED if means.stays_warm else _any_of([_pin(means), preload])


def for_pickle(means: Means) -> Remedy:
    return _PINNED if means.stays_warm else _any_of([_pin(means), Remedy("Use the model's safetensors version.")])


def for_small_cache(means: Means, needed_bytes: int) -> Remedy:
    if means.stays_warm:
        return _PINNED
    if means.budget_bytes >= needed_bytes:
        return Remedy("The budget has room for it now.", is_in_force=True)
    if means.can_raise_budget:
        return Remedy("Raise the budget, for which there is free RAM.", (BUDGET,))
    unpin = Remedy("Unpin another model.") if means.has_other_pins else None
    return _any_of([unpin, Remedy("Close other programs, or add RAM.")])


def for_swapping(means: Means) -> Remedy:
    lower = Remedy("Lower the budget.", (BUDGET,)) if means.can_lower_budget else None
    return _any_of([lower, Remedy("Close other programs.")])


def for_surplus(means: Means, version: str) -> Remedy:
    if means.optimised_name:
        return Remedy(f"Switch to {means.optimised_name}, which is its optimised version.")
    if means.can_optimise:
        return Remedy(f"Optimise it, which writes its {version} version beside it.", (OPTIMISE,))
    return Remedy(f"Use the model's {version} version, if it has one.")


def _pin(means: Means) -> Remedy | None:
    return Remedy("Pin it, which keeps it in RAM.", (PIN,)) if means.can_pin else None


def _any_of(remedies: Iterable[Remedy | None]) -> Remedy:
    first, *others = [*filter(None, remedies)] or [Remedy("")]
    text = " ".join([first.text, *(f"Or {other.text[0].lower()}{other.text[1:]}" for other in others)])
    return Remedy(text, tuple(action for each in (first, *others) for action in each.actions))
