"""Making a file cold, and saying how sure that is."""

from pathlib import Path

from ..common.errors import explaining_os_errors
from ..system import page_cache
from ..system.drives import storage_of
from .findings import SkippedError
from .sample import Sample

_NEGLIGIBLE_SHARE = 0.1  # Of the sample.


def make_cold(sample: Sample) -> str:
    """Returns the doubt that remains, if any."""
    if not page_cache.CAN_DROP_FROM_PAGE_CACHE:
        raise SkippedError("This system cannot drop one file from its cache.")
    with explaining_os_errors(sample.path):
        page_cache.drop_from_page_cache(sample.path)
        left = page_cache.bytes_in_page_cache(sample.path)
    if left is not None and left > sample.nbytes * _NEGLIGIBLE_SHARE:
        raise SkippedError("The system keeps this file in its cache, as it does on a RAM disk or while it is mapped.")
    if is_on_a_mount(sample.path):
        return "The server or the mount may have had it in a cache of its own."
    return "The system does not confirm that its cache let go of it." if left is None else ""


def is_on_a_mount(path: Path) -> bool:
    """A network, WSL or FUSE mount."""
    return not storage_of(path).sends_events
