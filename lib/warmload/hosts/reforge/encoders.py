"""reForge's separate text encoders.

It lists every checkpoint as one, and by default picks the one named like the checkpoint. So it
usually opens the same file a second time, and takes the text encoder from there.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from modules import shared
from torch import Tensor

from ...formats.contents import TEXT_ENCODER, part_of
from ..forks.files import ModelFile
from ..forks.switch import ForkSwitch
from ..patches import Function, wrapped

_MODULE = "modules.sd_text_encoder"
_FLAG = "_separate_te_loaded"


def chosen_option(info: Any) -> Any:
    setting = _setting()
    for option in _options():
        if option.model_name == info.model_name if setting == "Automatic" else option.label == setting:
            return option
    return None


def has_fallback(info: Any) -> bool:
    """For a checkpoint without a text encoder or a namesake, the host takes the first that it lists."""
    return _setting() == "Automatic" and bool(_options()) and chosen_option(info) is None


def filename_for(info: Any) -> str | None:
    """The file that the text encoder comes from. None if another extension supplies it."""
    option = chosen_option(info)
    if option is None:
        return str(info.filename)
    filename = getattr(getattr(option, "te_info", None), "filename", None)
    is_own = filename is not None and _same_path(filename, info.filename)
    return str(info.filename) if is_own else filename


def among_blanks(file: ModelFile, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The host looks at the shapes of the rest, to tell the architecture."""
    stored = file.load.header.tensors
    blanks = {name: tensor.empty("meta") for name, tensor in stored.items() if part_of(name) != TEXT_ENCODER}
    return blanks | {name: tensor for name, tensor in tensors.items() if part_of(name) == TEXT_ENCODER}


@contextmanager
def supplying(switch: ForkSwitch, state_dict: Mapping[str, Tensor]) -> Iterator[None]:
    """Call it before the host consumes the checkpoint's `state_dict`."""
    filename = filename_for(switch.info)
    own = among_blanks(switch.checkpoint, state_dict) if filename == switch.info.filename else None

    def load_torch_file(original: Function, ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        host_reader = partial(original, ckpt, *args, **kwargs)
        file = switch.files.get(filename or "")
        is_expected = not args and kwargs == {"return_metadata": True} and file and _same_path(ckpt, file.identity.path)
        if not is_expected or file is None:
            return host_reader()
        tensors = own or switch.build.tensors_for(file, host_reader)
        if isinstance(tensors, tuple):
            return tensors
        return among_blanks(file, tensors), dict(file.load.header.metadata) or None

    with wrapped(sys.modules["ldm_patched.modules.utils"], "load_torch_file", load_torch_file):
        yield


def record_in_use(model: Any, info: Any) -> None:
    """As the host does when it builds. It would otherwise unload the running encoder as the previous one."""
    encoders: Any = sys.modules.get(_MODULE)
    if encoders is None:
        return
    option = chosen_option(info)
    encoder = option and option.create_text_encoder()
    vars(model).pop(_FLAG, None)
    if encoder is not None:
        encoder.option, encoder.clip_model = option, model.forge_objects.clip
        setattr(model, _FLAG, True)
    encoders.current_text_encoder_option, encoders.current_text_encoder = option, encoder


def _setting() -> str:
    return getattr(shared.opts, "sd_text_encoder", "Automatic")


def _options() -> list[Any]:
    return getattr(sys.modules.get(_MODULE), "text_encoder_options", [])


def _same_path(first: Any, second: Any) -> bool:
    return bool(os.path.normcase(os.path.abspath(first)) == os.path.normcase(os.path.abspath(second)))
