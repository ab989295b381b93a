"""Which family a LoRA was trained for, as far as its tensors show."""

import re

from .marks import Shapes

_TRANSFORMER = "a diffusion transformer, such as Flux"
_UNETS = {768: "SD 1.x", 1024: "SD 2.x", 1280: "SDXL refiner", 2048: "SDXL"}  # By the width of the prompt's encoding.
_TAKES_LORAS_OF = {"Mugen": "SDXL"}
_TAKES_PROMPT = re.compile(
    r"(input|middle|output|down|mid|up)_block.*attn2[._](processor[._])?to_k.*(down\.weight|lora_A\.weight|hada_w1_b)$"
)
_TRANSFORMER_BLOCK = re.compile(
    r"(double|single|joint|single_transformer)_blocks[._]|^(diffusion_model|transformer)\.(blocks|layers|transformer_blocks)\."
)


def family_of_lora(shapes: Shapes) -> str | None:
    for name, shape in shapes.items():
        if "to_k" in name and len(shape) == 2 and _TAKES_PROMPT.search(name):
            return _UNETS.get(shape[1])
    return _TRANSFORMER if any(map(_TRANSFORMER_BLOCK.search, shapes)) else None


def is_for_another_family(lora_family: str, model_family: str) -> bool:
    """Transformers share too many names for their LoRAs to be told apart."""
    model_family = _TAKES_LORAS_OF.get(model_family, model_family)
    is_unet = model_family in _UNETS.values()
    return is_unet if lora_family == _TRANSFORMER else lora_family != model_family
