"""The small files beside a checkpoint that shape its images. A converted one needs them under its own name."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..common.errors import CheckpointError, explaining_os_errors
from ..system.files import write_all
from .output import new_file

_VAE_ENDINGS = (".vae.ckpt", ".vae.pt", ".vae.safetensors")

FindVae = Callable[[Path], str | None]  # Names the VAE that a web UI pairs with a checkpoint by their names.


def vae_beside(checkpoint: Path) -> str | None:
    candidates = (checkpoint.with_suffix(ending) for ending in _VAE_ENDINGS)
    return next((vae.name for vae in candidates if os.path.isfile(vae)), None)


def draws_with_ema(checkpoint: Path) -> bool:
    """A1111 does, if the config asks for it."""
    return re.search(rb"(?im)^[^#\n]*\buse_ema: *(true|yes|on)\b", _config(checkpoint) or b"") is not None


def companion_in_the_way(source: Path, output: Path, find_vae: FindVae) -> str | None:
    """The name of a file that would give the output another config or VAE than the source has."""
    config, card = output.with_suffix(".yaml"), output.with_suffix(".json")
    if os.path.lexists(config) and (not os.path.isfile(config) or _config(output) != _config(source)):
        return config.name
    wanted = _modules(source, find_vae)
    if _modules(output, find_vae) == wanted:
        return None
    if os.path.lexists(card):
        return card.name
    return None if "vae" in wanted else find_vae(output)


def require_free_companions(source: Path, output: Path, find_vae: FindVae) -> None:
    if name := companion_in_the_way(source, output, find_vae):
        raise CheckpointError(
            f"{name} would give {output.name} another config or VAE than {source.name} has. "
            "Choose another name for the new file, or move that one away."
        )


def write_companions(source: Path, output: Path, find_vae: FindVae) -> None:
    """An interrupted run may have written them already."""
    require_free_companions(source, output, find_vae)
    if (config := _config(source)) is not None and _config(output) is None:
        _write_new(output.with_suffix(".yaml"), config)
    # The rest of the source's card may describe the source's bytes.
    if (modules := _modules(source, find_vae)) != _modules(output, find_vae):
        _write_new(output.with_suffix(".json"), json.dumps(modules).encode())


def _config(checkpoint: Path) -> bytes | None:
    """A web UI takes the prediction type from it."""
    with explaining_os_errors(path := checkpoint.with_suffix(".yaml")):
        return path.read_bytes() if os.path.isfile(path) else None


def _modules(checkpoint: Path, find_vae: FindVae) -> dict[str, object]:
    preferred = _preferences(checkpoint)
    if "vae" not in preferred and (vae := find_vae(checkpoint)):
        preferred["vae"] = vae
    return preferred


def _preferences(checkpoint: Path) -> dict[str, object]:
    """A card's `vae`, and `vae_te`, which is Forge's list of a VAE and text encoders."""
    with explaining_os_errors(path := checkpoint.with_suffix(".json")):
        text = path.read_bytes() if os.path.isfile(path) else b"{}"
    with suppress(ValueError, AttributeError, RecursionError):  # The web UI passes over a damaged card too.
        card = json.loads(text.decode())
        return {key: card[key] for key in ("vae", "vae_te") if card.get(key) not in (None, "", "Automatic")}
    return {}


def _write_new(path: Path, text: bytes) -> None:
    with new_file(path) as file:
        write_all(file, memoryview(text))
