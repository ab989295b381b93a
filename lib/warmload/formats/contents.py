"""What a file is, judged by its tensors' names and shapes."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..common.errors import CheckpointError
from .families import CLIP_NORM, T5_NORM, Family, encoders_in, family_of, vae_in
from .families import UNET_PREFIX as UNET_PREFIX
from .index import is_one_of_several_shards
from .marks import Names, Shapes

CHECKPOINT = "checkpoint"
BARE_MODEL = "bare diffusion model"
TEXT_ENCODER = "text encoder"
VAE = "VAE"
UNKNOWN = "unknown"
EMA_PREFIX = "model_ema."
OPTIONAL_PARTS = {
    VAE: ("first_stage_model.", "vae."),
    TEXT_ENCODER: ("cond_stage_model.", "conditioner.", "text_encoders."),
}

_PARTS = "|".join(prefix for prefixes in OPTIONAL_PARTS.values() for prefix in prefixes)
_LORA = "lycoris_|*lora|*.hada_|*.lokr_|*.oft_|*.boft_|*.diff\n|*.diff_b\n|*.set_weight\n"
_UNET_BLOCKS = "input_blocks.|down_blocks."
_CONTROLNET = "control_model.|controlnet_|input_hint_block."
_CONTROL_ADAPTER = "control_layers.|control_blocks.|lllite_|adapter.body.|body.0.block1."
_VAE = "|".join(
    prefix + name
    for prefix in ("", *OPTIONAL_PARTS[VAE])
    for name in ("decoder.conv_in.", "decoder.middle.0.residual.")
)
_UPSCALER = (  # ESRGAN, SwinIR and their successors, Compact, SPAN, PLKSR, RCAN, ScuNET and OmniSR.
    "model.1.sub.|RRDB_trunk.|body.0.rdb1.|conv_after_body.|body.2.weight|block_1.c1_r.|feats.1.lk.|tail.0.0.|"
    "m_head.0.|residual_layer.0.residual_layer."
)
_EMBEDDING_NAMES = {"emb_params", "clip_l", "clip_g"}


@dataclass(frozen=True)
class Role:
    """What a file is used for, and how its tensors show that."""

    kind: str
    fits: Callable[[Names], bool]
    home_folder: str | None = None  # Where a web UI expects it, if not among the checkpoints.


def _is_checkpoint(names: Names) -> bool:
    return names.has(UNET_PREFIX) or (names.has("net.") and names.has(_PARTS))


def _is_text_encoder(names: Names) -> bool:
    """Of language models only those count that a family takes, since some diffusion models have their names."""
    is_t5_encoder = names.has(T5_NORM) and not names.has("decoder.|dec.")
    is_clip = names.has(CLIP_NORM) and names.has("*token_embedding.")
    return is_t5_encoder or is_clip or names.has("v.blk.") or bool(encoders_in(names))


def _is_embedding(names: Names) -> bool:
    return bool(names.shapes) and names.shapes.keys() <= _EMBEDDING_NAMES


# The first that fits counts: a checkpoint holds a VAE, and a ControlNet has the blocks of a diffusion model.
ROLES = (
    Role(CHECKPOINT, _is_checkpoint),
    Role("IP-Adapter", lambda names: names.has("ip_adapter"), "models/ControlNet"),
    Role("ControlNet", lambda names: names.has(_CONTROLNET), "models/ControlNet"),
    Role(BARE_MODEL, lambda names: names.has(_UNET_BLOCKS) or family_of(names) is not None),
    Role("ControlNet", lambda names: names.has(_CONTROL_ADAPTER), "models/ControlNet"),
    Role(VAE, lambda names: names.has(_VAE), "models/VAE"),
    Role(TEXT_ENCODER, _is_text_encoder, "models/text_encoder"),
    Role("upscaler", lambda names: names.has(_UPSCALER), "models/ESRGAN"),
    Role("textual inversion embedding", _is_embedding, "embeddings"),
    Role(UNKNOWN, lambda names: True),
)


@dataclass(frozen=True)
class Contents:
    """What one file holds: the kind of its role, the name of its family, and the parts that a checkpoint lacks."""

    kind: str
    architecture: str | None = None
    missing_parts: tuple[str, ...] = ()
    home_folder: str | None = None
    family: Family | None = None  # The record of a diffusion model.
    quantisation: str | None = None  # Shapes do not show it, so only a `WeightFile` gives it.

    def __str__(self) -> str:
        article = "an" if self.kind[0].lower() in "aeiou" else "a"
        what = "a set of tensors of an unknown kind" if self.kind == UNKNOWN else f"{article} {self.kind}"
        details = ", ".join(filter(None, (self.architecture, self.quantisation)))
        return f"{what} ({details})" if details else what


def identify(shapes: Shapes) -> Contents:
    """Looks a file's tensors up in the tables of roles and families."""
    names = Names(shapes)
    # A merge may leave a LoRA's tensors in a model, and SVDQuant and some IP-Adapters have their own.
    if of_lora := names.marked(_LORA) - names.marked("ip_adapter"):
        names = Names({name: shape for name, shape in shapes.items() if name not in of_lora})
        if not names.shapes or _values(shapes, of_lora) > _values(shapes, names.shapes):
            return Contents("LoRA", home_folder="models/Lora")
    role = next(role for role in ROLES if role.fits(names))
    family = family_of(names) if role.kind in (CHECKPOINT, BARE_MODEL) else None
    known = encoders_in(names) if role.kind == TEXT_ENCODER else [vae_in(names) if role.kind == VAE else family]
    expected_parts = OPTIONAL_PARTS if role.kind == CHECKPOINT else {}
    missing_parts = tuple(part for part, prefixes in expected_parts.items() if not any(map(names.has, prefixes)))
    architecture = " + ".join(each.name for each in known if each) or None
    return Contents(role.kind, architecture, missing_parts, role.home_folder, family)


def _values(shapes: Shapes, names: Collection[str]) -> int:
    return sum(math.prod(shapes[name]) for name in names)


def refuse_add_ons(file_name: str, contents: Contents) -> None:
    """Raises for a file that was chosen as a checkpoint, and is a shard or belongs in another folder."""
    if is_one_of_several_shards(file_name.replace("\\", "/").rpartition("/")[2]):
        raise CheckpointError(
            f"{file_name} is one shard of a model, not a checkpoint. "
            "Merge them all in the Warmload tab, or with `warmload convert`."
        )
    if contents.home_folder:
        raise CheckpointError(f"{file_name} is {contents}, not a checkpoint. Move it to {contents.home_folder}.")


def used_names(names: Collection[str]) -> list[str]:
    """The names that a host may use: EMA weights are left out, unless there are no others."""
    has_unet = any(name.startswith(UNET_PREFIX) for name in names)
    return [name for name in names if not (has_unet and name.startswith(EMA_PREFIX))]


def part_of(name: str) -> str | None:
    """The optional part that a tensor belongs to, if any."""
    return next((part for part, prefixes in OPTIONAL_PARTS.items() if name.startswith(prefixes)), None)
