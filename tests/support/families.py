"""For each record of the table of families, the few tensors that tell it, in each of its spellings."""

CROSS_ATTENTION = "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"
_DIFFUSERS_ATTENTION = "down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k.weight"
_FLUX = {"double_blocks.0.img_attn.qkv.weight": (9216, 3072)}
_DIFFUSERS_FLUX = {
    "single_transformer_blocks.0.attn.to_q.weight": (3072, 3072),
    "transformer_blocks.0.norm1_context.linear.bias": (18432,),
}
_GUIDANCE = {"distilled_guidance_layer.in_proj.bias": (5120,)}
_WAN = {"head.modulation": (1, 2, 5120), "patch_embedding.bias": (5120,)}


def _unet(width):
    return [{CROSS_ATTENTION: (640, width)}, {_DIFFUSERS_ATTENTION: (640, width)}]


def _flux_2(width):
    return [
        _FLUX | {"double_stream_modulation_img.lin.weight": (6 * width, width)},
        _DIFFUSERS_FLUX | {"double_stream_modulation_img.linear.weight": (6 * width, width)},
    ]


FAMILY_EXAMPLES = {
    "SD 1.x": _unet(768),
    "SD 2.x": _unet(1024),
    "SDXL refiner": _unet(1280),
    "SDXL": _unet(2048),
    "Mugen": [{CROSS_ATTENTION: (640, 2048), "out.2.bias": (32,)}],
    "SD 3": [
        {"joint_blocks.0.x_block.attn.qkv.weight": (4608, 1536)},
        {"transformer_blocks.0.norm1_context.linear.bias": (9216,)},
    ],
    "Flux": [_FLUX, _DIFFUSERS_FLUX],
    "Chroma": [_FLUX | _GUIDANCE, _DIFFUSERS_FLUX | _GUIDANCE],
    "Flux.2 klein 4B": _flux_2(3072),
    "Flux.2 klein 9B": _flux_2(4096),
    "Flux.2": _flux_2(6144),
    "Z-Image": [{"noise_refiner.0.ffn_norm1.weight": (3840,)}],
    "Lumina 2": [{"noise_refiner.0.ffn_norm1.weight": (2304,)}],
    "Anima": [{"llm_adapter.norm.weight": (1024,), "blocks.0.mlp.layer1.weight": (8192, 2048)}],
    "Qwen-Image": [{"txt_norm.weight": (3584,), "transformer_blocks.0.img_mod.1.bias": (18432,)}],
    "Qwen-Image 2.1": [{"txt_in.text_norm.weight": (4096,), "modulation.1.weight": (16384, 4096)}],
    "MOSS-Image": [{"shared_block_modulation.bias": (18432,), "layers.0.proj.ffn_up_gate.weight": (16384, 3072)}],
    "Wan": [
        _WAN | {"head.head.bias": (64,)},
        {"condition_embedder.time_proj.bias": (30720,), "patch_embedding.bias": (5120,)},
    ],
    "Wan 2.2 5B": [_WAN | {"head.head.bias": (192,)}],
    "Krea 2": [{"txtfusion.projector.weight": (1, 12)}],
    "ERNIE-Image": [{"layers.0.mlp.linear_fc2.weight": (4096, 12288), "x_embedder.proj.bias": (4096,)}],
    "PiD": [{"lq_proj.latent_proj.0.weight": (512, 16, 3, 3)}],
}


def _clip(width):
    return [{"text_model.final_layer_norm.bias": (width,)}, {"ln_final.bias": (width,)}]


def _t5(words):
    return [
        {"encoder.final_layer_norm.weight": (4096,), "shared.weight": (words, 4096)},
        {"enc.output_norm.weight": (4096,), "token_embd.weight": (words, 4096)},
    ]


def _language_model(width, name, in_llama_cpp):
    return [
        {"model.layers.0.input_layernorm.weight": (width,), f"model.layers.0.{name}": (128,)},
        {"blk.0.attn_norm.weight": (width,), f"blk.0.{in_llama_cpp}": (128,)},
    ]


def _qwen_3(width):
    return _language_model(width, "self_attn.q_norm.weight", "attn_q_norm.weight")


ENCODER_EXAMPLES = {
    "CLIP-L": _clip(768),
    "CLIP-H": _clip(1024),
    "CLIP-G": _clip(1280),
    "T5-XXL": _t5(32_128),
    "UMT5-XXL": _t5(256_384),
    "Qwen 3 0.6B": _qwen_3(1024),
    "Qwen 3 4B": _qwen_3(2560),
    "Qwen 3 8B": _qwen_3(4096),
    "Qwen 3 VL 4B": [_qwen_3(2560)[0] | {"model.visual.deepstack_merger_list.0.norm.weight": (4096,)}],
    "Qwen 3 VL 8B": [_qwen_3(4096)[0] | {"model.visual.deepstack_merger_list.0.norm.weight": (4608,)}],
    "Qwen 3.5 9B": _language_model(4096, "linear_attn.A_log", "ssm_a"),
    "Qwen 2.5 VL 7B": _language_model(3584, "self_attn.k_proj.bias", "attn_k.bias"),
    "Qwen 2.5 VL mmproj": [dict.fromkeys(["v.blk.0.ffn_gate.bias", "v.patch_embd.weight.1", "mm.0.bias"], (1280,))],
    "Gemma 2 2B": _language_model(2304, "post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
    "Ministral 3 3B": [
        {"model.layers.0.input_layernorm.weight": (3072,), "model.embed_tokens.weight": (131_072, 3072)},
        {"blk.0.attn_norm.weight": (3072,), "token_embd.weight": (131_072, 3072)},
    ],
}


def _vae(channels):
    return [{f"{prefix}decoder.conv_in.weight": (512, channels, 3, 3)} for prefix in ("", "first_stage_model.")]


def _wan_vae(channels):
    return [
        {"decoder.middle.0.residual.0.gamma": (384,), "decoder.head.0.gamma": (96,), "conv2.bias": (channels,)},
        {
            "decoder.conv_in.weight": (384, channels, 3, 3),
            "decoder.norm_out.gamma": (96,),
            "post_quant_conv.bias": (channels,),
        },
    ]


VAE_EXAMPLES = {
    "SD or SDXL": _vae(4),
    "Flux or SD 3": _vae(16),
    "Flux.2": _vae(32),
    "Wan or Qwen-Image": _wan_vae(16),
    "Wan 2.2 5B": _wan_vae(48),
    "Qwen-Image 2.1": _wan_vae(64),
}
