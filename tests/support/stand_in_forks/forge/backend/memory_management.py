from types import SimpleNamespace

from modules import devices, layers

current_loaded_models = []
current_inference_memory = 1024
PIN_SHARED_MEMORY = False


def load_models_gpu(models):
    for patcher in models:
        if not any(loaded.model is patcher for loaded in current_loaded_models):
            current_loaded_models[:] = [m for m in current_loaded_models if m.model.model is not patcher.model]
            layers.move(patcher.model, devices.device)
            patcher.lora_loader.refresh(patcher.lora_patches)
            current_loaded_models.append(SimpleNamespace(model=patcher))


def unload_all_models():
    current_loaded_models.clear()
