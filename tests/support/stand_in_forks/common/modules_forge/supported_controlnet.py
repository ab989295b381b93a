from types import SimpleNamespace

import safetensors.torch
import torch
from torch import nn

_CONTROL_MODEL_CACHE = SimpleNamespace(cache={})  # Only Neo fills it.


class ControlNetPatcher:
    @staticmethod
    def try_build_from_state_dict(controlnet_data, ckpt_path):
        if ckpt_path in _CONTROL_MODEL_CACHE.cache:
            return _CONTROL_MODEL_CACHE.cache[ckpt_path]
        model = nn.ModuleDict({name: nn.Linear(256, 256, bias=False, dtype=torch.float16) for name in "ab"})
        model.load_state_dict(controlnet_data)
        return model


def load(filename):
    tensors = safetensors.torch.load_file(filename)
    return tensors, ControlNetPatcher.try_build_from_state_dict(tensors, filename)
