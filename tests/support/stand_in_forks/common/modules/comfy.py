"""The patcher of reForge and Neo, whose clones share one backup."""

import copy
import uuid

from modules import devices, layers


class Patcher:
    def __init__(self, model):
        self.model, self.patches, self.backup, self.patches_uuid = model, {}, {}, uuid.uuid4()
        model.current_weight_patches_uuid, model.model_lowvram = None, False

    def with_lora(self, key, strength):
        clone = copy.copy(self)
        clone.patches, clone.patches_uuid = {key: strength}, uuid.uuid4()
        return clone

    def load(self):
        if self.model.current_weight_patches_uuid != self.patches_uuid:
            layers.restore(self.model, self.backup)
            layers.move(self.model, devices.cpu)
            layers.move(self.model, devices.device)
            for key, strength in self.patches.items():
                self.backup[key] = layers.merge(self.model, key, strength)
            self.model.current_weight_patches_uuid = self.patches_uuid
