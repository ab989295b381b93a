"""Writing checkpoints, including those that the safetensors library would not write."""

import json
import math
import os
import struct
from functools import cache

import numpy as np
import torch
from torch import nn

CODES = {
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_MOST_DRAWN = 250_000
_PERIOD = 1_000_003  # A prime, so that no misplaced read or block lands on the same values.


def byte_view(tensor):
    """An array that shares a contiguous tensor's memory."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def raw_bytes(tensor):
    return byte_view(tensor).tobytes()


def write_raw(path, header, data=b"", misalign=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write(path, tensors, misalign=0, metadata=None):
    """In the given order, without padding."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    with write_raw(path, header, misalign=misalign).open("ab") as file:
        for tensor in tensors.values():
            file.write(byte_view(tensor))
    return path


def write_shards(folder, tensors, count=3, stem="model", metadata=None):
    """Returns the index."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"{stem}-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    weight_map = {name: files[position * count // len(tensors)] for position, name in enumerate(tensors)}
    for number, file in enumerate(files):
        write(folder / file, {n: t for n, t in tensors.items() if weight_map[n] == file}, number, metadata)
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return index


def write_rank(folder, rank, slices, part=1, parts=1):
    """As torch.distributed.checkpoint does. Each slice is a tensor and its offsets."""
    folder.mkdir(parents=True, exist_ok=True)
    offsets = json.dumps({name: {"saved_offsets": list(at)} for name, (_, at) in slices.items()})
    path = folder / f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors"
    metadata = {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0", "format": "pt"}
    return write(path, {name: tensor for name, (tensor, _) in slices.items()}, metadata=metadata)


def gguf_text(text):
    return struct.pack("<Q", len(text)) + text


def original_shape_key(name, shape):
    return b"comfy.gguf.orig_shape." + name.encode(), 9, struct.pack(f"<IQ{len(shape)}i", 5, len(shape), *shape)


def write_gguf(path, tensors, keys=()):
    path.write_bytes(gguf_bytes(tensors, keys))
    return path


def gguf_bytes(tensors, keys=()):
    """Each tensor is the number of its type, its shape and its bytes. Each key is its name, type and value's bytes."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(gguf_text(name) + struct.pack("<I", kind) + value for name, kind, value in keys)
    data = bytearray()
    for name, (kind, shape, raw) in tensors.items():
        data += bytes(-len(data) % 32)
        header += gguf_text(name.encode()) + struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data)
        )
        data += raw
    return header + bytes(-len(header) % 32) + data


def replace_with_older(path, tensors):
    status = path.stat()
    os.replace(write(path.with_suffix(".part"), tensors), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - 10**12))


def noise(*shape, dtype=torch.float16, seed=0):
    """A large tensor is cut from one repeating sequence, since drawing it would take most of a test's time."""
    if (count := math.prod(shape)) < _MOST_DRAWN:
        return _drawn(shape, dtype, seed)
    sequence, start = _sequence(dtype), seed * 7919 % _PERIOD
    whole, rest = divmod(count, _PERIOD)
    return torch.cat([*[sequence[start : start + _PERIOD]] * whole, sequence[start : start + rest]]).view(shape)


@cache
def _sequence(dtype):
    with torch.inference_mode(False):
        return _drawn((_PERIOD,), dtype, 0).repeat(2)


def _drawn(shape, dtype, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype) if dtype.is_floating_point else (values * 9).to(torch.int64).to(dtype)


def weights(seed=0, dtype=torch.float16, count=6, shape=(1200, 2048)):
    """By default 29 MB, which is more reads than the ring has buffers."""
    return {f"w{index}": noise(*shape, dtype=dtype, seed=seed * 100 + index) for index in range(count)}


def module_for(tensors, dtype=None, device="cpu"):
    module = nn.Module()
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            module.register_parameter(
                name, nn.Parameter(torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device=device))
            )
        else:
            module.register_buffer(name, torch.zeros_like(tensor, device=device))
    return module


def differences(actual, expected, dtype=None):
    """The names whose shape, dtype or bits differ. `dtype` casts the expected floats."""
    actual = actual.state_dict() if isinstance(actual, nn.Module) else actual
    wrong = sorted(actual.keys() ^ expected.keys())
    for name in actual.keys() & expected.keys():
        got, want = actual[name], expected[name]
        want = want.to(dtype) if dtype and want.is_floating_point() else want
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not np.array_equal(byte_view(got), byte_view(want)):
            wrong.append(name)
    return wrong
