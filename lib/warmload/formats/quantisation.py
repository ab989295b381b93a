"""Naming how a file's weights are quantised, from its header."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress

import torch

from .bounded_json import BeyondLimitsError, parse_json
from .contents import part_of
from .dtypes import describe_precision, dtype_name
from .gguf import TYPES
from .header import Header, StoredTensor
from .marks import Names

_COMFY_METADATA = "_quantization_metadata"
_FP8_SHARE = 0.1
_MAX_FORMAT_CHARACTERS = 32


def quantisation_of(header: Header) -> str | None:
    """Such as `GGUF Q4_K`, `NF4` or `scaled fp8_e4m3fn`. In a checkpoint, that of the diffusion model."""
    everything = header.tensors.values()
    tensors = [tensor for tensor in everything if part_of(tensor.name) is None] or list(everything)
    if header.gguf:
        described = (header.gguf[tensor.name] for tensor in tensors)
        return "GGUF " + _commonest((TYPES[each.type].name, math.prod(each.shape)) for each in described)
    narrow = [tensor for tensor in tensors if tensor.dtype.itemsize == 1 or tensor.name.endswith(".qweight")]
    if not narrow:
        return None
    names = Names({tensor.name: tensor.shape for tensor in tensors})
    if names.has("*.quant_state.bitsandbytes__"):
        return "NF4" if names.has("*bitsandbytes__nf4") else "FP4"
    if names.has("*.qweight"):
        if not names.has("*.wscales"):
            return "AWQ or GPTQ"
        return "SVDQuant fp4" if any(tensor.name.endswith(".wscales") for tensor in narrow) else "SVDQuant int4"
    if _COMFY_METADATA in header.metadata or names.has("*.comfy_quant"):
        weights = [tensor for tensor in narrow if tensor.name.endswith(".weight")]
        formats = _stated_formats(header) or [_apparent_format(header, weight) for weight in weights]
        return f"comfy_quant {_commonest((each, 1) for each in formats)}".strip()
    fp8 = [(dtype_name(tensor.dtype), tensor.nbytes) for tensor in narrow if tensor.dtype.is_floating_point]
    if sum(nbytes for _, nbytes in fp8) <= _FP8_SHARE * sum(tensor.nbytes for tensor in tensors):
        return None
    return "scaled " * names.has("*scaled_fp8|*.scale_weight|*.weight_scale") + _commonest(fp8)


def describe_storage(header: Header, names: Collection[str], quantisation: str | None) -> str:
    """The precision of these tensors, with the quantisation in place of the bytes and scales that it is made of."""
    tensors = [header.tensors[name] for name in names]
    precision = describe_precision((tensor.dtype, tensor.nbytes) for tensor in tensors)
    if quantisation is None or quantisation in precision.split(" + "):
        return precision
    if header.gguf:
        return quantisation
    plain = {dtype_name(t.dtype) for t in tensors if t.dtype.itemsize > 1 and t.name.endswith(".weight")}
    return " + ".join([quantisation, *(name for name in precision.split(" + ") if name in plain)])


def _stated_formats(header: Header) -> list[str]:
    with suppress(KeyError, TypeError, AttributeError, ValueError, BeyondLimitsError):
        layers = parse_json(header.metadata[_COMFY_METADATA].encode())["layers"]
        return [layer["format"][:_MAX_FORMAT_CHARACTERS].replace("float8", "fp8") for layer in layers.values()]
    return []


def _apparent_format(header: Header, weight: StoredTensor) -> str:
    """For a layer that states its format in the bytes of a tensor, which a header does not show."""
    if f"{weight.name}_scale_2" in header.tensors:
        return "nvfp4"
    scale = header.tensors.get(f"{weight.name}_scale")
    is_in_blocks = scale is not None and scale.dtype.itemsize == 1
    return "mxfp8" if is_in_blocks and weight.dtype == torch.float8_e4m3fn else dtype_name(weight.dtype)


def _commonest(amounts: Iterable[tuple[str, int]]) -> str:
    totals: Counter[str] = Counter()
    for name, amount in amounts:
        totals[name] += amount
    return max(totals, key=totals.__getitem__, default="")
