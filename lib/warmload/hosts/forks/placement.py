"""Choosing the device on which a part gets its weights, and telling the host's memory manager."""

import importlib
from typing import Any

import torch
from torch import nn

from ..webui.seams import PRESENT
from ..webui.structure import all_parameters, bytes_by_device
from .patchers import Patcher

MANAGER_SEAMS = dict.fromkeys(
    (
        "get_free_memory",
        "minimum_inference_memory",
        "vram_state",
        "get_torch_device",
        "text_encoder_device",
        "vae_device",
    ),
    PRESENT,
)

_ROOM_NEEDED = 1.35  # Times a part's size. The hosts ask for up to 1.325 before they load the whole of it.
_NEARLY_ALL = 0.9
_STATES_THAT_KEEP_MODELS = ("NORMAL_VRAM", "HIGH_VRAM")
_ALWAYS_OFFLOADS = ("ALWAYS_VRAM_OFFLOAD", "DISABLE_SMART_MEMORY")


class Placement:
    """For the parts of one build. One goes straight to the GPU only if it fits there beside all earlier ones."""

    def __init__(self, memory_manager: str, *, may_use_gpu: bool) -> None:
        self._manager = importlib.import_module(memory_manager)
        self.has_used_gpu = False
        self._may_use_gpu = may_use_gpu
        self._waiting_bytes = 0  # Of earlier parts that lie in RAM, and will need room on the GPU too.

    def device_for(self, kind: str, nbytes: int) -> torch.device | None:
        """None leaves it to the host."""
        if (gpu := self._gpu_for(kind)) is None:
            return None
        needed = (nbytes + self._waiting_bytes) * _ROOM_NEEDED + self._manager.minimum_inference_memory()
        if needed <= self._manager.get_free_memory(gpu):
            self.has_used_gpu = True
            return gpu
        self._waiting_bytes += nbytes
        return None

    def note_kept(self, kind: str, module: nn.Module) -> None:
        nbytes = bytes_by_device(module)
        self.has_used_gpu |= bool(nbytes.keys() - {"cpu"})
        if self._gpu_for(kind) is not None:
            self._waiting_bytes += nbytes.get("cpu", 0)

    def hand_over(self, patcher: Any, kind: Patcher) -> None:
        """The memory manager can free only what it has listed, and takes all else to lie on the offload device."""
        if is_on_gpu(patcher):
            kind.count_as_loaded(patcher)
            self._manager.load_models_gpu([patcher])
            return
        tensors = all_parameters(patcher.model, buffers_too=True)
        if any(tensor.device.type != patcher.offload_device.type for tensor in tensors):
            patcher.model.to(patcher.offload_device)

    def _gpu_for(self, kind: str) -> torch.device | None:
        manager = self._manager
        if not self._may_use_gpu or manager.vram_state.name not in _STATES_THAT_KEEP_MODELS:
            return None
        ask = {"VAE": manager.vae_device, "text encoder": manager.text_encoder_device}.get(
            kind, manager.get_torch_device
        )
        device: torch.device = ask()
        return None if device.type == "cpu" or any(getattr(manager, f, False) for f in _ALWAYS_OFFLOADS) else device


def is_on_gpu(patcher: Any) -> bool:
    """But for a few small tensors, perhaps."""
    nbytes = bytes_by_device(patcher.model)
    kind = patcher.load_device.type
    return bool(kind != "cpu" and nbytes.get(kind, 0) >= _NEARLY_ALL * max(1, sum(nbytes.values())))
