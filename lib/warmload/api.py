"""The library's two entry points."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from .common.errors import CheckpointError
from .formats.dtypes import parse_dtype
from .formats.weight_file import refuse_gguf
from .hub.locate import locate
from .loader.load import Load
from .loader.retry import retrying_with_room
from .loader.staging import Staging
from .store.forecast import REMEMBERED_LOADS, rotation
from .store.ram import RamStore
from .system.identity import PathLike
from .timing.recorder import Recorder
from .timing.report import LoadReport
from .transfer.slots import Slot, cut_ties, require_fit, retie, slots_of

Device = torch.device | str | int
Precision = torch.dtype | str


class WarmCache(RamStore):
    """A RAM cache with a fixed budget, to pass to `load_into`."""

    def __init__(self, budget_bytes: int) -> None:
        super().__init__(budget_bytes)
        self._history: deque[Path] = deque(maxlen=REMEMBERED_LOADS)

    def note_load(self, path: Path) -> None:
        """A program may load one file again and again, so the least recently used goes first, except in a rotation."""
        self._history.append(path)
        self.expect([each] for each in rotation(list(self._history)))


def load_file(
    path: PathLike, device: Device = "cpu", dtype: Precision | None = None, *, staging: Staging | None = None
) -> dict[str, Tensor]:
    """All tensors of a model, each with its own storage. `dtype` casts floats only.

    `path` is a safetensors file, an index of shards, the folder of either, or an hf:// name.
    """
    precision = None if dtype is None else parse_dtype(dtype)
    refuse_gguf(path)
    file = locate(path)

    def attempt() -> dict[str, Tensor]:
        load = Load(file, Recorder(file.path.name), staging=staging)
        tensors = {name: stored.empty(torch.device(device), precision) for name, stored in load.header.tensors.items()}
        load.fill(tensors)
        return tensors

    with _before_other_reads(staging):
        return retrying_with_room(attempt, None)


def load_into(
    module: nn.Module,
    path: PathLike,
    *,
    device: Device | None = None,
    dtype: Precision | None = None,
    cache: WarmCache | None = None,
    staging: Staging | None = None,
) -> LoadReport:
    """Overwrites a module's tensors in place, reading only those that it has.

    Tensors on the meta device are materialised, on the CPU by default. With `device` or `dtype`
    the module ends up as `module.to(device, dtype)` would leave it. Tensors that the file lacks
    keep their values, and are listed in the report's `missing`.

    A file that is damaged or does not fit is refused before the module is touched. After an
    error in mid-read, the module's values are undefined until it is loaded again.
    """
    precision = None if dtype is None else parse_dtype(dtype)
    refuse_gguf(path)
    file = locate(path)
    recorder = Recorder(file.path.name)
    target = None if device is None else torch.empty(0, device=device).device  # "cuda" gains its index.

    if cache is not None:
        cache.note_load(file.path)

    def attempt() -> tuple[str, ...]:
        return _fill_module(module, Load(file, recorder, cache, staging=staging), target, precision)

    with _before_other_reads(staging):
        recorder.missing = retrying_with_room(attempt, cache)
    return recorder.finish()


def _before_other_reads(staging: Staging | None) -> AbstractContextManager[None]:
    return staging.scheduler.foreground() if staging else nullcontext()


def _fill_module(
    module: nn.Module, load: Load, target: torch.device | None, precision: torch.dtype | None
) -> tuple[str, ...]:
    """Returns the names that are missing."""
    slots = slots_of(module)
    matches = _match(module, slots, load)
    require_fit(load.file.name, load.header.shapes, {n: tuple(s.tensor.shape) for n, s in matches.items()})

    ties = cut_ties(slots)
    destinations = {}
    for name, slot in matches.items():
        placement = _placement(slot.tensor, target, precision)
        if slot.tensor.is_meta:  # Assigned once filled, so that a failed load leaves it visibly empty.
            destinations[name] = slot.empty(*placement)
            continue
        if placement != (slot.tensor.device, slot.tensor.dtype):
            slot.assign(slot.empty(*placement))
        destinations[name] = slot.tensor
    load.fill(destinations)
    for name, slot in matches.items():
        if slot.tensor.is_meta:
            slot.assign(destinations[name])
    for group in ties:
        retie(group)

    missing = _settle_the_rest(module, slots, list(matches.values()))
    if target is not None or precision is not None:
        _convert_the_rest(module, target, precision)
    return missing


def _match(module: nn.Module, slots: list[Slot], load: Load) -> dict[str, Slot]:
    """Pairs names in the file with slots."""
    stored = load.header.tensors
    # transformers saves some models without the prefix under which a task's head holds them.
    for prefix in ("", f"{getattr(module, 'base_model_prefix', '')}."):
        names = {prefix + name: name for name in stored}
        matches = {names[name]: slot for slot in slots if (name := slot.name_in(names)) is not None}
        if matches:
            return matches
    contents = load.file.contents
    examples = f" Its names look like {next(iter(stored))!r}" if stored else " It has no tensors"
    examples += f", and the module's like {slots[0].names[0]!r}." if slots else ", and the module has no tensors."
    raise CheckpointError(f"No tensor in {load.file.name} belongs to this module: it is {contents}.{examples}")


def _placement(
    tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None
) -> tuple[torch.device, torch.dtype]:
    return (
        device or (torch.device("cpu") if tensor.is_meta else tensor.device),
        dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype,
    )


def _settle_the_rest(module: nn.Module, slots: list[Slot], loaded: list[Slot]) -> tuple[str, ...]:
    """Lets a transformers model tie what is still empty, and names what is not loaded."""
    tie_weights = getattr(module, "tie_weights", None)
    if callable(tie_weights) and any(slot.tensor.is_meta for slot in slots):
        tie_weights()
        for slot in loaded:  # A tie must not displace what the file gave.
            slot.put(slot.tensor)
    filled = {id(slot.tensor) for slot in loaded}
    saved = {name for slot in slots for name in slot.names}
    return tuple(
        slot.names[0]
        for slot in slots_of(module, unsaved_buffers=True)
        if id(slot.tensor) not in filled and (slot.tensor.is_meta or not saved.isdisjoint(slot.names))
    )


def _convert_the_rest(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """Like `module.to`, which cannot be used while anything is left on the meta device."""
    for slot in slots_of(module, unsaved_buffers=True):
        placement = _placement(slot.tensor, device, dtype)
        if not slot.tensor.is_meta and placement != (slot.tensor.device, slot.tensor.dtype):
            slot.assign(slot.tensor.detach().to(*placement))
