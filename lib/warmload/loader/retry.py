"""What a load does when memory runs out: give back all that we hold, and try once more."""

import gc
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from ..common.errors import is_out_of_memory
from ..store.ram import RamStore
from ..transfer.buffers import free_idle_buffers

Result = TypeVar("Result")


def retrying_with_room(attempt: Callable[[], Result], cache: RamStore | None) -> Result:
    try:
        return attempt()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        release_frames(error)
    if cache is None:
        _give_back_memory()
        return attempt()
    with cache.suspended():
        _give_back_memory()
        return attempt()


def release_frames(error: BaseException | None) -> None:
    """The tracebacks hold the failed load's tensors."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _give_back_memory() -> None:
    free_idle_buffers()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
