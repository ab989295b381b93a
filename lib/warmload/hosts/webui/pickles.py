"""Checkpoints that are pickles, which only the host's own reader opens."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...checkpoint.errors import CheckpointError


def read_pickle(name: str, host_reader: Callable[[], Mapping[str, Any]]) -> dict[str, Tensor]:
    try:
        return {key: value for key, value in host_reader().items() if isinstance(value, Tensor)}
    except MemoryError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{name} was refused by the web UI's reader: it is damaged, unsafe or not a checkpoint. "
            "The console has the details. Download it again, as safetensors if you can."
        ) from error
