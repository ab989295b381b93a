"""What the forks' memory managers say about the GPU. It has no room until a test gives it some."""

from types import SimpleNamespace

from modules import devices

vram_state = SimpleNamespace(name="NORMAL_VRAM")
free_bytes = 0


def get_free_memory(device):
    return free_bytes


def minimum_inference_memory():
    return 1000


def get_torch_device():
    return devices.device


text_encoder_device = vae_device = get_torch_device
