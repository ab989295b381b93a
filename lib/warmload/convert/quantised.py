"""Finding the tensors of quantised layers. Formats name their scales freely, so the packed weight gives them away."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from ..common.errors import CheckpointError
from ..formats.bounded_json import BeyondLimitsError, parse_json
from ..formats.contents import UNET_PREFIX
from ..formats.dtypes import is_castable
from .source import SourceModel, SourceTensor, is_about_quantisation

_MARKER = "scaled_fp8"  # Its dtype tells ComfyUI and Neo which kind of fp8 the weights have.
_SCALE = re.compile(r"scale_(weight|input)|(weight|input)_scale|absmax")  # These also occur beside a wide weight.
_NOT_WEIGHTS = ("position_ids", "spiece_model", "tekken_model")  # Indices, and tokenizers stored as bytes.


def quantised_tensors(source: SourceModel) -> set[str]:
    """All that belongs to a quantised layer. In doubt a tensor is counted in, which only costs room."""
    tensors, descriptions = source.tensors, list(_descriptions(source.metadata))
    markers = {name for name in tensors if name.endswith(_MARKER)}
    fp8 = {name for name, tensor in tensors.items() if is_castable(tensor.dtype) and tensor.dtype.itemsize == 1}
    fp8 -= markers
    layers = {_layer_of(name) for name, tensor in tensors.items() if _is_packed(name, tensor) or _SCALE.search(name)}
    for described in (each["layers"] for each in descriptions if isinstance(each.get("layers"), dict)):
        layers.update(prefix + layer for layer in described for prefix in ("", UNET_PREFIX))
    # Without any sign of a scale, fp8 values are the weights themselves, and can be cast.
    if not (layers or markers or any(map(is_about_quantisation, source.metadata)) or _has_companions(fp8, tensors)):
        return set()
    layers.update(_layer_of(name) for name in fp8 if len(tensors[name].shape) > 1)
    found = fp8 | markers | {name for name in tensors if not layers.isdisjoint(_layers_around(name))}
    if descriptions and not found:
        raise CheckpointError(
            f"{source.file.path.name} is quantised by its metadata, but does not show in which layers, "
            "so it cannot be cast. Use it as it is, or convert it without --dtype."
        )
    return found


def _descriptions(metadata: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    for key in filter(is_about_quantisation, metadata):
        with suppress(ValueError, BeyondLimitsError):
            if isinstance(description := parse_json(metadata[key].encode()), dict) and description:
                yield description


def _is_packed(name: str, tensor: SourceTensor) -> bool:
    if (
        is_castable(tensor.dtype)
        or tensor.dtype.is_complex
        or tensor.dtype == torch.bool
        or name.endswith(_NOT_WEIGHTS)
    ):
        return False
    is_matrix = len(tensor.shape) > 1 and tensor.dtype != torch.int64  # That is torch's type for indices.
    return tensor.dtype.itemsize == 1 or is_matrix or "weight" in name.rpartition(".")[2]


def _has_companions(fp8: set[str], tensors: Mapping[str, SourceTensor]) -> bool:
    """Whether the layer of an fp8 matrix also holds something of another dtype, its bias aside."""
    dtypes = {_layer_of(name): tensors[name].dtype for name in fp8 if len(tensors[name].shape) > 1}
    return any(
        dtypes.get(layer, tensor.dtype) != tensor.dtype
        for name, tensor in tensors.items()
        if not name.endswith(("bias", ".weight"))
        for layer in _layers_around(name)
    )


def _layer_of(name: str) -> str:
    """Some formats put a weight's parts below it, as in `layer.weight.absmax`."""
    if "." not in name:
        return "" if "weight" in name else name
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def _layers_around(name: str) -> list[str]:
    """A name without dots is in the top layer, and `w_scale` goes with `w`."""
    separator, top = (r"\.", []) if "." in name else ("_", [""])
    return [*top, *(name[: match.start()] for match in re.finditer(separator, name)), name]
