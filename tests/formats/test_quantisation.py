"""Naming a file's quantisation."""

import json

import pytest
import torch

from warmload.formats.header import Header
from warmload.formats.quantisation import describe_storage, quantisation_of
from warmload.transfer.spans import pack

E4M3, E5M2, BYTES = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8
MATRIX = (64, 64)
COMFY = {"a.comfy_quant": (BYTES, (27,)), "a.weight_scale": (torch.float32, ())}


def header(tensors, metadata=None):
    tensors = {"b.weight": (torch.bfloat16, (8, 64))} | tensors
    return Header(pack((name, *tensor) for name, tensor in tensors.items()), metadata or {}, 8)


@pytest.mark.parametrize(
    ("expected", "dtype", "beside"),
    [
        (None, torch.float16, {"text_encoders.t5xxl.weight": (E4M3, (640, 64))}),
        (None, torch.float16, {"spiece_model": (BYTES, (9000,))}),
        ("fp8_e4m3fn", E4M3, {}),
        ("fp8_e5m2", E5M2, {}),
        ("scaled fp8_e4m3fn", E4M3, {"scaled_fp8": (E4M3, (0,)), "a.scale_weight": (torch.float32, ())}),
        ("comfy_quant fp8_e5m2", E5M2, COMFY),
        ("comfy_quant int8", torch.int8, COMFY),
        ("comfy_quant mxfp8", E4M3, COMFY | {"a.weight_scale": (BYTES, (64, 2))}),
        ("comfy_quant nvfp4", BYTES, COMFY | {"a.weight_scale_2": (torch.float32, ())}),
        ("NF4", BYTES, {"a.weight.quant_state.bitsandbytes__nf4": (BYTES, (80,))}),
        ("FP4", BYTES, {"a.weight.quant_state.bitsandbytes__fp4": (BYTES, (80,))}),
        ("SVDQuant int4", torch.bfloat16, {"c.qweight": (torch.int8, MATRIX), "c.wscales": (torch.bfloat16, (2, 64))}),
        ("SVDQuant fp4", torch.bfloat16, {"c.qweight": (torch.int8, MATRIX), "c.wscales": (E4M3, (8, 64))}),
    ],
)
def test_each_quantisation_is_named(expected, dtype, beside):
    assert quantisation_of(header({"a.weight": (dtype, MATRIX)} | beside)) == expected


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"layers": {"a": {"format": "int8_tensorwise"}}}, "int8_tensorwise"),
        *(
            (odd, "int8")
            for odd in ([], None, {"layers": 3}, {"layers": {"a": "x"}}, {"layers": {"a": {"format": []}}})
        ),
    ],
)
def test_comfy_quant_has_the_format_that_the_metadata_states(stated, expected):
    metadata = {"_quantization_metadata": json.dumps(stated)}
    assert quantisation_of(header({"a.weight": (torch.int8, MATRIX)}, metadata)) == f"comfy_quant {expected}"


def test_the_precision_leaves_out_packed_bytes_and_scales():
    nf4 = header({"a.weight": (BYTES, MATRIX), "a.weight.absmax": (torch.float32, (128,))})
    assert describe_storage(nf4, nf4.tensors, "NF4") == "NF4 + bf16"
    fp8 = header({"a.weight": (E4M3, MATRIX)})
    assert describe_storage(fp8, fp8.tensors, "fp8_e4m3fn") == "fp8_e4m3fn + bf16"
