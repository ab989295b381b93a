"""A file's tensors that are in RAM before the model gets them: a pickle's, or those that a host had to look at."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ..formats.integrity import require_no_holes_in_tensors
from ..system.identity import FileIdentity
from ..timing.activity import Activity
from ..timing.recorder import Recorder
from ..timing.report import READ

Unpacker = Callable[[], dict[str, Tensor]]  # A web UI's own reader for a pickle.


@dataclass(frozen=True)
class Unpacked:
    """The tensors, and the read that brought them."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    reading: Activity = field(default_factory=lambda: Activity("Read"))
    is_from_staged_copy: bool = False


def unpickle(file: FileIdentity, unpacker: Unpacker, recorder: Recorder) -> Unpacked:
    reading = Activity("Read")
    with recorder.reading(), reading.working(file.size):
        tensors = unpacker()
    file.require_unchanged()
    require_no_holes_in_tensors(file, tensors)
    recorder.bytes_read += file.size
    recorder.mark("Read the file with the web UI's own reader", file.size, kind=READ)
    return Unpacked(tensors, reading)
