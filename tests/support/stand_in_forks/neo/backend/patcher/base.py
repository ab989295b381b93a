from modules.comfy import Patcher


class ModelPatcher(Patcher):
    def unpatch_model(self, device_to=None, unpatch_weights=True):
        if unpatch_weights:
            self.unload()
