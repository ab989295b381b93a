from modules.comfy import Patcher


class ModelPatcher(Patcher):
    def unpatch_model(self, device_to=None, unpatch_weights=True):
        assert not unpatch_weights, "The memory manager would lose count of what is in VRAM."
