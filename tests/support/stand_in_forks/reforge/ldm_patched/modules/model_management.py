import torch
from modules.vram import *  # noqa: F403

current_loaded_models = []


def load_models_gpu(models):
    for patcher in models:
        patcher.load()


def unet_dtype(device=None, model_params=0, supported_dtypes=(), weight_dtype=None):
    return weight_dtype if weight_dtype == torch.bfloat16 else torch.float16
