"""reForge casts a new text encoder before it has any values, which takes longer than loading it."""

import ast
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from ...common.units import MIB
from ..patches import Function, wrapped
from ..webui.seams import definitions

_MODULE = "ldm_patched.modules.sd1_clip"
_LARGE_BYTES = 1 * MIB  # Smaller parameters, such as those of norms, may have values.


def skipping_blank_casts() -> AbstractContextManager[None]:
    """Around a build."""

    def cast(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.dtype) and not kwargs:
            for weight in module.parameters():
                if weight.is_floating_point() and weight.numel() * weight.element_size() >= _LARGE_BYTES:
                    weight.data = torch.empty_like(weight, dtype=args[0])
        return original(module, *args, **kwargs)

    def construct(original: Function, *args: Any, **kwargs: Any) -> Any:
        with wrapped(nn.Module, "to", cast):
            return original(*args, **kwargs)

    is_known = _MODULE in sys.modules and _leaves_weights_blank()
    return wrapped(sys.modules[_MODULE].SDClipModel, "__init__", construct) if is_known else nullcontext()


@cache
def _leaves_weights_blank() -> bool:
    constructor = definitions(_MODULE).get("SDClipModel.__init__")
    source = ast.unparse(constructor) if constructor else ""
    return "no_init_weights()" in source and "from_pretrained" not in source and "load_" not in source
