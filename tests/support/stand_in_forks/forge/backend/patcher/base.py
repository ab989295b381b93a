import copy

from backend.patcher.lora import LoraLoader
from modules import devices


class ModelPatcher:
    def __init__(self, model):
        self.model, self.lora_patches, self.lora_loader = model, {}, LoraLoader(model)
        self.current_device, self.load_device, self.offload_device = None, devices.device, devices.cpu

    def with_lora(self, key, strength):
        clone = copy.copy(self)
        clone.lora_patches = {("style.safetensors", strength): {key: strength}}
        return clone

    def forge_unpatch_model(self, target_device=None):
        assert target_device is None
