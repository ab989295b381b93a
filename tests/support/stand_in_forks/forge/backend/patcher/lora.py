from modules import devices, layers


class LoraLoader:
    def __init__(self, model):
        self.model, self.backup, self.online_backup, self.loaded = model, {}, [], {}

    def refresh(self, lora_patches, offload_device=None, force_refresh=False):
        if lora_patches != self.loaded or force_refresh:
            layers.restore(self.model, self.backup)
            layers.move(self.model, devices.device)
            patches = (patch for lora in lora_patches.values() for patch in lora.items())
            self.backup = {key: layers.merge(self.model, key, strength) for key, strength in patches}
            self.loaded = dict(lora_patches)
