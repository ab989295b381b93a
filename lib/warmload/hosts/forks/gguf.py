"""What a host's reader makes of a GGUF file's tensors. Versions differ in that, so the reader itself is asked."""

import copy
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...formats.gguf import read_gguf_metadata
from ...formats.header import GgufTensor
from ...system.identity import FileIdentity
from ..patches import Function, wrapped

_READERS_MODULE = "backend.utils"
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_NAME = "tensor"
_NUMPY_TYPES = {"F16": "float16", "F32": "float32", "F64": "float64", "I8": "int8", "I16": "int16", "I32": "int32"}


@dataclass(frozen=True)
class GgufForm:
    """How the host holds a tensor: its bytes in a parameter like `wrapper`, or the values that `convert` gives."""

    stored: GgufTensor
    shape: torch.Size  # In values.
    storage_shape: torch.Size
    dtype: torch.dtype
    wrapper: Any
    convert: Callable[[Tensor], Tensor]  # From the bytes in RAM. It does the wrapping too, if there is a wrapper.

    @property
    def signature(self) -> object:
        return self.stored, self.dtype, self.wrapper is None

    @property
    def is_verbatim(self) -> bool:
        """Whether its values are the stored elements."""
        return self.wrapper is not None and self.dtype.is_floating_point

    def wrap(self, raw: Tensor) -> Tensor:
        """Unlike the host's reader, it takes bytes on any device."""
        parameter: Any = self.wrapper.copy_with_data(raw.view(-1).view(self.dtype).view(self.storage_shape))
        parameter.real_shape = self.shape
        wrapped_bytes: Tensor = parameter
        return wrapped_bytes

    def dequantised(self) -> "GgufForm":
        """The same after `dequantize_as_pytorch_parameter`, which the hosts call on a text encoder's embeddings."""
        dtype = self.wrapper.copy_with_data(self.wrapper.data.clone()).dequantize_as_pytorch_parameter().dtype

        def convert(raw: Tensor) -> Tensor:
            parameter: Any = self.convert(raw)
            values: Tensor = parameter.dequantize_as_pytorch_parameter()
            return values

        return GgufForm(self.stored, self.shape, self.shape, dtype, None, convert)


@contextmanager
def adopting_bytes(forms: Iterable[GgufForm | None]) -> Iterator[None]:
    """Forge's parameter copies its bytes whenever it is wrapped or asked to move, even to where it lies."""

    def adopt(original: Function, parameter: Tensor, data: Tensor) -> Tensor:
        new: Tensor = original(parameter, data.new_empty(0))
        new.data = data
        return new

    with ExitStack() as stack:
        for kind in {type(form.wrapper) for form in forms if form is not None and form.wrapper is not None}:
            stack.enter_context(wrapped(kind, "copy_with_data", adopt))
        yield


class GgufForms:
    """Learns each kind of tensor from what the host's reader makes of one block of zeros."""

    def __init__(self) -> None:
        self._examples: dict[tuple[int, ...], tuple[GgufTensor, Any]] = {}

    def of(self, stored: GgufTensor, raw: Tensor) -> GgufForm:
        """`raw` has the shape and dtype of the bytes."""
        kind = (stored.type, len(stored.shape), len(stored.original_shape or ()))
        if kind not in self._examples:
            self._examples[kind] = _example_for(stored)
        small, example = self._examples[kind]
        is_reshaped = stored.original_shape is not None and example.shape == small.original_shape
        shape, convert = torch.Size((is_reshaped and stored.original_shape) or stored.shape), partial(_read, stored)
        if not hasattr(example, "gguf_cls"):
            return GgufForm(stored, shape, shape, example.dtype, None, convert)
        if example.baked or example.numel() * example.element_size() != _nbytes(small):
            raise NotImplementedError("the web UI's reader repacks GGUF tensors")
        row = raw.shape[-1] * raw.element_size() // example.element_size()
        storage_shape = shape if example.size() == example.shape else torch.Size((*raw.shape[:-1], row))
        return GgufForm(stored, shape, storage_shape, example.dtype, example, convert)


class _MetadataReader:
    """Stands in for the package's reader, on a file without tensors. The real file is read only on request."""

    tensors = ()

    def __init__(self, file: FileIdentity) -> None:
        self._file = file

    @property
    def fields(self) -> dict[str, SimpleNamespace]:
        values = read_gguf_metadata(self._file)
        return {key: SimpleNamespace(contents=partial(_contents, value)) for key, value in values.items()}


def gguf_metadata(file: FileIdentity) -> Any:
    """What the host's reader gives beside the tensors. Neo chooses by it how to convert a text encoder."""
    return _run_reader(_MetadataReader(file), return_metadata=True)[1]


def _contents(value: object) -> object:
    if value is None:
        raise NotImplementedError("the web UI's reader wants a GGUF file's vocabulary")
    return copy.deepcopy(value)


def _package() -> Any:
    """The host's own copy of gguf."""
    return sys.modules[_READERS_MODULE].gguf


def _block(stored: GgufTensor) -> tuple[int, int]:
    """Its values and bytes."""
    block: tuple[int, int] = _package().GGML_QUANT_SIZES[_package().GGMLQuantizationType(stored.type)]
    return block


def _nbytes(stored: GgufTensor) -> int:
    values, nbytes = _block(stored)
    return math.prod(stored.shape) // values * nbytes


def _example_for(stored: GgufTensor) -> tuple[GgufTensor, Any]:
    count = 2 * _block(stored)[0]
    original_shape = stored.original_shape and (count, *[1] * (len(stored.original_shape) - 1))
    small = GgufTensor(stored.type, (*[1] * (len(stored.shape) - 1), count), original_shape)
    return small, _read(small, torch.zeros(_nbytes(small), dtype=torch.uint8))


def _read(stored: GgufTensor, raw: Tensor) -> Tensor:
    """Runs the host's reader as if a file had just this tensor."""
    gguf = _package()
    kind = gguf.GGMLQuantizationType(stored.type)
    rows = raw.view(-1).view(torch.uint8).view(*stored.shape[:-1], -1).numpy()
    table_row = SimpleNamespace(
        name=_NAME,
        tensor_type=kind,
        shape=torch.tensor(stored.shape[::-1]).numpy(),
        data=rows.view(_NUMPY_TYPES.get(kind.name, "uint8")),
    )
    fields = {}
    if (shape := stored.original_shape) is not None:
        types = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]
        fields[_ORIGINAL_SHAPE + _NAME] = SimpleNamespace(
            types=types, parts=[[n] for n in shape], data=range(len(shape))
        )
    tensor: Tensor = _run_reader(SimpleNamespace(tensors=[table_row], fields=fields, get_field=fields.get))[_NAME]
    return tensor


def _run_reader(opened: object, **options: bool) -> Any:
    """The host's, which gets `opened` from the package."""
    with wrapped(_package(), "GGUFReader", lambda *args, **kwargs: opened):
        return sys.modules[_READERS_MODULE].load_torch_file("one tensor.gguf", **options)
