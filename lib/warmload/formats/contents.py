"""What a file is, judged by its tensors' names and shapes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..common.errors import CheckpointError
from .families import Shapes, family_of, has_bare_model
from .index import is_one_of_several_shards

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
_VAE_PREFIXES = ("decoder.conv_in.", "first_stage_model.decoder.conv_in.")
_EMBEDDING_NAMES = {"emb_params", "clip_l", "clip_g"}


@dataclass(frozen=True)
class Role:
    """What a file is used for, and how its tensors show that."""

    kind: str
    fits: Callable[[Shapes], bool]
    has_family: bool = False  # Whether the table of families applies to it.
    home_folder: str | None = None  # Where a web UI expects it, if not among the checkpoints.


def _has_prefix(names: Collection[str], prefixes: tuple[str, ...]) -> bool:
    return any(name.startswith(prefixes) for name in names)


def _is_lora_name(name: str) -> bool:
    return name.startswith("lora_") or any(mark in name for mark in _LORA_MARKS)


def _is_checkpoint(shapes: Shapes) -> bool:
    return any(name.startswith(UNET_PREFIX) and not _is_lora_name(name) for name in shapes)


def _is_svdquant(shapes: Shapes) -> bool:
    """Whether it is a model in SVDQuant, which keeps a low-rank branch under a LoRA's names."""
    return any(name.endswith(".qweight") for name in shapes)


def _is_embedding(shapes: Shapes) -> bool:
    return bool(shapes) and shapes.keys() <= _EMBEDDING_NAMES


# The first that fits counts: a checkpoint holds a VAE, and a ControlNet has the blocks of a diffusion model.
ROLES = (
    Role(CHECKPOINT, _is_checkpoint, has_family=True),
    Role(BARE_MODEL, _is_svdquant),
    Role("LoRA", lambda shapes: any(map(_is_lora_name, shapes)), home_folder="models/Lora"),
    Role("ControlNet", lambda shapes: _has_prefix(shapes, _CONTROLNET_PREFIXES), home_folder="models/ControlNet"),
    Role("VAE", lambda shapes: _has_prefix(shapes, _VAE_PREFIXES), home_folder="models/VAE"),
    Role("textual inversion embedding", _is_embedding, home_folder="embeddings"),
    Role(BARE_MODEL, has_bare_model, has_family=True),
    Role(UNKNOWN, lambda shapes: True),
)


@dataclass(frozen=True)
class Contents:
    """What one file holds: the kind of its role, the name of its family, and the parts that a checkpoint lacks."""

    kind: str
    architecture: str | None = None
    missing_parts: tuple[str, ...] = ()
    home_folder: str | None = None

    def __str__(self) -> str:
        if self.kind == UNKNOWN:
            return "a set of tensors that is not a Stable Diffusion checkpoint"
        return f"a {self.kind} ({self.architecture})" if self.architecture else f"a {self.kind}"


def identify(shapes: Shapes) -> Contents:
    """Looks a file's tensors up in the tables of roles and families."""
    role = next(role for role in ROLES if role.fits(shapes))
    family = family_of(shapes) if role.has_family else None
    expected_parts = OPTIONAL_PARTS if role.kind == CHECKPOINT else {}
    missing_parts = tuple(part for part, prefixes in expected_parts.items() if not _has_prefix(shapes, prefixes))
    return Contents(role.kind, family.name if family else None, missing_parts, role.home_folder)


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
    has_unet = _has_prefix(names, (UNET_PREFIX,))
    return [name for name in names if not (has_unet and name.startswith(EMA_PREFIX))]


def part_of(name: str) -> str | None:
    """The optional part that a tensor belongs to, if any."""
    return next((part for part, prefixes in OPTIONAL_PARTS.items() if name.startswith(prefixes)), None)
