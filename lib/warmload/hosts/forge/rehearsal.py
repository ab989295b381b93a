"""Asking Forge what it would build from a selection, and refusing one that lacks a part."""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from modules import shared

from ...common.errors import CheckpointError
from ...formats.contents import CHECKPOINT, OPTIONAL_PARTS, TEXT_ENCODER, UNKNOWN, identify
from ..forks.design import Design, describe_config
from ..forks.switch import ForkSwitch

LOADER = "backend.loader"

_CHROMA_KEY = "distilled_guidance_layer."  # Forge takes Chroma for Flux at this stage, but builds no CLIP for it.
_ANIMA_KEY = "llm_adapter"  # Neo moves it from the diffusion model to the text encoder.


def rehearse(switch: ForkSwitch) -> Design:
    """The host's reader must be handing out placeholders."""
    filename, *modules = switch.files
    parts, config = sys.modules[LOADER].split_state_dict(filename, additional_state_dicts=modules)
    _refuse_without(switch, _missing_parts(parts, config))
    yaml = Path(filename).with_suffix(".yaml")
    prediction = (config.model_type, config.ztsnr, yaml.read_bytes() if yaml.is_file() else None)
    return Design(parts, describe_config(config, prediction) | {"list of embeddings": _embeddings()})


def require_some_modules(switch: ForkSwitch) -> None:
    """The part of that check which needs no rehearsal, for a switch that has had none."""
    contents = switch.contents
    if switch.design is not None or contents.kind == UNKNOWN:
        return
    modules = [file.load.header.shapes for file in switch.files.values() if file is not switch.checkpoint]
    may_be_chosen = {  # Unfamiliar modules get the benefit of the doubt.
        "VAE": any(contents.architecture is None or any("decoder." in key for key in shapes) for shapes in modules),
        TEXT_ENCODER: any(identify(shapes).kind != "VAE" for shapes in modules),
    }
    lacking = contents.missing_parts if contents.kind == CHECKPOINT else OPTIONAL_PARTS
    _refuse_without(switch, [part for part in lacking if not may_be_chosen[part]])


def _refuse_without(switch: ForkSwitch, missing: list[str]) -> None:
    if missing:
        names = " and no ".join(dict.fromkeys(missing))
        raise CheckpointError(
            f"{switch.info.name} has no {names}, and none is chosen. "
            f'Choose {"them" if len(missing) > 1 else "one"} under "VAE / Text Encoder" at the top of the page.'
        )


def _missing_parts(parts: Mapping[str, Mapping[str, Any]], config: Any) -> list[str]:
    index = (
        Path(sys.modules[LOADER].__file__ or "").parent
        / "huggingface"
        / str(config.huggingface_repo)
        / "model_index.json"
    )
    try:
        components = json.loads(index.read_bytes())
    except (OSError, ValueError):
        return []
    is_chroma = any(key.startswith(_CHROMA_KEY) for key in parts.get("transformer", ()))
    missing = []
    for name, component in components.items():
        is_there = any(not key.startswith(_ANIMA_KEY) for key in parts.get(name, ()))
        if is_there or not isinstance(component, list) or component[0] not in ("transformers", "diffusers"):
            continue
        if name == "vae":
            missing.append("VAE")
        elif name.startswith("text_encoder") and not (is_chroma and component[1].startswith("CLIP")):
            missing.append(f"{re.split('Text|Encoder|Model|For', component[1])[0]} text encoder")
    return missing


def _embeddings() -> set[tuple[str, int, int, int]]:
    """Forge reads them only when it builds a model."""
    files = set()
    for folder, _, names in os.walk(shared.cmd_opts.embeddings_dir, followlinks=True):
        for name in names:
            with suppress(OSError):
                status = os.stat(path := os.path.join(folder, name))
                files.add((os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return files
