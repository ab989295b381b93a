"""The copy of its own VAE that a model keeps while it has an external one."""

from collections.abc import Iterator
from contextlib import contextmanager

from modules import sd_vae
from torch import Tensor


@contextmanager
def copying_to_ram(*, enabled: bool) -> Iterator[None]:
    """The host backs up the built-in VAE where it finds it, and we have left it in VRAM."""
    deepcopy = sd_vae.deepcopy
    if enabled:
        sd_vae.deepcopy = _copy_to_ram
    try:
        yield
    finally:
        sd_vae.deepcopy = deepcopy


def _copy_to_ram(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in state_dict.items()}
