"""Small files of random weights, for trying the panel without a model."""

from pathlib import Path

import safetensors.torch
import torch

from ...formats.contents import EMA_PREFIX, UNET_PREFIX

_PARTS = {UNET_PREFIX: 24, "cond_stage_model.": 4, "first_stage_model.": 4}
_SAMPLES = (
    ("generated-sample-a", torch.float16, _PARTS),
    ("generated-sample-b", torch.float16, _PARTS),
    ("generated-sample-fp32-ema", torch.float32, _PARTS | {EMA_PREFIX: 24}),
)


def write_samples(folder: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    for name, dtype, parts in _SAMPLES:
        tensors = {
            f"{prefix}layers.{index}.weight": torch.randn(512, 1024, generator=generator).to(dtype)
            for prefix, layers in parts.items()
            for index in range(layers)
        }
        metadata = {"description": "A generated sample of random weights. It cannot make images."}
        safetensors.torch.save_file(tensors, folder / f"{name}.safetensors", metadata)
