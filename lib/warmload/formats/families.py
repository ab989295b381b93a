"""The families of diffusion models, with the text encoders and VAEs that they take.

Each record is in the spelling of the model's makers, of diffusers and, for encoders, of llama.cpp. Sizes are taken
from vectors where there is one, since no quantisation packs those.
"""

from dataclasses import dataclass

from .marks import COLUMNS, VALUES, Architecture, Names, Size

UNET_PREFIX = "model.diffusion_model."
_PREFIXES = (UNET_PREFIX, "net.", "diffusion_model.", "transformer.", "unet.", "core.", "model.model.", "model.", "")

# Text encoders. A file may hold several, so no two records fit the same tensors.

CLIP_NORM = "*text_model.final_layer_norm.bias|*transformer.final_layer_norm.bias|final_layer_norm.bias|*ln_final.bias"
T5_NORM = "*encoder.final_layer_norm.weight|enc.output_norm.weight"
_VOCABULARY = "*shared.weight|*embed_tokens.weight|token_embd.weight|token_embedding.weight"
_UMT5_VOCABULARY = Size(_VOCABULARY, 256_384)
_LAYER_NORM = "*layers.0.input_layernorm.weight|blk.0.attn_norm.weight"
_QUERY_NORM = "*model.layers.0.self_attn.q_norm.|layers.0.self_attn.q_norm.|blk.0.attn_q_norm."
_GEMMA_NORM = "*layers.0.post_feedforward_layernorm.|blk.0.post_ffw_norm."
_QWEN_3_VISION = "*model.visual.deepstack_merger_list."


def _qwen_3(size: str, width: int) -> Architecture:
    return Architecture(f"Qwen 3 {size}", (_QUERY_NORM, Size(_LAYER_NORM, width)), (_GEMMA_NORM, _QWEN_3_VISION))


TEXT_ENCODERS = (
    CLIP_L := Architecture("CLIP-L", (Size(CLIP_NORM, 768),)),
    CLIP_H := Architecture("CLIP-H", (Size(CLIP_NORM, 1024),)),
    CLIP_G := Architecture("CLIP-G", (Size(CLIP_NORM, 1280),)),
    T5 := Architecture("T5-XXL", (Size(T5_NORM, 4096),), absent=(_UMT5_VOCABULARY,)),
    UMT5 := Architecture("UMT5-XXL", (_UMT5_VOCABULARY,)),
    QWEN_3_06B := _qwen_3("0.6B", 1024),
    QWEN_3_4B := _qwen_3("4B", 2560),
    QWEN_3_8B := _qwen_3("8B", 4096),
    QWEN_3_VL_4B := Architecture("Qwen 3 VL 4B", (_QWEN_3_VISION, Size(_LAYER_NORM, 2560))),
    QWEN_3_VL_8B := Architecture("Qwen 3 VL 8B", (_QWEN_3_VISION, Size(_LAYER_NORM, 4096))),
    QWEN_35_9B := Architecture("Qwen 3.5 9B", ("*layers.0.linear_attn.A_log|blk.0.ssm_a", Size(_LAYER_NORM, 4096))),
    QWEN_25_VL := Architecture(
        "Qwen 2.5 VL 7B", ("*layers.0.self_attn.k_proj.bias|blk.0.attn_k.bias", Size(_LAYER_NORM, 3584))
    ),
    Architecture("Qwen 2.5 VL mmproj", ("v.blk.0.ffn_gate.", "v.patch_embd.weight.1", "mm.0."), ("v.deepstack.",)),
    GEMMA_2 := Architecture("Gemma 2 2B", (_GEMMA_NORM, Size(_LAYER_NORM, 2304)), absent=(_QUERY_NORM,)),
    MINISTRAL := Architecture("Ministral 3 3B", (Size(_LAYER_NORM, 3072), Size(_VOCABULARY, 131_072))),
)

# VAEs, by the channels of their latents. The first that fits counts.

_LATENTS = "*decoder.conv_in.weight"
_WAN_NORM = "*decoder.head.0.gamma|*decoder.norm_out.gamma"
_WAN_LATENTS = "conv2.bias|post_quant_conv.bias|vae.conv2.bias|first_stage_model.conv2.bias"

VAES = (
    WAN_VAE := Architecture("Wan or Qwen-Image", (_WAN_NORM, Size(_WAN_LATENTS, 16))),
    WAN_5B_VAE := Architecture("Wan 2.2 5B", (_WAN_NORM, Size(_WAN_LATENTS, 48))),
    QWEN_21_VAE := Architecture("Qwen-Image 2.1", (_WAN_NORM, Size(_WAN_LATENTS, 64))),
    SD_VAE := Architecture("SD or SDXL", (Size(_LATENTS, 4, COLUMNS),)),
    FLUX_VAE := Architecture("Flux or SD 3", (Size(_LATENTS, 16, COLUMNS),), absent=(_WAN_NORM,)),
    FLUX_2_VAE := Architecture("Flux.2", (Size(_LATENTS, 32, COLUMNS),)),
)

