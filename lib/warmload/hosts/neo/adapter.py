"""Neo keeps Forge's seams, has ComfyUI's patcher, and looks at more before it builds a model."""

import ast
import importlib
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

from ..forge.adapter import ForgeAdapter, Parameters
from ..forge.rehearsal import LOADER
from ..forks import blueprint as blueprints
from ..forks.design import Design
from ..forks.placeholders import Placeholders
from ..forks.readers import explain_errors_of
from ..forks.switch import Switch
from ..patches import Function, Wrapper
from ..webui.seams import PRESENT, Seams, definitions

_VAE = "modules.sd_vae"


class NeoAdapter(ForgeAdapter):
    NAME = "Forge Neo"
    DROPDOWN = "#setting_sd_model_checkpoint"
    DROPDOWN_ACTS_ON_CHANGE = False
    REUSE_SEAMS: ClassVar[Seams] = {
        **ForgeAdapter.LOADER_SEAMS,
        "backend.args": {"dynamic_args": PRESENT},
        "backend.patcher.base": {"ModelPatcher.unpatch_model": "self, device_to, unpatch_weights"},
        _VAE: {"_load_vae_dict": "model, ..."},
    }

    def __init__(self) -> None:
        super().__init__()
        self.host.sorts_choices = True

    def _wrappers(self) -> Iterator[Wrapper]:
        # Neo's reader calls a file corrupt whatever went wrong, even when memory ran out.
        explain_errors_of(getattr(sys.modules.get("backend.utils"), "load_torch_file", None))
        return super()._wrappers()

    def _loader_wrappers(self) -> Iterator[Wrapper]:
        yield from super()._loader_wrappers()
        if self._no_reuse is None:
            yield importlib.import_module(_VAE), "_load_vae_dict", _write_vae

    def _rehearse(self, parameters: Parameters, switch: Switch, placeholders: Placeholders) -> Design:
        design = super()._rehearse(parameters, switch, placeholders)
        path = switch.info.filename.lower()
        design.traits["kind of model that the file's name implies"] = {
            word for word in _telling_words() if word in path
        }
        return design

    def _deciding_dtypes(self, design: Design) -> object:
        return design.main_dtypes()

    def _overwrite(self, switch: Switch) -> Any:
        from backend.args import dynamic_args

        end_image = getattr(switch.reused, "end_image", None)  # The host hands it on to a video's refiner.
        model = super()._overwrite(switch)
        if end_image is not None:
            model.end_image = end_image
        _take_over_shift(model)
        if hasattr(dynamic_args, "reset"):
            dynamic_args.reset()
        return model


def _write_vae(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A request's own VAE goes into the running model, which then no longer holds the chosen module's."""
    if isinstance(blueprint := blueprints.attached_to(model), blueprints.Blueprint):
        blueprint.sources.pop("vae", None)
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


ADAPTER = NeoAdapter()
