"""What every host shares: the cache with its budget, and the log of loads."""

from collections.abc import Iterable

from torch import Tensor

from ..cache.budget import cache_budget
from ..cache.system import measure_memory
from ..cache.warm import WarmCache
from ..loading.devices import known_routes
from ..timing.log import LoadLog
from ..ui.status import Status


class Service:
    def __init__(self) -> None:
        self.cache = WarmCache(0)
        self.log = LoadLog()
        self.chosen_budget_bytes: int | None = None

    def rebudget(self, weights: Iterable[Tensor] = (), incoming_bytes: int = 0) -> None:
        """Called before each load and each generation with the model's tensors, or the size of the next."""
        on_cpu = max(incoming_bytes, sum(tensor.numel() * tensor.dtype.itemsize for tensor in weights if tensor.is_cpu))
        held = self.cache.held_bytes
        self.cache.budget_bytes = cache_budget(measure_memory(), held, on_cpu, self.chosen_budget_bytes)

    def status(self, notices: Iterable[str] = ()) -> Status:
        routes = known_routes().items()
        return Status(
            warm=tuple((file.path.name, nbytes) for file, nbytes in self.cache.contents()),
            budget_bytes=self.cache.budget_bytes,
            budget_is_automatic=self.chosen_budget_bytes is None,
            devices=tuple(f"{device}: {route.explanation}." for device, route in routes if not route.failed_check),
            notices=(*notices, *(f"{device}: {route.explanation}." for device, route in routes if route.failed_check)),
        )
