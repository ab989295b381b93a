"""The families of diffusion models, and how the names and shapes of their tensors tell them apart."""

from collections.abc import Mapping
from dataclasses import dataclass

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Family:
    """One architecture of diffusion model."""

    name: str
    marks: tuple[str, ...]  # Each occurs in some tensor's name, under whichever prefix.
    bare_prefixes: tuple[str, ...]  # A name that begins with one shows that a file is a bare diffusion model.
    width: int | None = None  # Where marks are not enough: the columns of the matrix that the first mark names.


_CROSS_ATTENTION = ("attn2.to_k.weight",)  # As wide as the text encoder's output.
_UNET_BLOCKS = ("input_blocks.", "down_blocks.")

# The first that fits counts, so a variant goes above the family that it is derived from.
FAMILIES = (
    Family("Flux", marks=("double_blocks.",), bare_prefixes=("double_blocks.",)),
    Family("SD 1.x", marks=_CROSS_ATTENTION, bare_prefixes=_UNET_BLOCKS, width=768),
    Family("SD 2.x", marks=_CROSS_ATTENTION, bare_prefixes=_UNET_BLOCKS, width=1024),
    Family("SDXL refiner", marks=_CROSS_ATTENTION, bare_prefixes=_UNET_BLOCKS, width=1280),
    Family("SDXL", marks=_CROSS_ATTENTION, bare_prefixes=_UNET_BLOCKS, width=2048),
    Family("SD 3", marks=("joint_blocks.",), bare_prefixes=("joint_blocks.",)),
)


def family_of(shapes: Shapes) -> Family | None:
    """The family of the diffusion model among these tensors, if the table has it."""
    all_names = "\n".join(shapes)  # One search for each mark, since a checkpoint has thousands of names.
    for family in FAMILIES:
        has_marks = all(mark in all_names for mark in family.marks)
        if has_marks and (family.width is None or family.width == _width_of(family.marks[0], shapes)):
            return family
    return None


def has_bare_model(shapes: Shapes) -> bool:
    """Whether a diffusion model's tensors are here without the prefix that they have in a checkpoint."""
    prefixes = tuple({prefix for family in FAMILIES for prefix in family.bare_prefixes})
    return any(name.startswith(prefixes) for name in shapes)


def _width_of(ending: str, shapes: Shapes) -> int | None:
    for name, shape in shapes.items():
        if name.endswith(ending) and len(shape) == 2:
            return shape[1]
    return None
