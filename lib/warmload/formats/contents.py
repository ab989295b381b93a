"""What a file is, judged by its tensors' names and shapes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..common.errors import CheckpointError
from .index import is_one_of_several_shards

Shapes = Mapping[str, tuple[int, ...]]

CHECKPOINT = "checkpoint"
BARE_MODEL = "bare diffusion model"
UNKNOWN = "unknown"
UNET_PREFIX = "model.diffusion_model."
EMA_PREFIX = "model_ema."
TEXT_ENCODER = "text encoder"
OPTIONAL_PARTS = {
    "VAE": ("first_stage_model.", "vae."),
    TEXT_ENCODER: ("cond_stage_model.", "conditioner.", "text_encoders."),
}

_LORA_MARKS = ("lora_up", "lora_down", "lora_A", "lora_B", ".lora.", "hada_w1", "lokr_w1", "oft_blocks")
_CONTROLNET_PREFIXES = ("control_model.", "controlnet_", "input_hint_block.")
_EMBEDDING_NAMES = {"emb_params", "clip_l", "clip_g"}
_BY_CONTEXT_WIDTH = {768: "SD 1.x", 1024: "SD 2.x", 1280: "SDXL refiner", 2048: "SDXL"}
_HOME_FOLDERS = {
    "LoRA": "models/Lora",
    "VAE": "models/VAE",
    "ControlNet": "models/ControlNet",
    "textual inversion embedding": "embeddings",
}


@dataclass(frozen=True)
class Contents:
    kind: str
    architecture: str | None = None
    missing_parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.kind == UNKNOWN:
            return "a set of tensors that is not a Stable Diffusion checkpoint"
        return f"a {self.kind} ({self.architecture})" if self.architecture else f"a {self.kind}"

    @property
    def home_folder(self) -> str | None:
        """Where a web UI expects this kind of file, if it is not a checkpoint."""
        return _HOME_FOLDERS.get(self.kind)


def identify(shapes: Shapes) -> Contents:
    if any(name.startswith(UNET_PREFIX) and not _is_lora(name) for name in shapes):
        missing = tuple(part for part, prefixes in OPTIONAL_PARTS.items() if not _has(shapes, prefixes))
        return Contents(CHECKPOINT, _architecture(shapes), missing)
    if any(name.endswith(".qweight") for name in shapes):  # SVDQuant keeps a low-rank branch, named as LoRAs are.
        return Contents(BARE_MODEL)
    if any(map(_is_lora, shapes)):
        return Contents("LoRA")
    if _has(shapes, _CONTROLNET_PREFIXES):
        return Contents("ControlNet")
    if _has(shapes, ("decoder.conv_in.", "first_stage_model.decoder.conv_in.")):
        return Contents("VAE")
    if shapes and shapes.keys() <= _EMBEDDING_NAMES:
        return Contents("textual inversion embedding")
    if _has(shapes, ("double_blocks.", "joint_blocks.", "input_blocks.", "down_blocks.")):
        return Contents(BARE_MODEL, _architecture(shapes))
    return Contents(UNKNOWN)


def refuse_add_ons(file_name: str, contents: Contents) -> None:
    if is_one_of_several_shards(file_name.replace("\\", "/").rpartition("/")[2]):
        raise CheckpointError(
            f"{file_name} is one shard of a model, not a checkpoint. "
            "Merge them all in the Warmload tab, or with `warmload convert`."
        )
    if contents.home_folder:
        raise CheckpointError(f"{file_name} is {contents}, not a checkpoint. Move it to {contents.home_folder}.")


def used_names(names: Collection[str]) -> list[str]:
    """Those that a host may use: EMA weights are left out, unless there are no others."""
    has_unet = _has(names, (UNET_PREFIX,))
    return [name for name in names if not (has_unet and name.startswith(EMA_PREFIX))]


def part_of(name: str) -> str | None:
    """The optional part that a tensor belongs to, if any."""
    return next((part for part, prefixes in OPTIONAL_PARTS.items() if name.startswith(prefixes)), None)


def _has(names: Collection[str], prefixes: tuple[str, ...]) -> bool:
    return any(name.startswith(prefixes) for name in names)


def _is_lora(name: str) -> bool:
    return name.startswith("lora_") or any(mark in name for mark in _LORA_MARKS)


def _architecture(shapes: Shapes) -> str | None:
    for name, shape in shapes.items():
        if "double_blocks." in name:
            return "Flux"
        if "joint_blocks." in name:
            return "SD 3"
        if name.endswith("attn2.to_k.weight") and len(shape) == 2:
            return _BY_CONTEXT_WIDTH.get(shape[1])
    return None
