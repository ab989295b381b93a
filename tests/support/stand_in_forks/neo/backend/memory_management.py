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


def unet_dtype():
    return torch.float16


def cleanup_models_gc():
    pass


def unload_all_models():
    current_loaded_models.clear()
