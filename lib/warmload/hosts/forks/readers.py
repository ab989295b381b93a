"""Making a fork's own readers leave a file alone when they fail, and say why they failed.

The forks put a guard around `torch.load` and `safetensors.torch.load_file` that renames the file to
`.corrupted` after any error. Modules hold that guard under their own names, so it is changed where it is.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from ...common.errors import CheckpointError, is_out_of_memory
from ...formats.weight_file import WeightFile
from ...system.identity import FileIdentity
from ..patches import Function
from ..webui.seams import Seams

GUARD_MODULE = "modules_forge.patch_basic"
GUARD_SEAMS: Seams = {GUARD_MODULE: {"build_loaded": "module, loader_name"}}

_GUARDED_READER = "original_loader"
_FILE_ARGUMENTS = ("f", "filename", "ckpt")


def stop_renaming() -> None:
    """Safe to repeat. It is never undone, since files are also read while Reload UI has the extensions unloaded."""
    namespace = vars(sys.modules[GUARD_MODULE])
    if "Exception" in namespace:
        return
    namespace["Exception"] = ()  # The guard's `except Exception` now catches nothing.
    for guard in gc.get_referrers(namespace):  # Other extensions may have wrapped it, and hidden it from `torch.load`.
        if isinstance(guard, FunctionType) and _GUARDED_READER in guard.__code__.co_freevars:
            cell = (guard.__closure__ or ())[guard.__code__.co_freevars.index(_GUARDED_READER)]
            cell.cell_contents = partial(_read_explaining, cell.cell_contents)


def explain_errors_of(reader: object) -> None:
    """Changes a plain function in place, so that every copy and `partial` of it follows. Safe to repeat."""
    if not isinstance(reader, FunctionType) or reader.__closure__ or reader.__code__ is _forward.__code__:
        return
    original = FunctionType(reader.__code__, reader.__globals__, reader.__name__, reader.__defaults__)
    original.__kwdefaults__ = reader.__kwdefaults__
    reader.__code__, reader.__kwdefaults__ = _forward.__code__, {"_target": partial(_read_explaining, original)}
    vars(reader)["__wrapped__"] = original  # For `inspect.signature`.


def _forward(*args: Any, _target: Function, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def _read_explaining(reader: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of the host's readers. Its failure names the file and the cause."""
    try:
        return reader(*args, **kwargs)
    except Exception as error:
        file = args[0] if args else next((kwargs[name] for name in _FILE_ARGUMENTS if name in kwargs), None)
        if not isinstance(file, str | os.PathLike) or isinstance(error, CheckpointError):
            raise
        hides_cause = error.__suppress_context__ and error.__cause__ is None  # Neo calls every error "corrupt".
        raise _explained(Path(file), (hides_cause and error.__context__) or error) from error


@contextmanager
def uncovering_read_errors() -> Iterator[None]:
    """Forge's loader reports any error in reading as "Failed to recognize model type!"."""
    try:
        yield
    except ValueError as error:
        cause = error.__context__
        if cause is not None and (isinstance(cause, CheckpointError | OSError) or is_out_of_memory(cause)):
            raise cause from cause.__cause__
        raise


def _explained(path: Path, cause: BaseException) -> Exception:
    detail = str(cause).strip() or type(cause).__name__
    if is_out_of_memory(cause):
        return MemoryError(detail if path.name in detail else f"no room to read {path.name}: {detail}")
    try:
        WeightFile.read(FileIdentity.of(path))
    except CheckpointError as damage:
        return damage
    return CheckpointError(
        f"{path.name} was left as it is, but the web UI could not read it ({detail}). "
        "If it is damaged, delete it and download it again."
    )
