"""The tables of roles and families."""

import pytest

from warmload.formats import families
from warmload.formats.contents import BARE_MODEL, CHECKPOINT, UNET_PREFIX, UNKNOWN, identify
from warmload.formats.families import FAMILIES, Family

CROSS_ATTENTION = "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"
EXAMPLES = {
    "SD 1.x": {CROSS_ATTENTION: (320, 768)},
    "SD 2.x": {CROSS_ATTENTION: (320, 1024)},
    "SDXL refiner": {CROSS_ATTENTION: (768, 1280)},
    "SDXL": {f"{CROSS_ATTENTION}_scale": (640, 1), CROSS_ATTENTION: (640, 2048)},
    "SD 3": {"joint_blocks.0.x_block.attn.qkv.weight": (4608, 1536)},
    "Flux": {"double_blocks.0.img_attn.qkv.weight": (9216, 3072)},
}


@pytest.mark.parametrize("family", [family.name for family in FAMILIES])
@pytest.mark.parametrize(("prefix", "kind"), [("", BARE_MODEL), (UNET_PREFIX, CHECKPOINT)])
def test_each_family_is_known_bare_and_in_a_checkpoint(family, prefix, kind):
    contents = identify({prefix + name: shape for name, shape in EXAMPLES[family].items()})
    assert (contents.kind, contents.architecture) == (kind, family)


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ([f"{UNET_PREFIX}out.weight", "first_stage_model.decoder.conv_in.weight"], CHECKPOINT),
        ([f"{UNET_PREFIX}double_blocks.0.lora_A.weight"], "LoRA"),
        (["double_blocks.0.qweight", "double_blocks.0.lora_up"], BARE_MODEL),
        (["input_hint_block.0.weight", CROSS_ATTENTION], "ControlNet"),
        (["decoder.conv_in.weight"], "VAE"),
        (["clip_l", "clip_g"], "textual inversion embedding"),
        (["clip_l", "other"], UNKNOWN),
        ([], UNKNOWN),
    ],
)
def test_the_first_role_that_fits_counts(names, kind):
    contents = identify(dict.fromkeys(names, (320, 768)))
    assert (contents.kind, contents.architecture) == (kind, None)


def test_a_new_family_is_one_row(monkeypatch):
    shapes = {"noise_refiner.0.ffn_norm1.weight": (3840,), "cap_embedder.1.weight": (3840, 2560)}
    row = Family("New", marks=("cap_embedder.1.weight", "noise_refiner."), bare_prefixes=("cap_embedder.",), width=2560)
    monkeypatch.setattr(families, "FAMILIES", (row, *FAMILIES))
    assert str(identify(shapes)) == "a bare diffusion model (New)"
    assert identify({"cap_embedder.1.weight": (3840, 2560)}).architecture is None
