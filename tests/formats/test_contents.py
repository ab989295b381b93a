"""The tables of roles and families."""

import pytest
from support.families import CROSS_ATTENTION, ENCODER_EXAMPLES, FAMILY_EXAMPLES, VAE_EXAMPLES

from warmload import CheckpointError
from warmload.formats import families
from warmload.formats.contents import BARE_MODEL, CHECKPOINT, UNET_PREFIX, UNKNOWN, identify, refuse_add_ons
from warmload.formats.families import FAMILIES, TEXT_ENCODERS, VAES, Family
from warmload.formats.marks import Size


def prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def described(shapes):
    contents = identify(shapes)
    return contents.kind, contents.architecture


@pytest.mark.parametrize("family", [family.name for family in FAMILIES])
def test_each_family_is_known_under_each_prefix_and_all_in_one(family):
    parts = prefixed("vae.", VAE_EXAMPLES["Flux.2"][0]) | prefixed("text_encoders.a.", ENCODER_EXAMPLES["T5-XXL"][0])
    for shapes in FAMILY_EXAMPLES[family]:
        for prefix in ("", "net.", "diffusion_model.", "transformer.", "model."):
            assert described(prefixed(prefix, shapes)) == (BARE_MODEL, family)
        assert identify(prefixed(UNET_PREFIX, shapes)).missing_parts == ("VAE", "text encoder")
        for prefix in (UNET_PREFIX, "net."):
            contents = identify(prefixed(prefix, shapes) | parts)
            assert (contents.kind, contents.architecture, contents.missing_parts) == (CHECKPOINT, family, ())


@pytest.mark.parametrize(
    ("kind", "table", "examples"), [("text encoder", TEXT_ENCODERS, ENCODER_EXAMPLES), ("VAE", VAES, VAE_EXAMPLES)]
)
def test_each_module_is_known_and_is_no_checkpoint(kind, table, examples):
    for record in table:
        for shapes in examples[record.name]:
            assert described(shapes) == (kind, record.name)
            with pytest.raises(CheckpointError, match=rf"a is a {kind} \({record.name}\), not a checkpoint. Move it"):
                refuse_add_ons("a", identify(shapes))


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ([f"{UNET_PREFIX}out.weight", "first_stage_model.decoder.conv_in.weight"], CHECKPOINT),
        (["input_hint_block.0.weight", CROSS_ATTENTION], "ControlNet"),
        (["controlnet_blocks.0.weight", "double_blocks.0.weight"], "ControlNet"),
        (["lllite_unet_input_blocks_4.down.0.weight"], "ControlNet"),
        (["ip_adapter.0.to_k_lora.down.weight", "ip_adapter.0.to_k_lora.up.weight", "image_proj.w"], "IP-Adapter"),
        (["conv_first.weight", "body.0.rdb1.conv1.weight"], "upscaler"),
        (["model.0.weight", "model.1.sub.0.RDB1.conv1.0.weight"], "upscaler"),
        (["decoder.conv_in.weight"], "VAE"),
        (["v.blk.0.attn_q.weight", "mm.1.weight"], "text encoder"),
        (["encoder.final_layer_norm.weight"], "text encoder"),
        (["encoder.final_layer_norm.weight", "decoder.final_layer_norm.weight"], UNKNOWN),
        (["model.layers.0.input_layernorm.weight", "model.embed_tokens.weight"], UNKNOWN),
        (["transformer_blocks.0.attn2.to_k.weight", "scale_shift_table"], UNKNOWN),
        (["double_blocks.0.weight", "txt_in.individual_token_refiner.blocks.0.weight"], UNKNOWN),
        (["clip_l", "clip_g"], "textual inversion embedding"),
        (["clip_l", "other"], UNKNOWN),
        (["odd\nlora\n", "x\nattn2.to_k.weight\n", ""], UNKNOWN),
        ([], UNKNOWN),
    ],
)
def test_the_first_role_that_fits_counts(names, kind):
    assert described(dict.fromkeys(names, (320, 768))) == (kind, None)


@pytest.mark.parametrize(
    "name",
    [
        "lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight",
        "lycoris_blocks_0_attn.a1.weight",
        "transformer.single_transformer_blocks.0.attn.to_q.lora_A.default.weight",
        "unet.down_blocks.0.attn1.processor.to_q_lora.down.weight",
        "double_blocks.0.processor.qkv_lora1.up.weight",
        f"{UNET_PREFIX}blocks.0.attn.lora_B.weight",
        *(f"diffusion_model.layers.0.{end}" for end in ("hada_w1_a", "lokr_w2", "oft_blocks", "diff", "set_weight")),
    ],
)
def test_a_file_is_a_lora_when_its_bulk_is_one(name):
    lora = {name: (16, 3072), f"{UNET_PREFIX}double_blocks.0.alpha": (), "double_blocks.0.norm.scale": (128,)}
    assert described(lora) == ("LoRA", None)
    assert described(FAMILY_EXAMPLES["Z-Image"][0] | {name: (16, 3072), "w": (3840, 3840)}) == (BARE_MODEL, "Z-Image")
    assert described({name: (16, 3072), "w": (3840, 3840)}) == (UNKNOWN, None)


@pytest.mark.parametrize(
    ("family", "shapes"),
    [
        ("SDXL", {CROSS_ATTENTION: (640, 1024), f"{CROSS_ATTENTION}_scale_2": ()}),
        (
            "SDXL",
            {
                CROSS_ATTENTION: (640 * 1024, 1),
                f"{CROSS_ATTENTION}.absmax": (20_480,),
                CROSS_ATTENTION.replace("to_k.weight", "to_out.0.bias"): (640,),
            },
        ),
        (
            "Flux.2 klein 9B",
            {
                "double_stream_modulation_img.lin.weight": (3 * 4096**2, 1),
                "double_stream_modulation_img.lin.weight.absmax": (1,),
            },
        ),
        (
            "Flux",
            {
                "single_transformer_blocks.0.mlp_fc1.qweight": (12288, 1536),
                "single_transformer_blocks.0.mlp_fc1.lora_up": (12288, 32),
            },
        ),
    ],
    ids=["NVFP4", "NF4", "NF4 without a bias", "SVDQuant"],
)
def test_packed_weights_do_not_hide_the_family(family, shapes):
    assert described(shapes) == (BARE_MODEL, family)


def test_a_new_family_is_one_row(monkeypatch):
    row = Family("New", marks=("mixer.", Size("norm.weight", 512)))
    monkeypatch.setattr(families, "FAMILIES", (row, *FAMILIES))
    assert str(identify({"net.mixer.0.weight": (8, 8), "net.norm.weight": (512,)})) == "a bare diffusion model (New)"
    assert identify({"mixer.0.weight": (8, 8), "norm.weight": (256,)}).kind == UNKNOWN
