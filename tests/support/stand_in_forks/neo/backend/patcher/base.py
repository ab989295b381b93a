from modules.comfy import Patcher


class ModelPatcher(Patcher):
    def patch_model(self, device_to=None):
        self.load()

    def unpatch_model(self, device_to=None, unpatch_weights=True):
        if unpatch_weights:
            self.unload(device_to)

    def model_size(self):
        return 1

    def partially_load(self, device_to, extra_memory=0, force_patch_weights=False):
        self.load()

    def patch_weight_to_device(self, key):
        self.merge(key)
