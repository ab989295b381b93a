"""The forks' reader."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch

files_read = []


def read(path, return_metadata=False):
    files_read.append(Path(path).name)
    if path.endswith(".gguf"):  # Here, one tensor that holds a safetensors file.
        tensors, metadata = safetensors.torch.load(Path(path).read_bytes()[64:]), None
    elif path.endswith(".ckpt"):
        tensors, metadata = torch.load(path, weights_only=True), None
    else:
        tensors, metadata = safetensors.torch.load_file(path), safetensors.safe_open(path, "pt").metadata()
    return (tensors, metadata) if return_metadata else tensors
