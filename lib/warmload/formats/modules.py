"""Whether the text encoders and the VAE that are chosen beside a checkpoint are those of its family."""

from collections.abc import Sequence

from ..common.errors import CheckpointError
from .contents import CHECKPOINT, TEXT_ENCODER, VAE
from .families import WAN_VAE, Family, encoders_in
from .marks import Names
from .weight_file import WeightFile

_CHOOSE = 'under "VAE / Text Encoder" at the top of the page.'
_USUAL_VAE, _WAN_VAE = "decoder.conv_in.weight", "decoder.middle.0.residual.0.gamma"  # What the web UIs look for.


def require_fitting_modules(
    checkpoint: WeightFile, modules: Sequence[WeightFile], *, reads_wan_vae: bool = False
) -> None:
    """Raises for a text encoder or VAE that stands where the family needs another. In doubt, the web UI decides.

    `modules` are in the order in which the web UI applies them. Forge ignores a VAE in Wan's spelling, which Neo reads.
    """
    family = checkpoint.contents.family
    if family is None or any(module.contents.kind not in (TEXT_ENCODER, VAE) for module in modules):
        return
    _require_encoders(checkpoint, family, modules)
    _require_vae(checkpoint, family, modules, reads_wan_vae or family.vae is WAN_VAE)


def _require_encoders(checkpoint: WeightFile, family: Family, modules: Sequence[WeightFile]) -> None:
    """A web UI ignores an encoder that it does not need, so one is wrong only while another is lacking."""
    encoders = [module for module in modules if module.contents.kind == TEXT_ENCODER]
    if _has(checkpoint, TEXT_ENCODER) or any(module.contents.architecture is None for module in encoders):
        return
    held = {module: encoders_in(Names(module.header.shapes)) for module in modules}
    lacking = [encoder.name for encoder in family.encoders if not any(encoder in each for each in held.values())]
    wrong = [module for module in encoders if set(held[module]).isdisjoint(family.encoders)]
    if lacking and wrong:
        raise CheckpointError(
            f"{wrong[0].name} is {wrong[0].contents}, but {checkpoint.name} is {checkpoint.contents}, which needs "
            f"{' and '.join(lacking)}. Choose {'those' if len(lacking) > 1 else 'that'} {_CHOOSE}"
        )


def _require_vae(checkpoint: WeightFile, family: Family, modules: Sequence[WeightFile], counts_wan: bool) -> None:
    """The last VAE replaces those before it, and the checkpoint's own."""
    vaes = [module for module in modules if module.contents.kind == VAE]
    if family.vae is None or not all({_USUAL_VAE, _WAN_VAE} & module.header.tensors.keys() for module in vaes):
        return
    ignored = [] if counts_wan else [module for module in vaes if _WAN_VAE in module.header.tensors]
    used = [module for module in vaes if module not in ignored] or ([] if _has(checkpoint, VAE) else ignored)
    if used and (last := used[-1]).contents.architecture not in (None, family.vae.name):
        remedy = "Remove it, or choose that one," if _has(checkpoint, VAE) else "Choose that one in its place"
        raise CheckpointError(
            f"{last.name} is {last.contents}, but {checkpoint.name} is {checkpoint.contents}, which needs the VAE of "
            f"{family.vae.name}. {remedy} {_CHOOSE}"
        )


def _has(checkpoint: WeightFile, part: str) -> bool:
    return checkpoint.contents.kind == CHECKPOINT and part not in checkpoint.contents.missing_parts
