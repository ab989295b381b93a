"""The forks' GGUF tensors, which keep their bytes and are repacked once before use, and their copy of the package."""

import enum
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from warmload.formats.gguf import read_gguf_header, read_gguf_metadata
from warmload.system.identity import FileIdentity

GGMLQuantizationType = enum.IntEnum("GGMLQuantizationType", {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 8})
GGML_QUANT_SIZES = {0: (1, 4), 1: (1, 2), 2: (32, 18), 8: (32, 34)}
dequantised = []


def GGUFReader(path):  # noqa: N802
    header, data = read_gguf_header(FileIdentity.of(path)), bytearray(Path(path).read_bytes())
    rows = [
        SimpleNamespace(
            name=name,
            tensor_type=GGMLQuantizationType(header.gguf[name].type),
            shape=header.gguf[name].shape[::-1],
            data=torch.frombuffer(data[stored.start : stored.end], dtype=stored.dtype).view(stored.shape).numpy(),
        )
        for name, stored in header.tensors.items()
    ]
    values = read_gguf_metadata(FileIdentity.of(path))
    fields = {key: SimpleNamespace(contents=lambda value=value: value) for key, value in values.items()}
    return SimpleNamespace(tensors=rows, fields=fields)


class ParameterGGUF(nn.Parameter):
    def __new__(cls, data, kind, shape):
        parameter = super().__new__(cls, data, requires_grad=False)
        parameter.gguf_cls, parameter.real_shape, parameter.baked = kind if kind and kind > 1 else None, shape, False
        return parameter

    @property
    def shape(self):
        return self.real_shape

    def copy_with_data(self, data):
        return ParameterGGUF(data.clone(), self.gguf_cls, self.real_shape)  # As in Forge.

    def dequantize_as_pytorch_parameter(self):
        dequantised.append(self.real_shape)
        values = self.data.view(-1)[: self.real_shape.numel()].view(self.real_shape)
        return nn.Parameter(values.half(), requires_grad=False)


def read(path):
    rows = GGUFReader(path).tensors
    shapes = [torch.Size(map(int, row.shape[::-1])) for row in rows]
    return {r.name: ParameterGGUF(torch.tensor(r.data), r.tensor_type, s) for r, s in zip(rows, shapes, strict=True)}


def bake(model):
    if not getattr(model, "gguf_baked", False):
        for weight in model.parameters():
            if getattr(weight, "gguf_cls", None) and not weight.baked:
                weight.data, weight.baked = weight.data.flip(-1), True
        model.gguf_baked = True