# Diffusion models


@dataclass(frozen=True)
class Family(Architecture):
    """One architecture of diffusion model, and what it needs beside it, as far as that is certain."""

    encoders: tuple[Architecture, ...] = ()
    vae: Architecture | None = None


def _unet(name: str, context: int, encoders: tuple[Architecture, ...], vae: Architecture, *marks: Size) -> Family:
    """Its cross-attention is as wide as the text encoders' output. Some transformers have one of the same name."""
    marks += (Size("*attn2.to_k.weight", context, COLUMNS),)
    return Family(name, marks, ("*scale_shift_table|*pos_embed.proj.",), encoders, vae)


def _klein(width: int) -> tuple[Size]:
    return (Size(f"{_FLUX_2}lin.weight|{_FLUX_2}linear.weight", 6 * width * width, VALUES),)


_FLUX_2 = "double_stream_modulation_img."
_FLUX = "double_blocks.|single_transformer_blocks."
_ONLY_LIKE_FLUX = (
    "txt_in.individual_token_refiner.|context_embedder.token_refiner.|latent_in.|joint_transformer_blocks."
)
_LUMINA_NORM = "noise_refiner.0.ffn_norm1.weight"
_WAN = "head.modulation|condition_embedder.time_proj."

# The first that fits counts, so a variant goes above the family that it is derived from.
FAMILIES = (
    _unet("SD 1.x", 768, (CLIP_L,), SD_VAE),
    _unet("SD 2.x", 1024, (CLIP_H,), SD_VAE),
    _unet("SDXL refiner", 1280, (CLIP_G,), SD_VAE),
    _unet("Mugen", 2048, (CLIP_L, CLIP_G), FLUX_2_VAE, Size("out.2.bias|conv_out.bias", 32)),
    _unet("SDXL", 2048, (CLIP_L, CLIP_G), SD_VAE),
    Family("Flux.2 klein 4B", _klein(3072), encoders=(QWEN_3_4B,), vae=FLUX_2_VAE),
    Family("Flux.2 klein 9B", _klein(4096), encoders=(QWEN_3_8B,), vae=FLUX_2_VAE),
    Family("Flux.2", (_FLUX_2,), vae=FLUX_2_VAE),
    Family("Chroma", (_FLUX, "distilled_guidance_layer."), encoders=(T5,), vae=FLUX_VAE),
    Family("Flux", (_FLUX,), absent=(_ONLY_LIKE_FLUX,), encoders=(CLIP_L, T5), vae=FLUX_VAE),
    Family(
        "SD 3",
        ("joint_blocks.|transformer_blocks.0.norm1_context.",),
        absent=(_FLUX,),
        encoders=(CLIP_L, CLIP_G, T5),
        vae=FLUX_VAE,
    ),
    Family("Z-Image", (Size(_LUMINA_NORM, 3840),), encoders=(QWEN_3_4B,), vae=FLUX_VAE),
    Family("Lumina 2", (Size(_LUMINA_NORM, 2304),), encoders=(GEMMA_2,), vae=FLUX_VAE),
    Family("Anima", ("llm_adapter.", "blocks.0.mlp.layer1."), encoders=(QWEN_3_06B,), vae=WAN_VAE),
    Family("Qwen-Image", ("txt_norm.weight", "transformer_blocks.0.img_mod."), encoders=(QWEN_25_VL,), vae=WAN_VAE),
    Family("Qwen-Image 2.1", ("txt_in.text_norm.", "modulation.1."), encoders=(QWEN_3_VL_8B,), vae=QWEN_21_VAE),
    Family("MOSS-Image", ("shared_block_modulation.", "layers.0.proj."), encoders=(QWEN_35_9B,), vae=FLUX_2_VAE),
    Family("Wan 2.2 5B", (_WAN, Size("head.head.bias|proj_out.bias", 192)), encoders=(UMT5,), vae=WAN_5B_VAE),
    Family("Wan", (_WAN, "patch_embedding."), encoders=(UMT5,), vae=WAN_VAE),
    Family("Krea 2", ("txtfusion.projector.",), encoders=(QWEN_3_VL_4B,), vae=WAN_VAE),
    Family("ERNIE-Image", ("layers.0.mlp.linear_fc2.", "x_embedder."), encoders=(MINISTRAL,), vae=FLUX_2_VAE),
    Family("PiD", ("lq_proj.latent_proj.",), encoders=(GEMMA_2,)),  # Each is made for another VAE.
)


def family_of(names: Names) -> Family | None:
    """The family of the diffusion model among these tensors, under whichever prefix, if the table has it."""
    for prefix in filter(names.has, _PREFIXES):
        model = names.below(prefix) if prefix else names
        if family := next((family for family in FAMILIES if family.fits(model)), None):
            return family
    return None


def encoders_in(names: Names) -> list[Architecture]:
    return [encoder for encoder in TEXT_ENCODERS if encoder.fits(names)]


def vae_in(names: Names) -> Architecture | None:
    return next((vae for vae in VAES if vae.fits(names)), None)
