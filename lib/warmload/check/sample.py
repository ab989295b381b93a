"""The part of a model that the check loads, and the bytes that each load of it must give."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..common.errors import changed_while_reading, explaining_os_errors
from ..common.units import MIB, format_bytes
from ..formats.dtypes import describe_precision, dtype_name
from ..formats.header import StoredTensor
from ..formats.weight_file import WeightFile
from ..system.raw import as_memoryview, flat_bytes
from .findings import FailedError, SkippedError

_LARGEST_TENSOR_BYTES = 128 * MIB  # A copy of one cannot be interrupted.
_READ_BYTES = 4 * MIB
_CAST_TO_FP16 = (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def tensors_near(file: WeightFile, place: float, nbytes: int) -> list[StoredTensor]:
    """Neighbours of up to `nbytes`, from a `place` between 0 and 1 in the file, or earlier if it ends too soon."""
    stored = sorted(file.header.tensors.values(), key=lambda tensor: tensor.start)
    usable = [tensor for tensor in stored if 0 < tensor.nbytes <= min(nbytes, _LARGEST_TENSOR_BYTES)]
    total = sum(tensor.nbytes for tensor in usable)
    to_pass, chosen = min(total * place, total - nbytes), []
    for tensor in usable:
        if to_pass >= tensor.nbytes:
            to_pass -= tensor.nbytes
        elif tensor.nbytes > nbytes:
            break
        else:
            to_pass, nbytes = 0, nbytes - tensor.nbytes
            chosen.append(tensor)
    return chosen


class Sample:
    """Some tensors of a file, on their way to a device. `before_each_read` raises when the check must stop."""

    def __init__(
        self,
        file: WeightFile,
        tensors: list[StoredTensor],
        device: torch.device,
        before_each_read: Callable[[], None],
        dtypes: dict[str, torch.dtype] | None = None,
    ) -> None:
        self.file = file
        self.path = file.identity.path
        self.tensors = tensors
        self.device = device
        self.before_each_read = before_each_read
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._dtypes = dtypes or {tensor.name: tensor.dtype for tensor in tensors}
        self._digests: dict[str, bytes] = {}

    def __str__(self) -> str:
        precision = "GGUF" if self.file.header.gguf else describe_precision((t.dtype, t.nbytes) for t in self.tensors)
        return (
            f"{len(self.tensors)} of its {len(self.file.header.tensors)} tensors ({format_bytes(self.nbytes)}, "
            f"{precision}), which begin after {format_bytes(self.tensors[0].start)}"
        )

    @cached_property
    def with_cast(self) -> "Sample":
        """Its floats in another precision, as far as they then take no more room."""
        for_fp16 = torch.bfloat16 if self.device.type in ("cpu", "cuda") else torch.float32  # Others may lack bf16.
        targets = dict.fromkeys(_CAST_TO_FP16, torch.float16) | {torch.float16: for_fp16}
        dtypes: dict[str, torch.dtype] = {}
        room = self.nbytes
        for tensor in (tensor for tensor in self.tensors if tensor.dtype in targets):
            if (nbytes := math.prod(tensor.shape) * targets[tensor.dtype].itemsize) <= room or not dtypes:
                room, dtypes[tensor.name] = room - nbytes, targets[tensor.dtype]
        if not dtypes:
            raise SkippedError("This part of the model has no floats to cast.")
        tensors = [tensor for tensor in self.tensors if tensor.name in dtypes]
        return Sample(self.file, tensors, self.device, self.before_each_read, dtypes)

    def blank(self) -> dict[str, Tensor]:
        """Zeroed, since fresh VRAM may still hold the last load's values."""
        tensors = {}
        for stored in self.tensors:
            self.before_each_read()
            dtype = self._dtypes[stored.name]
            try:
                tensor = tensors[stored.name] = torch.empty(stored.shape, dtype=dtype, device=self.device)
                (tensor.view(torch.uint8) if dtype.is_floating_point and dtype.itemsize == 1 else tensor).zero_()
            except (TypeError, NotImplementedError) as error:
                raise SkippedError(f"The device cannot hold {dtype_name(dtype)}.") from error
        torch.zeros(1, device=self.device).cpu()  # Waits for the device, so that no load is timed with this.
        return tensors

    def verify(self, loaded: dict[str, Tensor]) -> str:
        """Says what was compared, or raises FailedError."""
        wrong, expected = 0, self.read_reference()
        for stored in self.tensors:
            pieces = loaded[stored.name].cpu().view(-1).split(_READ_BYTES)
            wrong += self._digest(stored, pieces) != expected[stored.name]
        if wrong:
            raise FailedError(f"{wrong} of {len(self.tensors)} tensors arrived with wrong bytes.")
        pairs = sorted({(dtype_name(t.dtype), dtype_name(self._dtypes[t.name])) for t in self.tensors})
        casts = "".join(f", {stored} to {cast}" for stored, cast in pairs if stored != cast)
        return f"{format_bytes(self.nbytes)} arrived exactly{casts}."

    def read_reference(self) -> dict[str, bytes]:
        """The digest that each tensor must have. Only the first call reads."""
        if not self._digests:
            with explaining_os_errors(self.path):
                digests = {stored.name: self._digest(stored, self._read(stored)) for stored in self.tensors}
            self.file.identity.require_unchanged()
            self._digests = digests
        return self._digests

    def _read(self, stored: StoredTensor) -> Iterator[Tensor]:
        """By Python's own reads and torch's casts on the CPU, with none of the loader's code."""
        with self.path.open("rb") as file:
            file.seek(stored.start)
            for start in range(stored.start, stored.end, _READ_BYTES):
                raw = torch.empty(min(_READ_BYTES, stored.end - start), dtype=torch.uint8, device="cpu")
                if file.readinto(as_memoryview(raw)) < len(raw):
                    raise changed_while_reading(self.path)
                yield raw.view(stored.dtype).to(self._dtypes[stored.name])

    def _digest(self, stored: StoredTensor, pieces: Iterable[Tensor]) -> bytes:
        digest = hashlib.sha256()
        for values in pieces:
            self.before_each_read()
            if values.dtype != stored.dtype:  # Devices differ in the bits of a NaN that they have cast.
                values = values.masked_fill(values.isnan(), math.nan)
            digest.update(as_memoryview(flat_bytes(values)))
        return digest.digest()
