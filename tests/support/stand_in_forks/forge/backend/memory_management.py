from modules import devices, gguf, layers
from modules.vram import *  # noqa: F403

current_loaded_models = []
current_inference_memory = 1024
PIN_SHARED_MEMORY = False


class LoadedModel:
    may_move = False

    def __init__(self, model):
        self.model = model

    def model_unload(self, avoid_model_moving=False):
        assert avoid_model_moving or self.may_move


def load_models_gpu(models):
    for patcher in models:
        if not any(loaded.model is patcher for loaded in current_loaded_models):
            current_loaded_models[:] = [m for m in current_loaded_models if m.model.model is not patcher.model]
            layers.move(patcher.model, devices.device)
            gguf.bake(patcher.model)
            patcher.lora_loader.refresh(patcher.lora_patches)
            current_loaded_models.append(LoadedModel(patcher))


def unload_all_models():
    current_loaded_models.clear()
