"""Which writer each device gets, and the self-check that decides it for a GPU."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common.errors import first_line, is_out_of_memory
from ..formats.dtypes import dtype_name
from ..system.raw import flat_bytes
from .cuda import CudaWriter
from .sources import TensorSource
from .spans import header_for, plan_spans
from .stream import Stream
from .transfer import Transfer
from .writers import CpuWriter, PlainWriter, Writer

# Where casts tend to differ: overflow, subnormals, signed zero and ties. No NaN, whose bits vary on the CPU too.
_EDGE_VALUES = (65504.0, 65520.0, 1e30, -1e30, 6e-8, 2.9e-8, 3.1e-8, 1e-40, -0.0, 1 + 2**-11, 1 + 3 * 2**-11)
_SHAPE = (96, 2048, 3, 3)  # Together the casts fill more spans than the ring has buffers.
_Casts = Sequence[tuple[torch.dtype, torch.dtype, torch.memory_format]]
_Pairs = dict[str, tuple[Tensor, Tensor]]  # Values as stored, and their destination.
_BATCHED_COUNTS = (1, 7, 100_001)  # Tensors without a cast go up in one call for each span.
_USUAL_CASTS: _Casts = (
    (torch.float16, torch.float16, torch.contiguous_format),
    (torch.float32, torch.float16, torch.contiguous_format),
    (torch.float32, torch.bfloat16, torch.contiguous_format),
    (torch.bfloat16, torch.float16, torch.contiguous_format),
    (torch.float16, torch.float32, torch.channels_last),
)
_FP8_CASTS: _Casts = [  # Some builds of torch miscast small values to fp8 on Blackwell GPUs.
    (stored, fp8, torch.contiguous_format)
    for stored in (torch.float32, torch.float16, torch.bfloat16)
    for fp8 in (torch.float8_e4m3fn, torch.float8_e5m2)
]


@dataclass(frozen=True)
class UploadMethod:
    """How weights reach one device, and why."""

    asynchronous: bool
    explanation: str
    failed_check: bool = False
    casts_to_fp8: bool = True


_PASSED = "asynchronous upload, self-check passed"
_UNCHECKED = UploadMethod(False, "plain copy, because there was no memory for the self-check")
_upload_methods: dict[torch.device, UploadMethod] = {}
_lock = threading.Lock()


def cuda_runtime(device: torch.device) -> Any:
    """The streams-and-events API of a device, or None. ROCm builds of torch call theirs CUDA too."""
    return torch.cuda if device.type == "cuda" else None


def make_writer(device: torch.device) -> Writer:
    if device.type == "cpu":
        return CpuWriter()
    method = upload_method(device)
    return CudaWriter(device, cuda_runtime(device), method.casts_to_fp8) if method.asynchronous else PlainWriter()


def upload_method(device: torch.device) -> UploadMethod:
    """Decided on the first use of a device, by a self-check where the fast path could apply."""
    with _lock:
        if device not in _upload_methods and (method := _choose_method(device)) is not None:
            _upload_methods[device] = method
        return _upload_methods.get(device, _UNCHECKED)


def check_upload_method(device: torch.device) -> UploadMethod:
    """As of now. Loads keep to a fallback that an earlier check has chosen, so a failure of that one stands too."""
    if (decided := _upload_methods.get(device)) is None:
        return upload_method(device)
    return decided if decided.failed_check else _choose_method(device) or _UNCHECKED


def known_upload_methods() -> dict[torch.device, UploadMethod]:
    return dict(_upload_methods)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        return torch.device("xpu")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _choose_method(device: torch.device) -> UploadMethod | None:
    """None if memory ran out, which says nothing about the GPU."""
    runtime = cuda_runtime(device)
    if runtime is None:
        return UploadMethod(False, "plain copy")
    if "[ZLUDA]" in runtime.get_device_name(device):
        return UploadMethod(False, "plain copy, because ZLUDA's asynchronous copies are unreliable")
    check = partial(_self_check, device, runtime)
    try:
        if fault := check(_uncast_pairs) or check(partial(_cast_pairs, _USUAL_CASTS)):
            why = f"plain copy, because the self-check of fast uploads failed ({fault})"
            return UploadMethod(False, why, failed_check=True)
        if fault := check(partial(_cast_pairs, _FP8_CASTS)):
            return UploadMethod(True, f"{_PASSED}, but the CPU casts to fp8 ({fault})", casts_to_fp8=False)
    except MemoryError:
        return None
    return UploadMethod(True, _PASSED)


def _self_check(device: torch.device, runtime: Any, pairs_on: Callable[[torch.device], _Pairs]) -> str | None:
    """Says what went wrong, if anything did. Raises only MemoryError."""
    try:
        return _first_wrong_upload(pairs_on(device), runtime)
    except Exception as error:
        if is_out_of_memory(error):  # Only torch's own allocator raises OutOfMemoryError. The driver does not.
            raise MemoryError from error
        return f"{type(error).__name__}, {first_line(error)}"  # A report cuts it at a colon.


def _uncast_pairs(device: torch.device) -> _Pairs:
    values = _test_values().half().view(-1)
    parts = [*(values[count : 2 * count] for count in _BATCHED_COUNTS), values, values.flip(0)]
    return {f"fp16, in tensor {n}": (part, torch.empty_like(part, device=device)) for n, part in enumerate(parts, 1)}


def _cast_pairs(casts: _Casts, device: torch.device) -> _Pairs:
    values = _test_values()
    return {
        f"{dtype_name(stored)} to {dtype_name(dtype)}": (
            values.to(stored),
            torch.empty(_SHAPE, dtype=dtype, device=device, memory_format=memory_format),
        )
        for stored, dtype, memory_format in casts
    }


def _first_wrong_upload(pairs: _Pairs, runtime: Any) -> str | None:
    """Uploads a few megabytes, and compares them bit for bit with the CPU's casts."""
    stored, destinations = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    spans = plan_spans(header_for(stored).tensors.values())
    transfer = Transfer(destinations, partial(CudaWriter, runtime=runtime))
    Stream(TensorSource(stored), spans, transfer, max_readers=1).run()  # So that buffers are used again.
    for cast, destination in destinations.items():
        expected = stored[cast].to(destination.dtype)
        if not torch.equal(flat_bytes(destination.cpu().contiguous()), flat_bytes(expected)):
            return f"wrong values from {cast}"
    return None


def _test_values() -> Tensor:
    generator = torch.Generator().manual_seed(0)  # The host's seed must not move.
    values = torch.randn(_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
    values.view(-1)[: len(_EDGE_VALUES)] = torch.tensor(_EDGE_VALUES, dtype=torch.float32, device="cpu")
    return values
