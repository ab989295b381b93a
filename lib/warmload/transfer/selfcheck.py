"""A few megabytes sent through a writer and compared, bit for bit, with the CPU's result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..formats.dtypes import dtype_name
from ..system.raw import flat_bytes
from .sources import TensorSource
from .spans import header_for, plan_spans
from .stream import Stream
from .transfer import Transfer
from .writers import Writer

# Where casts tend to differ: overflow, subnormals, signed zero and ties. No NaN, whose bits vary on the CPU too.
_EDGE_VALUES = (65504.0, 65520.0, 1e30, -1e30, 6e-8, 2.9e-8, 3.1e-8, 1e-40, -0.0, 1 + 2**-11, 1 + 3 * 2**-11)
_SHAPE = (96, 2048, 3, 3)  # Together the cases fill more spans than the ring has buffers.
Cases = Sequence[tuple[torch.dtype, torch.dtype, torch.memory_format]]
USUAL_CASES: Cases = (
    (torch.float16, torch.float16, torch.contiguous_format),
    (torch.float32, torch.float16, torch.contiguous_format),
    (torch.float32, torch.bfloat16, torch.contiguous_format),
    (torch.bfloat16, torch.float16, torch.contiguous_format),
    (torch.float16, torch.float32, torch.channels_last),
)
FP8_CASES: Cases = [  # Some builds of torch miscast small values to fp8 on Blackwell GPUs.
    (stored, fp8, torch.contiguous_format)
    for stored in (torch.float32, torch.float16, torch.bfloat16)
    for fp8 in (torch.float8_e4m3fn, torch.float8_e5m2)
]


def find_fault(device: torch.device, make_writer: Callable[[torch.device], Writer], cases: Cases) -> str | None:
    """Says what went wrong, or None if every byte arrived as the CPU would have cast it."""
    values = _test_values()
    stored, destinations = {}, {}
    for stored_dtype, dtype, memory_format in cases:
        case = f"{dtype_name(stored_dtype)} to {dtype_name(dtype)}"
        stored[case] = values.to(stored_dtype)
        destinations[case] = torch.empty(_SHAPE, dtype=dtype, device=device, memory_format=memory_format)
    spans = plan_spans(header_for(stored).tensors.values())
    Stream(TensorSource(stored), spans, Transfer(destinations, make_writer)).run()
    for case, destination in destinations.items():
        expected = stored[case].to(destination.dtype)
        if not torch.equal(flat_bytes(destination.cpu().contiguous()), flat_bytes(expected)):
            return f"wrong values from {case}"
    return None


def _test_values() -> Tensor:
    generator = torch.Generator().manual_seed(0)  # The host's seed must not move.
    values = torch.randn(_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
    values.view(-1)[: len(_EDGE_VALUES)] = torch.tensor(_EDGE_VALUES, dtype=torch.float32, device="cpu")
    return values
