"""Text encoders and VAEs beside a checkpoint of another family."""

from pathlib import Path

import pytest
import torch
from support.families import ENCODER_EXAMPLES, FAMILY_EXAMPLES, VAE_EXAMPLES

from warmload import CheckpointError
from warmload.formats.contents import UNET_PREFIX
from warmload.formats.families import FAMILIES
from warmload.formats.header import Header
from warmload.formats.modules import require_fitting_modules
from warmload.formats.weight_file import SAFETENSORS, WeightFile
from warmload.system.identity import FileIdentity
from warmload.transfer.spans import pack

SD, FLUX, WAN = "SD or SDXL VAE", "Flux or SD 3 VAE", "Wan or Qwen-Image VAE"
SHAPES = {
    **{name: examples[0] for name, examples in (FAMILY_EXAMPLES | ENCODER_EXAMPLES).items()},
    **{f"{name} VAE": examples[0] for name, examples in VAE_EXAMPLES.items()},
    "whole SDXL": {UNET_PREFIX + name: shape for name, shape in FAMILY_EXAMPLES["SDXL"][0].items()}
    | {"first_stage_model.w": (1,), "conditioner.w": (1,)},
    "prefixed VAE": VAE_EXAMPLES["Flux or SD 3"][1],
    "new VAE": {"decoder.conv_in.weight": (512, 64, 3, 3)},
    "new encoder": {"encoder.final_layer_norm.weight": (2048,)},
    "new model": {f"{UNET_PREFIX}w": (1,)},
    "pickle": {},
}


def check(*names, **options):
    checkpoint, *modules = (
        WeightFile(
            FileIdentity(Path(name), 0, 0, 0),
            SAFETENSORS,
            Header(pack((key, torch.float16, shape) for key, shape in SHAPES[name].items()), {}, 8),
        )
        for name in names
    )
    try:
        require_fitting_modules(checkpoint, modules, **options)
    except CheckpointError as error:
        return str(error)
    return None


def test_each_family_takes_its_own_beside_any_other_encoder():
    for family in FAMILIES:
        own = [encoder.name for encoder in family.encoders] + ([f"{family.vae.name} VAE"] if family.vae else [])
        assert check(family.name, *own) is None
        assert check(family.name, *ENCODER_EXAMPLES, *own, reads_wan_vae=True) is None


@pytest.mark.parametrize(
    ("names", "wrong", "needed"),
    [
        (["Anima", "Qwen 3 4B", WAN], "Qwen 3 4B", "Qwen 3 0.6B"),
        (["Flux", "CLIP-L", "UMT5-XXL", FLUX], "UMT5-XXL", "T5-XXL"),
        (["Flux", "Qwen 3 4B"], "Qwen 3 4B", "CLIP-L and T5-XXL"),
        (["Anima", "Qwen 3 0.6B", WAN, FLUX], FLUX, "the VAE of Wan or Qwen-Image"),
        (["Z-Image", "Qwen 3 4B", WAN], WAN, "the VAE of Flux or SD 3"),
        (["whole SDXL", FLUX], FLUX, "the VAE of SD or SDXL"),
    ],
)
def test_a_wrong_module_is_named_with_what_is_needed(names, wrong, needed):
    message = check(*names)
    assert message.startswith(f"{wrong} is a ")
    assert f"which needs {needed}. " in message


@pytest.mark.parametrize(
    "names",
    [
        ["whole SDXL", "T5-XXL", "CLIP-L"],
        ["whole SDXL", FLUX, SD],
        ["whole SDXL", "prefixed VAE"],
        ["Flux", "CLIP-L"],
        ["Anima", "Qwen 3 4B", "new encoder"],
        ["Anima", "Qwen 3 4B", FLUX, "pickle"],
        ["Anima", FLUX, "new VAE"],
        ["new model", "T5-XXL", FLUX],
        ["PiD", "Gemma 2 2B", SD],
    ],
    ids=", ".join,
)
def test_the_web_ui_decides_on_what_it_ignores_or_the_table_lacks(names):
    assert check(*names) is None


def test_wans_vae_is_wrong_only_where_it_is_read():
    for names in (["whole SDXL", WAN], ["Flux", FLUX, WAN]):
        assert check(*names) is None
        assert check(*names, reads_wan_vae=True).startswith(WAN)
