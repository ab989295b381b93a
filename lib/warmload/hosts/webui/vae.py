"""External VAEs, which the host still loads by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from modules import sd_vae
from torch import Tensor

from ...formats.foreign import is_safetensors
from ...loader.load import Load
from ...system.identity import FileIdentity
from ...timing.recorder import Recorder

_SOUND: set[FileIdentity] = set()


def prefetch(filename: str, *, is_likely_cached: bool) -> None:
    """The host maps the file and visits it out of order, which a hard disk takes badly. It would not see a hole."""
    if not is_safetensors(filename):  # A pickle is read in order anyway.
        return
    file = FileIdentity.of(filename)
    if not (is_likely_cached and file in _SOUND):
        Load(file, Recorder(filename)).read_into_page_cache(even_if_too_large=True)
        _SOUND.add(file)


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
