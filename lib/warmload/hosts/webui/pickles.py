"""Checkpoints that are pickles, which only the host's own reader opens."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...common.errors import CheckpointError, is_out_of_memory
from ...formats.weight_file import PICKLE
from ...system.identity import FileIdentity


def read_pickle(path: Path, host_reader: Callable[[], Mapping[str, Any]]) -> dict[str, Tensor]:
    PICKLE.read_header(FileIdentity.of(path))
    try:
        return {key: value for key, value in host_reader().items() if isinstance(value, Tensor)}
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(
            f"{path.name} was refused by the web UI's reader: it is damaged, unsafe or not a checkpoint. "
            "The console has the details. Download it again, as safetensors if you can."
        ) from error
