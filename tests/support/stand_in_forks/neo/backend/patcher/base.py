from modules.comfy import Patcher


class ModelPatcher(Patcher):
    def patch_model(self, device_to=None):
        self.load()

    def unpatch_model(self, device_to=None, unpatch_weights=True):
        if unpatch_weights:
            self.unload(device_to)
