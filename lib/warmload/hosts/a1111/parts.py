"""The VAE and text encoders that a checkpoint lacks, which the host would take from the model before it."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from modules import sd_vae, shared

from ...common.errors import CheckpointError
from ...formats.contents import TEXT_ENCODER, part_of

VAE = "VAE"

_NETWORK = re.compile(r"first_stage_model\.(en|de)coder\.|conditioner\.embedders\.\d+\.|cond_stage_model\.")
_TOLERATED_SHARE = 0.1  # Real files leave out an encoder's unused last layer, or misname a few weights.


def lacking(parameters: Mapping[tuple[str, ...], tuple[int, ...]], stored: Collection[str]) -> dict[str, str]:
    """The parts that a file does not fill, each with words for what it has. A parameter may have several names."""
    sizes: dict[str, list[int]] = defaultdict(list)
    absent: dict[str, list[int]] = defaultdict(list)
    for names, shape in parameters.items():
        if network := _NETWORK.match(names[0]):
            sizes[network[0]].append(math.prod(shape))
            if not any(name in stored for name in names):
                absent[network[0]].append(math.prod(shape))
    parts = {}
    for prefix, missing in absent.items():
        share = max(len(missing) / len(sizes[prefix]), sum(missing) / max(sum(sizes[prefix]), 1))
        if share > _TOLERATED_SHARE and (part := part_of(prefix)):
            has_some = any(part_of(name) == part for name in stored)
            parts[part] = f"only part of its {part}" if has_some else f"no {part}"
    return parts


def require(info: Any, lacks: Mapping[str, str], coming_options: Mapping[str, Any]) -> None:
    if TEXT_ENCODER in lacks:
        raise CheckpointError(
            f"{info.name} has {lacks[TEXT_ENCODER]}, and A1111 cannot take one from another file. "
            "Use the whole checkpoint."
        )
    if VAE in lacks and not chosen_vae(info, coming_options):
        raise no_vae(info, lacks)


def no_vae(info: Any, lacks: Mapping[str, str]) -> CheckpointError:
    return CheckpointError(
        f"{info.name} has {lacks[VAE]}, and none is chosen. Choose one under Settings, VAE, "
        "or put one of the same name, ending in .vae.safetensors, beside it and refresh the list of VAEs."
    )


def chosen_vae(info: Any, coming_options: Mapping[str, Any]) -> str | None:
    """The host sets a request's options one at a time, so its VAE may come after its checkpoint."""
    options, now = shared.opts.data, shared.opts.sd_vae
    if (coming := coming_options.get("sd_vae", now)) == now:
        return sd_vae.resolve_vae(info.filename).vae or None
    options["sd_vae"] = coming
    try:
        return sd_vae.resolve_vae(info.filename).vae or None
    finally:
        options["sd_vae"] = now
