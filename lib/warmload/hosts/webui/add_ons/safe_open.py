"""What a web UI gets from `safetensors.safe_open` for an add-on."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from torch import Tensor

from ....formats.header import Header
from ....manager.add_ons.reader import HostMap

_Read = Callable[[HostMap | None], dict[str, Tensor] | None]


class SafeOpen:
    """A caller that goes through the names in turn gets all the tensors from one `read`. Any other gets the real thing.

    So an extension that looks at the metadata or at one tensor of many files reads no more than it would without us.
    """

    def __init__(self, header: Header, read: _Read, host_open: Callable[[], Any], device: Any) -> None:
        self._header = header
        self._read = read
        self._host_open = host_open
        self._device = device
        self._first_name: list[str] = []
        self._tensors: dict[str, Tensor] | None = None
        self._opened = ExitStack()

    def __enter__(self) -> "SafeOpen":
        return self

    def __exit__(self, *error: object) -> None:
        self._tensors = {}
        self._opened.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def keys(self) -> list[str]:
        return self._listed(sorted(self._header.tensors))

    def offset_keys(self) -> list[str]:
        return self._listed(list(self._header.tensors))

    def metadata(self) -> dict[str, str] | None:
        return dict(self._header.metadata) or None

    def get_tensor(self, name: str) -> Any:
        if self._tensors is None:
            self._tensors = self._all_tensors() if [name] == self._first_name else {}
        return self._tensors.pop(name).to(self._device) if name in self._tensors else self._real.get_tensor(name)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def _all_tensors(self) -> dict[str, Tensor]:
        """Private ones, or the mapped ones that the read has checked, or none."""

        def map_all() -> dict[str, Tensor]:
            mapped.update({name: self._real.get_tensor(name) for name in self._header.tensors})
            return mapped

        mapped: dict[str, Tensor] = {}
        return self._read(map_all if self._device == "cpu" else None) or mapped

    def _listed(self, names: list[str]) -> list[str]:
        self._first_name = names[:1]
        return names

    @cached_property
    def _real(self) -> Any:
        return self._opened.enter_context(self._host_open())
