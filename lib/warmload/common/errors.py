"""The errors that callers can act on, and the wording that several of them share."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .console import printable

_WINDOWS_MEMORY_ERRORS = (8, 14, 1450, 1453, 1455, 1816)
# torch and safetensors raise plain errors for these.
_MEMORY_WORDS = (
    *("out of memory", "not enough memory", "allocate memory", "bad allocation", "bad_alloc", "status_alloc_failed"),
    *("not enough gpu video memory", "paging file is too small", "os error 1455", "error code: <1455>"),
)
_QUOTED_CHARACTERS = 200


class CheckpointError(Exception):
    """A checkpoint cannot be loaded. The text says what is wrong and what to do."""


class IncompleteError(CheckpointError):
    """The file looks as a download in progress does."""


class BrokenDownloadError(IncompleteError):
    """The header is sound, but the weights are shifted or have a hole."""


class ReadStoppedError(Exception):
    """A read in the background was told to stop. What it has read so far is sound."""


def quoted(name: object) -> str:
    """A name from a file in quotes, cut short if it is long."""
    start = name[: _QUOTED_CHARACTERS + 1] if isinstance(name, str | list) else name
    text = f"'{start}'" if isinstance(start, str) and printable(start) == start else repr(start)
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."


def first_line(error: BaseException) -> str:
    """Of a foreign error, which may go on for pages."""
    return str(error).partition("\n")[0][:_QUOTED_CHARACTERS]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether RAM, VRAM or Windows' commit limit has run out."""
    if isinstance(error, CheckpointError):  # Its text has users' words.
        return False
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) in _WINDOWS_MEMORY_ERRORS
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _MEMORY_WORDS)


def cut_short(path: Path, detail: str) -> IncompleteError:
    return IncompleteError(
        f"{path.name} is truncated: {detail}. If it is still downloading, wait; otherwise download it again."
    )


def changed_while_reading(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path.name} changed while it was being read. Wait until it is fully written, then load it again."
    )


@contextmanager
def explaining_os_errors(path: Path) -> Iterator[None]:
    """Turns an OSError into a CheckpointError that names the file, or into a MemoryError."""
    try:
        yield
    except FileNotFoundError as error:
        raise CheckpointError(
            f"{path.name} was not found. Check that it was not moved and that its drive is connected."
        ) from error
    except OSError as error:
        reason = (error.strerror or str(error)).rstrip(".")
        if is_out_of_memory(error):
            raise MemoryError(reason) from error
        raise CheckpointError(
            f"{path.name} could not be read: {reason}. Check its drive and its permissions."
        ) from error
