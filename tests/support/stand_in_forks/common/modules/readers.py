"""The forks' reader."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from modules import gguf

files_read = []


def read(path, return_metadata=False):
    if Path(path).exists():
        files_read.append(Path(path).name)
    if path.endswith(".gguf"):
        tensors, metadata = gguf.read(path), None
    elif path.endswith(".ckpt"):
        tensors, metadata = torch.load(path, weights_only=True), None
    else:
        tensors, metadata = safetensors.torch.load_file(path), safetensors.safe_open(path, "pt").metadata()
    return (tensors, metadata) if return_metadata else tensors
