"""Writing checkpoints, including those that the safetensors library would not write."""

import json
import os
import struct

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


def raw_bytes(tensor):
    values = tensor.detach().cpu()
    flat = torch.empty(values.numel(), dtype=values.dtype)
    flat.view(values.shape).copy_(values)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def write_raw(path, header, data=b"", misalign=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write(path, tensors, misalign=0, metadata=None):
    """In the given order, without padding."""
    header, data = {"__metadata__": metadata} if metadata else {}, bytearray()
    for name, tensor in tensors.items():
        start = len(data)
        data += raw_bytes(tensor)
        header[name] = {"dtype": CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, len(data)]}
    return write_raw(path, header, data, misalign)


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


def write_gguf(path, tensors, keys=()):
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
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def replace_with_older(path, tensors):
    status = path.stat()
    os.replace(write(path.with_suffix(".part"), tensors), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - 10**12))


def noise(*shape, dtype=torch.float16, seed=0):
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
        if (got.shape, got.dtype) != (want.shape, want.dtype) or raw_bytes(got) != raw_bytes(want):
            wrong.append(name)
    return wrong
