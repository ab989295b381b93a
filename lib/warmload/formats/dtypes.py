"""Names for torch dtypes: in the file format, and for people."""

from collections import Counter
from collections.abc import Iterable

import torch

# Code in the header: bits per element, and torch's name. Older torch versions lack some.
FORMAT_DTYPES = {
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, "float6_e2m3fn"),
    "F6_E3M2": (6, "float6_e3m2fn"),
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "I16": (16, "int16"),
    "U16": (16, "uint16"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "I32": (32, "int32"),
    "U32": (32, "uint32"),
    "F32": (32, "float32"),
    "I64": (64, "int64"),
    "U64": (64, "uint64"),
    "F64": (64, "float64"),
    "C64": (64, "complex64"),
}

_SHORT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_OTHER_NAMES = {"f16": "fp16", "half": "fp16", "f32": "fp32", "float": "fp32", "f64": "fp64", "double": "fp64"}


def is_castable(dtype: torch.dtype) -> bool:
    """Whether a precision applies to it. A pair of 4-bit floats has no value as one number."""
    return dtype.is_floating_point and not str(dtype).endswith("_x2")


def dtype_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype) or str(dtype).removeprefix("torch.").replace("float8", "fp8")


def parse_dtype(precision: torch.dtype | str) -> torch.dtype:
    """A floating-point dtype from itself or from a usual spelling, such as `float16`, `FP16` or `half`."""
    if isinstance(precision, torch.dtype) and precision.is_floating_point:
        return precision
    typed = str(precision).strip().lower().removeprefix("torch.")
    for dtype, short_name in _SHORT_NAMES.items():
        if _OTHER_NAMES.get(typed, typed) in (short_name, str(dtype).removeprefix("torch.")):
            return dtype
    raise ValueError(f"{precision} is not a floating-point precision. Use fp16, bf16 or fp32.")


def describe_precision(sizes: Iterable[tuple[torch.dtype, int]]) -> str:
    """Names the dtypes that hold a hundredth of the bytes or more, largest share first."""
    totals: Counter[torch.dtype] = Counter()
    for dtype, nbytes in sizes:
        totals[dtype] += nbytes
    floor = sum(totals.values()) / 100
    return " + ".join(dtype_name(dtype) for dtype, nbytes in totals.most_common() if nbytes >= floor)
