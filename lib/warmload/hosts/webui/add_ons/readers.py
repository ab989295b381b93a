"""Serving add-ons to the readers that every web UI and extension ends in: `safe_open` and `torch.load`."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import safetensors
import safetensors.torch
import torch
from modules import cache, hashes, sd_models, shared
from torch import Tensor

from ....common.errors import CheckpointError, is_out_of_memory
from ....formats.foreign import is_safetensors
from ....formats.header import Header
from ....formats.nested import is_just_tensors, nested, tensors_in
from ....formats.weight_file import PICKLE, SAFETENSORS, format_for
from ....loader.stage_job import SLOW_SPEED
from ....manager.add_ons.reader import HostMap
from ....manager.manager import Manager
from ....manager.roles import CONTROLNET, LORA, UPSCALER, AddOn
from ....system.links import Links
from ....timing.log import explain
from ....timing.recorder import Progress, Recorder
from ....timing.report import READ
from ....timing.timeline import FileRead
from ...patches import Function, Patches
from .. import settings
from ..jobs import Jobs
from . import random_weights
from .folders import folders_of, role_of
from .requests import add_on_at
from .safe_open import SafeOpen

_LORAS = "lora/"  # How the web UI's names for their hashes begin.
_TORCH = ("pt", "torch", "pytorch")
_OWN_TORCH_LOADS = ("scripts.utils", "lib_controlnet.utils")  # sd-webui-controlnet and its heir import torch's own.


class AddOnReaders:
    """They are wrapped only while a job or a reader of the web UI's own runs, and serve only its thread."""

    def __init__(self, manager: Manager, jobs: Jobs, is_in_switch: Callable[[], bool]) -> None:
        self.is_adopted: Callable[[Header], bool] = lambda header: False  # As the weights of a model.
        self.of_controlnets: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # The private tensors, by id.
        self._manager = manager
        self._jobs = jobs
        self._reader = manager.add_on_reader
        self._service = manager.service
        self._is_in_switch = is_in_switch
        self._patches = Patches()
        self._lock = threading.Lock()
        self._scopes: dict[int, list[str | None]] = {}  # By thread. Each has a role, or leaves it to the file's folder.

    @contextmanager
    def serving(self, role: str | None = None) -> Iterator[None]:
        if not settings.is_enabled():
            yield
            return
        thread = threading.get_ident()
        with self._lock:
            if not self._scopes:
                self._wrap()
            self._scopes.setdefault(thread, []).append(role)
        try:
            yield
        finally:
            with self._lock:
                self._scopes[thread].pop()
                self._scopes = {other: roles for other, roles in self._scopes.items() if roles}
                if not self._scopes:
                    self._patches.undo()
            if self._service.jobs.running is None and not self._scopes:
                self._manager.demand.end_job(None)

    def load_upscaler(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self.serving(UPSCALER):
            return original(*args, **kwargs)

    def read_state_dict(self, original: Function, checkpoint_file: str, *args: Any, **kwargs: Any) -> Any:
        """With mapping switched off in Settings, A1111 and reForge read the bytes by themselves."""
        reads_bytes = shared.opts.data.get("disable_mmap_load_safetensors") and shared.weight_load_location == "cpu"
        add_on = self._add_on_at(checkpoint_file, SAFETENSORS) if reads_bytes else None
        if add_on is None or (tensors := self._tensors(add_on)) is None:
            return original(checkpoint_file, *args, **kwargs)
        return sd_models.get_state_dict_from_checkpoint(tensors)

    def sha256(self, original: Function, filename: str, title: str, use_addnet_hash: bool = False) -> Any:
        is_own_kind = title.startswith(_LORAS) and use_addnet_hash == is_safetensors(str(filename))  # Others ask too.
        is_ours = is_own_kind and threading.get_ident() in self._scopes and not shared.cmd_opts.no_hashing
        if is_ours and not hashes.sha256_from_cache(filename, title, use_addnet_hash):
            add_on, modified = add_on_at(LORA, filename), os.path.getmtime(filename)
            with suppress(CheckpointError), self._recording(add_on) as recorder:  # Opening it will say why.
                if digest := self._reader.hash_of(add_on, recorder):
                    section = cache.cache("hashes-addnet" if use_addnet_hash else "hashes")
                    section[title] = {"mtime": modified, "sha256": digest}
                    cache.dump_cache()
        return original(filename, title, use_addnet_hash)

    def _wrap(self) -> None:
        for owner in safetensors, safetensors.torch:
            self._patches.wrap(owner, "safe_open", self._safe_open)
        self._patches.wrap(torch, "load", self._torch_load)
        for name in _OWN_TORCH_LOADS:
            if hasattr(module := sys.modules.get(name), "unsafe_torch_load"):
                self._patches.wrap(module, "unsafe_torch_load", self._torch_load)
        for wrapper in random_weights.wrappers(lambda: self._jobs.request):
            self._patches.wrap(*wrapper)

    def _add_on_at(self, filename: object, file_format: object) -> AddOn | None:
        if not (scopes := self._scopes.get(threading.get_ident())) or not isinstance(filename, str | os.PathLike):
            return None
        add_on = add_on_at(scopes[-1] or "", filename)
        role = add_on.role or (None if self._is_in_switch() else role_of(add_on.path))
        return add_on._replace(role=role) if role and format_for(add_on.path) is file_format else None

    def _safe_open(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("filename", "framework", "device"), args, strict=False)) | kwargs
        add_on = self._add_on_at(given.get("filename"), SAFETENSORS)
        if add_on is None or given.get("framework") not in _TORCH or self._manager.host.has_built(add_on):
            return original(*args, **kwargs)
        with self._telling_problems(add_on), self._service.jobs.span(f"Read {add_on.title}", READ):
            header = self._reader.header(add_on)
        host_open = partial(original, *args, **kwargs)
        return SafeOpen(header, partial(self._tensors, add_on), host_open, given.get("device") or "cpu")

    def _tensors(self, add_on: AddOn, host_map: HostMap | None = None) -> dict[str, Tensor] | None:
        with self._telling_problems(add_on), self._recording(add_on) as recorder:
            try:
                tensors = self._reader.tensors(add_on, recorder, self.is_adopted, host_map)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return None  # A mapping needs less.
        self._reader.keep_afterwards(add_on)
        if tensors is not None:
            self._manager.demand.note_handed_out(add_on, tensors.values())
            self._note_private(add_on, tensors)
        return tensors

    def _note_private(self, add_on: AddOn, tensors: dict[str, Tensor]) -> None:
        if add_on.role == CONTROLNET:
            self.of_controlnets.update({id(tensor): tensor for tensor in tensors.values()})

    def _torch_load(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        def read(place: Any) -> Any:
            return original(*args, **kwargs | {"map_location": place})

        map_location = kwargs.get("map_location")
        if len(args) != 1 or (add_on := self._add_on_at(args[0], PICKLE)) is None:
            return original(*args, **kwargs)
        has_device = isinstance(map_location, str | torch.device)  # Otherwise the file decides, which is not kept.
        with self._telling_problems(add_on), self._recording(add_on) as recorder:
            host_reader = partial(read, "cpu" if has_device else map_location)
            result = self._reader.unpickle(add_on, recorder, host_reader, may_keep=has_device)
        if result is None:  # As A1111's reader answers.
            cause = f"{add_on.path.name} was refused by the web UI's reader: it is damaged or unsafe."
            self._jobs.problems.note(add_on, cause)
        elif has_device and str(map_location) != "cpu":
            if not is_just_tensors(result):
                return read(map_location)
            return nested({name: tensor.to(map_location) for name, tensor in tensors_in(result).items()})
        elif not kwargs.get("mmap") and is_just_tensors(result):
            self._note_private(add_on, tensors_in(result))
        return result

    @contextmanager
    def _telling_problems(self, add_on: AddOn) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._jobs.problems.note(add_on, explain(error))
            raise

    @contextmanager
    def _recording(self, add_on: AddOn) -> Iterator[Recorder]:
        def show_in_progress_bar(progress: Progress) -> None:
            shared.state.textinfo = f"Reading {add_on.title}: {progress}"

        job_text, recorder = shared.state.textinfo, Recorder(add_on.title)
        recorder.progress_listeners.append(show_in_progress_bar)
        try:
            with self._service.jobs.span(f"Read {add_on.title}", READ):
                self._manager.demand.note_opening(add_on)
                yield recorder
        finally:
            shared.state.textinfo = job_text
        recorder.settle_source()
        evidence, wait = recorder.evidence, (recorder.source, recorder.elapsed, recorder.bytes_read)
        is_slow = recorder.source == "disk" and evidence.read_bytes < evidence.read_seconds * SLOW_SPEED
        storage = (evidence.storage, evidence.read_seconds) if is_slow else ("", 0.0)
        listed_as = Links(folders_of(add_on.role)).name_of(add_on.path) or ""
        if is_slow and listed_as:
            self._service.jobs.paths[add_on.role, listed_as] = add_on.path
        self._service.jobs.note_file(FileRead(add_on.path.name, add_on.role, *wait, *storage, listed_as))
