"""The host's own steps, in plain words, and the time of each extension's callback."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from modules import script_callbacks

from ...timing.recorder import Recorder
from ...timing.report import BUILD, EXTENSION, HASH, HOST
from ..patches import Function, Wrapper

_PLAIN_WORDS = {
    "calculate hash": "Look up the hash",
    "load weights from disk": "Open the file with the web UI's own reader",
    "send model to cpu": "Set the previous model aside",
    "send model to device": "Bring back a model that the web UI kept",
    "send model to trash": "Discard the previous model",
    "unload existing model": "Discard the previous model",
    "find config": "Identify the architecture",
    "load config": "Build an empty model",
    "create model": "Build an empty model",
    "apply weights to model": "Finish the weights and reset LoRAs",
    "apply channels_last": "Apply channels-last",
    "apply float()": "Apply the precision settings",
    "apply half()": "Apply the precision settings",
    "apply dtype to VAE": "Apply the precision settings",
    "apply fp8": "Convert to fp8",
    "load VAE": "Load the external VAE",
    "load weights from state dict": "Finish the weights and reset LoRAs",
    "move model to device": "Move the rest to the device",
    "hijack": "Attach the web UI's optimisations",
    "load textual inversion embeddings": "Load the embeddings",
    "script callbacks": "Run the extensions' callbacks",
    "scripts callbacks": "Run the extensions' callbacks",
    "calculate empty prompt": "Encode the empty prompt",
    "cache state dict": "Discard the previous model",
    "memory cleanup": "Discard the previous model",
    "forge model load": "Put the model together",
    "forge solving config": "Identify the architecture",
    "forge instantiate config": "Build an empty model",
    "forge load real models": "Build the layers and tokenizers",
    "forge set components": "Put the model together",
    "forge finalize": "Put the model together",
    "load state dict": "Build the layers and tokenizers",
    "detect model type": "Build the layers and tokenizers",
    "process clip state dict": "Build the layers and tokenizers",
    "load clip weights": "Build the layers and tokenizers",
    "model compilation complete": "Compile the model",
    "apply text encoder": "Apply the text encoder setting",
}
_KINDS = {
    "Look up the hash": HASH,
    "Run the extensions' callbacks": EXTENSION,
    "Discard the previous model": BUILD,
    "Build an empty model": BUILD,
    "Build the layers and tokenizers": BUILD,
    "Put the model together": BUILD,
    "Load the embeddings": BUILD,
}


class HostTimer(threading.local):
    """Ends a phase of this thread's load at each of the host's steps, and after each `on_model_loaded` callback."""

    _recorder: Recorder | None = None

    def wrappers(self) -> Iterator[Wrapper]:
        if hasattr(script_callbacks, "ordered_callbacks"):
            yield script_callbacks, "ordered_callbacks", self._ordered_callbacks

    @contextmanager
    def timing(self, recorder: Recorder) -> Iterator[None]:
        self._recorder = recorder
        try:
            yield
        finally:
            self._recorder = None

    def record_step(self, original: Function, host_timer: Any, category: str, *args: Any, **kwargs: Any) -> Any:
        if self._recorder is not None:
            name = _PLAIN_WORDS.get(category, category)
            if self._recorder.reuses_model and _KINDS.get(name) == BUILD:
                name = "Run the web UI's own steps"
            self._recorder.mark(name, kind=_KINDS.get(name, HOST))
        return original(host_timer, category, *args, **kwargs)

    def _ordered_callbacks(self, original: Function, category: str, *args: Any, **kwargs: Any) -> Any:
        """The host times them all as one step, which would not name the slow one."""
        callbacks = original(category, *args, **kwargs)
        return _timed(callbacks, self._recorder) if self._recorder and category == "model_loaded" else callbacks


def extension_of(script_file: str) -> str | None:
    owners = [name for parent, name in pairwise(PurePath(script_file).parts) if parent.startswith("extensions")]
    return owners[-1] if owners else None


def _timed(callbacks: list[Any], recorder: Recorder) -> Iterator[Any]:
    recorder.mark("Put the model to use", kind=HOST)
    for callback in callbacks:
        yield callback
        if owner := extension_of(str(getattr(callback, "script", ""))):
            recorder.mark(f"Run the callback of {owner}", kind=EXTENSION)
        else:
            recorder.mark("Run the web UI's own callbacks", kind=HOST)
