"""Timing the uploads that a fork's memory manager makes after the load, when each part is first used."""

import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...timing.log import LoadLog
from ...timing.recorder import Recorder
from ...timing.report import HOST
from ..patches import Function
from ..webui.structure import all_parameters, bytes_by_device

_LISTED_SECONDS = 0.05  # Each addition saves the history again, beside the image that the user is waiting for.


class Uploads:
    """Adds the first upload of each part of a model to the record of its load."""

    def __init__(self, log: LoadLog, before_first_use: Callable[[Any], None]) -> None:
        self._log = log
        self._before_first_use = before_first_use
        self._awaited: WeakKeyDictionary[nn.Module, tuple[Recorder, str]] = WeakKeyDictionary()

    def expect(self, model: Any, recorder: Recorder) -> None:
        self._awaited.clear()
        for part, patcher in patchers_of(model).items():
            self._awaited[patcher.model] = (recorder, part)

    def load_models_gpu(self, original: Function, models: Any, *args: Any, **kwargs: Any) -> Any:
        patchers = [patcher for patcher in models if isinstance(getattr(patcher, "model", None), nn.Module)]
        patchers = [patcher for patcher in patchers if patcher.model in self._awaited]
        if not patchers:
            return original(models, *args, **kwargs)
        recorders, parts = zip(*(self._awaited.pop(patcher.model) for patcher in patchers), strict=True)
        recorder: Recorder = recorders[0]
        for patcher in patchers:
            self._before_first_use(patcher)
        in_ram, began = _bytes_in_ram(patchers), time.perf_counter()
        result = original(models, *args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds, moved = time.perf_counter() - began, in_ram and max(0, in_ram - _bytes_in_ram(patchers))
        has_loras = any(
            getattr(patcher, "lora_patches", None) or getattr(patcher, "patches", None) for patcher in patchers
        )
        name = f"{'Upload' if moved else 'Prepare'} the {' and '.join(parts)}{', with LoRAs' * has_loras}"
        if self._log.running is recorder:
            recorder.mark(name, moved, kind=HOST)
        elif moved or has_loras or seconds >= _LISTED_SECONDS:
            self._log.amend(
                recorder.started_at, lambda report: report.followed_by(f"{name} at first use", seconds, moved, HOST)
            )
        return result


def patchers_of(model: Any) -> dict[str, Any]:
    objects = getattr(model, "forge_objects_original", None)
    patchers = {
        "diffusion model": getattr(objects, "unet", None),
        "text encoder": getattr(getattr(objects, "clip", None), "patcher", None),
        "VAE": getattr(getattr(objects, "vae", None), "patcher", None),
    }
    return {part: patcher for part, patcher in patchers.items() if isinstance(getattr(patcher, "model", 0), nn.Module)}


def weights_of(model: Any) -> Iterator[Tensor]:
    return (weight for patcher in patchers_of(model).values() for weight in all_parameters(patcher.model))


def _bytes_in_ram(patchers: list[Any]) -> int:
    """Of the parts that run elsewhere."""
    return sum(bytes_by_device(each.model).get("cpu", 0) for each in patchers if each.load_device.type != "cpu")
