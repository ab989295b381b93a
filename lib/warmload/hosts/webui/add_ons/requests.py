"""The add-ons that a request names. Its prompts go no further than this file."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from modules import shared

from ....manager.roles import CONTROLNET, LORA, UPSCALER, VAE, AddOn
from ....system.identity import verified_usual_path
from ....system.links import usual_path

FORKS_CONTROLNETS = "modules_forge.supported_controlnet"

_LORA_TAG = re.compile(r"<(?:lora|lyco):([^>]+)>")
_CONTROLNET_LISTS = {  # The forks' built-in extension, and sd-webui-controlnet.
    "lib_controlnet.global_state": "controlnet_filename_dict",
    "scripts.global_state": "cn_models",
}


class Named(NamedTuple):
    """The add-ons of a request, each list in the order of need."""

    now: list[AddOn]
    later: list[AddOn]
    lora_tags: int  # A hash of them, with their weights.


def named_in(request: Any) -> Named:
    has_hires = getattr(request, "enable_hr", False)
    tags = _tags(request, getattr(request, "prompt", ""))
    if (always := shared.opts.data.get("sd_lora")) not in (None, "None"):
        tags.append(str(always))
    hires_tags = _tags(request, getattr(request, "hr_prompt", "")) if has_hires else []
    upscaler = _upscaler(getattr(request, "hr_upscaler", None)) if has_hires else []
    now = [*_controlnets(getattr(request, "script_args", None) or ()), *_loras(tags)]
    return Named(now, [*upscaler, *_loras(hires_tags)], hash((*tags, None, *hires_tags)))


def along_axis(axis: Any, first_prompt: Any) -> list[list[AddOn]]:
    """For each value of an axis of X/Y/Z. The grid's first cell has the prompt as it was typed."""
    label, values = getattr(getattr(axis, "axis", None), "label", None), list(getattr(axis, "values", ()))
    if label == "Prompt S/R" and isinstance(first_prompt, str):
        return [_loras(_LORA_TAG.findall(first_prompt.replace(values[0], value))) for value in values]
    resolve = {"Hires upscaler": _upscaler, "[ControlNet] Model": _controlnet, "VAE": _vae}.get(str(label))
    return list(map(resolve, values)) if resolve else []


def lora_entry(name: str) -> Any:
    """The web UI's, by a name or an alias, as it looks one up itself."""
    networks = sys.modules.get("networks")
    is_ambiguous = name.lower() in getattr(networks, "forbidden_network_aliases", ())
    return getattr(networks, "available_networks" if is_ambiguous else "available_network_aliases", {}).get(name)


def is_built_already(add_on: AddOn) -> bool:
    """Neo keeps a few ControlNets, and still opens the file for each image. It then looks only at the shapes."""
    kept = getattr(getattr(sys.modules.get(FORKS_CONTROLNETS), "_CONTROL_MODEL_CACHE", None), "cache", ())
    return add_on.role == CONTROLNET and add_on.path in [usual_path(Path(os.path.abspath(name))) for name in list(kept)]


def add_on_at(role: str, filename: Any) -> AddOn:
    return AddOn(role, verified_usual_path(os.path.abspath(filename)))


def _tags(request: Any, prompt: Any) -> list[str]:
    styles = getattr(getattr(shared, "prompt_styles", None), "styles", {})
    chosen = [styles[name].prompt for name in getattr(request, "styles", None) or () if name in styles]
    texts = [*(prompt if isinstance(prompt, list) else [prompt]), *chosen]
    return [tag for text in texts if isinstance(text, str) for tag in _LORA_TAG.findall(text)]


def _loras(tags: Iterable[str]) -> list[AddOn]:
    entries = (lora_entry(tag.partition(":")[0]) for tag in tags)
    return [add_on_at(LORA, entry.filename) for entry in entries if entry is not None]


def _controlnets(script_args: Iterable[Any]) -> Iterator[AddOn]:
    for argument in script_args:
        unit = argument if isinstance(argument, dict) else getattr(argument, "__dict__", {})
        if "model" in unit and unit.get("enabled", True) is True:
            yield from _controlnet(unit["model"])


def _controlnet(name: Any) -> list[AddOn]:
    if not isinstance(name, str) or name == "None":
        return []
    lists = (getattr(sys.modules.get(module), table, {}) for module, table in _CONTROLNET_LISTS.items())
    found = (path for each in lists for title, path in each.items() if name in (title, title.rpartition(" [")[0]))
    return [add_on_at(CONTROLNET, path) for path in found if path][:1]


def _upscaler(name: Any) -> list[AddOn]:
    chosen = (each for each in getattr(shared, "sd_upscalers", ()) if each.name == name)
    paths = (getattr(each, "local_data_path", None) or each.data_path for each in chosen)  # The latter may be a URL.
    return [add_on_at(UPSCALER, path) for path in paths if path and "://" not in str(path)][:1]


def _vae(name: Any) -> list[AddOn]:
    path = getattr(sys.modules.get("modules.sd_vae"), "vae_dict", {}).get(name)
    return [add_on_at(VAE, path)] if path else []
