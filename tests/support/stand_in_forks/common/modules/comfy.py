"""The patcher of reForge and Neo, whose clones share one backup."""

import copy
import uuid

from modules import devices, gguf, layers, shared


class Patcher:
    def __init__(self, model):
        self.model, self.patches, self.backup, self.patches_uuid = model, {}, {}, uuid.uuid4()
        self.load_device, self.offload_device = devices.device, devices.cpu
        model.current_weight_patches_uuid, model.model_lowvram, model.model_loaded_weight_memory = None, False, 0

    def with_lora(self, key, strength):
        clone = copy.copy(self)
        clone.patches, clone.patches_uuid = {key: strength}, uuid.uuid4()
        return clone

    def unload(self, device):
        layers.restore(self.model, self.backup)
        if device is not None:
            layers.move(self.model, device)
        for layer in self.model.modules():
            vars(layer).pop("weight_function", None)
        self.model.current_weight_patches_uuid, self.model.model_loaded_weight_memory = None, 0

    def merge(self, key):
        self.backup[key] = layers.merge(self.model, key, self.patches[key])

    def load(self):
        if self.model.current_weight_patches_uuid != self.patches_uuid:
            self.unload(self.offload_device if self.model.current_weight_patches_uuid else None)
            layers.move(self.model, self.load_device)
            for key, strength in self.patches.items():
                if shared.opts.online_loras:
                    self.model.get_submodule(key.removesuffix(".weight")).weight_function = [strength]
                else:
                    self.patch_weight_to_device(key)
            self.model.current_weight_patches_uuid, self.model.model_loaded_weight_memory = self.patches_uuid, 1
            gguf.bake(self.model)
