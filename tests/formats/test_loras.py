import pytest

from warmload.formats.loras import family_of_lora, is_for_another_family


@pytest.mark.parametrize(
    ("name", "width", "fitting", "other"),
    [
        (
            "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn2_to_k.lora_down.weight",
            768,
            "SD 1.x",
            "SDXL",
        ),
        ("lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k.lora_down.weight", 2048, "SDXL", "Flux"),
        ("unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_k.lora_A.weight", 1024, "SD 2.x", "SD 1.x"),
        ("lora_unet_middle_block_1_transformer_blocks_0_attn2_to_k.hada_w1_b", 2048, "Mugen", "SD 1.x"),
        ("lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight", 3072, "Flux", "SDXL"),
        ("transformer.blocks.0.attn2.to_k.lora_A.weight", 2048, "Anima", "SDXL"),
    ],
)
def test_a_loras_family(name, width, fitting, other):
    family = family_of_lora({name: (16, width)})
    assert (is_for_another_family(family, fitting), is_for_another_family(family, other)) == (False, True)


def test_a_lora_of_the_text_encoder_alone_has_none():
    assert family_of_lora({"lora_te_text_model_encoder_layers_0_mlp_fc1.lora_down.weight": (16, 768)}) is None
