"""What a file is used for, by the names of the routes."""

from pathlib import Path
from typing import NamedTuple

from ..timing.timeline import CHECKPOINT as CHECKPOINT

TEXT_ENCODER, VAE, LORA, CONTROLNET, UPSCALER = "text_encoder", "vae", "lora", "controlnet", "upscaler"
TITLES = {
    CHECKPOINT: "checkpoint",
    LORA: "LoRA",
    CONTROLNET: "ControlNet",
    UPSCALER: "upscaler",
    VAE: "VAE",
    TEXT_ENCODER: "text encoder",
}


class AddOn(NamedTuple):
    """A file in any role but the checkpoint's."""

    role: str
    path: Path

    @property
    def title(self) -> str:
        return f"the {TITLES[self.role]} {self.path.name}"


def file_of(role: str, stem: str) -> str:
    """The name of a state file of which each role has its own."""
    return f"{stem}.json" if role == CHECKPOINT else f"{stem}-{role}.json"


def parse_role(value: object) -> str:
    """Raises ValueError."""
    role = CHECKPOINT if value in (None, "") else str(value).strip().lower()
    if role not in TITLES:
        raise ValueError(f"There is no such role. The roles are {', '.join(TITLES)}.")
    return role
