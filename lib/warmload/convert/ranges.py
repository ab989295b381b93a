"""Whether a tensor's values are within the range of the precision that it is cast to."""

import torch
from torch import Tensor

from ..common.units import MIB


def is_in_range(peak: float, dtype: torch.dtype) -> bool:
    """For a tensor's largest magnitude. Below the normal numbers, all its values would lose digits or vanish."""
    rounded = float(torch.tensor(peak, dtype=torch.float64).to(dtype))
    return torch.finfo(dtype).tiny <= rounded <= torch.finfo(dtype).max


def peak_of(values: Tensor) -> float:
    """The largest magnitude, found by the bits, which is many times faster than fp16 arithmetic on a CPU."""
    raw, width = values.view(-1).view(torch.uint8).numpy(), values.dtype.itemsize
    sign = 1 << (8 * width - 1)
    bits = max(int(raw.view(f"i{width}").max()), int(raw.view(f"u{width}").max()) - sign)
    return float(torch.frombuffer(bytearray(bits.to_bytes(width, "little")), dtype=values.dtype))


def finite_peak_of(values: Tensor) -> float:
    """Slower, but passes over infinities and NaNs, which a cast leaves as they are."""
    return max(float(piece.double().nan_to_num(0, 0, 0).abs().max()) for piece in values.view(-1).split(MIB))
