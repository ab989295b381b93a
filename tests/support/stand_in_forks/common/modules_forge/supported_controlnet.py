from types import SimpleNamespace

import safetensors.torch
import torch
from torch import nn

_CONTROL_MODEL_CACHE = SimpleNamespace(cache={})  # Only Neo fills it.
DTYPE = torch.float16
HAS_OWN_LINEAR = False  # As in Forge, but for a T2I adapter.


class OwnLinear(nn.Module):
    def _load_from_state_dict(self, *args):
        pass


class ControlNetPatcher:
    @staticmethod
    def try_build_from_state_dict(controlnet_data, ckpt_path):
        if ckpt_path in _CONTROL_MODEL_CACHE.cache:
            return _CONTROL_MODEL_CACHE.cache[ckpt_path]
        first, second = (nn.Linear(256, 256, bias=False, dtype=DTYPE) for _ in range(2))
        model = nn.ModuleDict({"zero_convs": nn.Sequential(nn.Sequential(first)), "middle": second})
        model.update({"own": OwnLinear()} if HAS_OWN_LINEAR else {})
        model.load_state_dict(controlnet_data)
        return model


def load(filename):
    tensors = safetensors.torch.load_file(filename)
    return tensors, ControlNetPatcher.try_build_from_state_dict(tensors, filename)
