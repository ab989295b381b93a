"""Where Neo's copy of Forge's loader differs: it looks at more before it builds a model, and leaves more behind."""

import ast
import importlib
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from ..forks import blueprint as blueprints
from ..forks.design import main_dtypes
from ..forks.readers import explain_errors_of
from ..forks.switch import ForkSwitch
from ..patches import Function, Wrapper
from ..webui.adapter import Adapter
from ..webui.seams import definitions
from .fast_refiner import FastRefiner
from .loader import ForgeLoader, ForgeVariant
from .rehearsal import LOADER


def make_loader(adapter: Adapter) -> ForgeLoader:
    refiner = FastRefiner(adapter)
    variant = ForgeVariant(
        prepare=_explain_read_errors,
        deciding_dtypes=main_dtypes,
        arguments_set_by_parts=("ops",),
        reads_wan_vae=True,
        traits_of_path=_traits_of_path,
        overwrite=_overwrite,
        reuse_wrappers=lambda: [*_reuse_wrappers(), *refiner.wrappers()],
    )
    return ForgeLoader(adapter, variant)


def _explain_read_errors() -> None:
    """Neo's reader calls a file corrupt whatever went wrong, even when memory ran out."""
    explain_errors_of(getattr(sys.modules.get("backend.utils"), "load_torch_file", None))


def _traits_of_path(filename: str) -> dict[str, object]:
    words = {word for word in _telling_words() if word in filename.lower()}
    return {"kind of model that the file's name implies": words}


def _overwrite(switch: ForkSwitch) -> Any:
    from backend.args import dynamic_args

    end_image = getattr(switch.reused, "end_image", None)  # The host hands it on to a video's refiner.
    model = switch.overwrite()
    if end_image is not None:
        model.end_image = end_image
    _take_over_shift(model)
    if hasattr(dynamic_args, "reset"):
        dynamic_args.reset()
    return model


def _reuse_wrappers() -> Iterator[Wrapper]:
    yield importlib.import_module("modules.sd_vae"), "_load_vae_dict", _write_vae


def _write_vae(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A request's own VAE goes into the running model, which then no longer holds the chosen module's."""
    if isinstance(blueprint := blueprints.attached_to(model), blueprints.Blueprint):
        blueprint.parts["vae"].forget()
    return original(model, *args, **kwargs)


def _take_over_shift(model: Any) -> None:
    """A new Wan model starts with the shift that its predecessor was last given, once."""
    engine = vars(sys.modules[type(model).__module__])
    if (shift := engine.get("refiner_shift")) is not None:
        model.set_shift(shift)
        engine["refiner_shift"] = None


@cache
def _telling_words() -> set[str]:
    """Such as "kontext". They are read from the loader's source, where new ones keep appearing."""
    return {
        node.left.value.lower()
        for node in ast.walk(definitions(LOADER)["forge_loader"])
        if isinstance(node, ast.Compare) and isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
        if any(isinstance(name, ast.Name) and name.id == "sd" for name in ast.walk(node))
    }
