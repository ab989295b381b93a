import torch
from modules.vram import *  # noqa: F403

current_loaded_models = []


class LoadedModel:
    def __init__(self, model):
        self.model = model

    def model_unload(self, memory_to_free=None, unpatch_weights=True):
        pass


def load_models_gpu(models):
    for patcher in models:
        patcher.partially_load(patcher.load_device, 1e32)


def unet_dtype(device=None, model_params=0, supported_dtypes=(), weight_dtype=None):
    return weight_dtype if weight_dtype == torch.bfloat16 else torch.float16
