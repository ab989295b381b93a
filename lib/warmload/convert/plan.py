"""What the new file will hold."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..common.errors import CheckpointError, quoted
from ..formats.contents import CHECKPOINT, identify, used_names
from ..formats.dtypes import is_castable
from ..formats.header import StoredTensor, encode_header
from ..transfer.spans import pack
from .companions import draws_with_ema
from .quantised import quantised_tensors
from .source import SourceModel, SourceTensor

_EXACT_ENDINGS = ("position_ids", "inv_freq", ".sigmas")  # Rounding would move positions and noise levels.
_NAMED_TENSORS = 3


@dataclass(frozen=True)
class ConversionPlan:
    """The tensors that a conversion writes, each with its new dtype."""

    source: SourceModel
    dtypes: dict[str, torch.dtype]
    is_quantised: bool
    out_of_range: tuple[str, ...] = ()  # The tensors that are not cast after all. Only their values tell.

    @cached_property
    def layout(self) -> dict[str, StoredTensor]:
        """In the order of writing."""
        return pack((name, dtype, self.source.tensors[name].shape) for name, dtype in self.dtypes.items())

    @cached_property
    def header(self) -> bytes:
        return encode_header(self.layout.values(), self.source.metadata)

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.layout.values())

    @property
    def cast_tensors(self) -> int:
        return sum(dtype != self.source.tensors[name].dtype for name, dtype in self.dtypes.items())

    @property
    def dropped_tensors(self) -> int:
        return len(self.source.tensors) - len(self.dtypes)

    @property
    def notes(self) -> list[str]:
        """Why the file is larger than its precision suggests."""
        notes = []
        if self.is_quantised:
            notes.append("The quantised layers keep their precision.")
        if names := self.out_of_range:
            some = ", ".join(map(quoted, names[:_NAMED_TENSORS]))
            if len(names) > _NAMED_TENSORS:
                some += f" and {len(names) - _NAMED_TENSORS} more"
            notes.append(f"Tensors with values too large or too small for the new precision keep their own: {some}.")
        return notes

    def keeping(self, names: Collection[str]) -> "ConversionPlan":
        stored = {name: self.source.tensors[name].dtype for name in names}
        return replace(self, dtypes=self.dtypes | stored, out_of_range=(*self.out_of_range, *names))


def plan_conversion(
    source: SourceModel, dtype: torch.dtype | None = None, *, drop_ema: bool = False, only_to_shrink: bool = False
) -> ConversionPlan:
    """Chooses the tensors of the new file and their dtypes. It reads no weights."""
    if source.incomplete_because:
        raise CheckpointError(source.incomplete_because)
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    is_checkpoint = identify(shapes).kind == CHECKPOINT
    quantised = set() if dtype is None else quantised_tensors(source)

    def dtype_for(name: str, tensor: SourceTensor) -> torch.dtype:
        # Markers such as v_pred, and the noise schedule, which the web UIs keep in full precision.
        is_setting = 0 in tensor.shape or (is_checkpoint and ("." not in name or name.startswith("edm_")))
        must_stay = is_setting or name in quantised or name.endswith(_EXACT_ENDINGS)
        if dtype is None or not is_castable(tensor.dtype) or must_stay:
            return tensor.dtype
        return tensor.dtype if only_to_shrink and tensor.dtype.itemsize <= dtype.itemsize else dtype

    names = used_names(shapes) if drop_ema else list(shapes)
    if len(names) < len(shapes) and draws_with_ema(path := source.file.path):
        raise CheckpointError(f"{path.name} draws with its EMA weights, as its .yaml says. Leave out --drop-ema.")
    return ConversionPlan(source, {name: dtype_for(name, source.tensors[name]) for name in names}, bool(quantised))
