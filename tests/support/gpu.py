"""A strict stand-in for a CUDA GPU: queued work runs only when something waits for it.

So a buffer that is refilled before its upload was waited for gives wrong bytes, every time.
Its tensors claim the device `lazy:0`, and keep their values in CPU tensors.
"""

import ctypes
import threading
from collections import deque
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from warmload.transfer import cuda, devices

DEVICE = torch.device("lazy", 0)
FAILS_IN_INFERENCE_MODE = torch.__version__ < "2.3"
OLD_TORCH = "the stand-in GPU fails in inference mode on a torch older than any fork's"
needs_gpu_in_inference_mode = pytest.mark.skipif(FAILS_IN_INFERENCE_MODE, reason=OLD_TORCH)

_aten = torch.ops.aten
_QUEUED = {_aten.zero_.default, _aten.fill_.Scalar, _aten.add_.Tensor, _aten.mul_.Tensor}
_UNINITIALISED = {_aten.empty.memory_format, _aten.empty_like.default, _aten.empty_strided.default}


class Stream:
    def __init__(self, gpu):
        self._gpu = gpu
        self._queue = deque()
        self._queued = 0

    @property
    def pending(self):
        return len(self._queue)

    def enqueue(self, work):
        with self._gpu.lock:
            self._queue.append(work)
            self._queued += 1

    def run_until(self, position):
        with self._gpu.lock, torch.inference_mode():
            while self._queued - len(self._queue) < position:
                self._queue.popleft()()

    def record_event(self):
        return Event(self, self._queued)

    def wait_stream(self, other):
        self.enqueue(other.record_event().synchronize)

    def synchronize(self):
        self.run_until(self._queued)


class Event:
    def __init__(self, stream, position):
        self._stream, self._position = stream, position

    def synchronize(self):
        self._stream.run_until(self._position)


class Gpu:
    """Has the part of `torch.cuda` that the loader uses, and counts what crosses the bus."""

    current = None

    def __init__(self, name="Stand-in"):
        self.name = name
        self.lock = threading.RLock()
        self.default_stream = Stream(self)
        self.side_streams = []
        self.pinned = []
        self.registered = {}
        self.free_bytes = 4 * 2**30
        self.peak_bytes = 0
        self._values = {}
        self._thread = threading.local()
        self.reset_counts()

    def reset_counts(self):
        self.uploaded = self.downloaded = self.blocking_uploads = self.pageable_uploads = self.casts_on_cpu = 0
        self.copy_calls = 0
        self.peak_bytes = self.allocated_bytes()

    def allocated_bytes(self):
        with self.lock:
            self._values = {key: held for key, held in self._values.items() if not held[0].expired()}
            storages = [values.untyped_storage() for _, values in self._values.values()]
            return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    # torch.cuda

    def Stream(self, device):  # noqa: N802
        self.side_streams.append(Stream(self))
        return self.side_streams[-1]

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    @contextmanager
    def stream(self, stream):
        previous, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def device(self, device):
        return nullcontext()

    def get_device_name(self, device):
        return self.name

    def pin(self, nbytes):
        self.pinned.append(torch.empty(nbytes, dtype=torch.uint8))
        return self.pinned[-1]

    def mem_get_info(self, device):
        return self.free_bytes, 8 * 2**30

    def cudart(self):
        return self

    def cudaHostRegister(self, address, nbytes, flags):  # noqa: N802
        assert address not in self.registered
        self.registered[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):  # noqa: N802
        ctypes.string_at(address + self.registered.pop(address) - 1, 1)  # A crash if the pages have been freed already.

    # Operators

    def dispatch(self, operator, args, kwargs):
        with self.lock:
            self.copy_calls += operator in (_aten.copy_.default, _aten._foreach_copy_.default)
        if torch.is_inference_mode_enabled():  # In other modes, torch has already broken up `to` and its like.
            with _Allocations():
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if operator is _aten.copy_.default:
            return self._copy(*args, **kwargs)
        if operator is _aten._foreach_copy_.default:  # Between two devices, torch too makes one copy of each.
            for destination, source in zip(*args[:2], strict=True):
                self._copy(destination, source, *args[2:], **kwargs)
            return None
        target = kwargs.get("device")
        if operator is _aten._to_copy.default and target is not None and target.type != "meta":
            options = {name: kwargs[name] for name in ("dtype", "memory_format") if name in kwargs}
            copy = torch.empty_like(self._unwrap(args[0]), **options)
            return self._copy(self._wrap(copy) if target.type == DEVICE.type else copy, args[0])
        stays = target is None or target.type == DEVICE.type
        inner_args, inner_kwargs = tree_map(self._unwrap, (args, kwargs))
        if operator in _QUEUED:
            self.current_stream().enqueue(lambda: operator(*inner_args, **inner_kwargs))
            return args[0]
        if not operator.is_view and operator not in _UNINITIALISED:
            self.current_stream().synchronize()
        result = operator(*inner_args, **inner_kwargs)
        if operator in _UNINITIALISED and stays:
            result.untyped_storage().fill_(0xA5)
        if args and result is inner_args[0]:
            return args[0]
        with torch.inference_mode(args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()):
            return tree_map(lambda value: self._wrap(value, operator.is_view), result) if stays else result

    def _copy(self, destination, source, non_blocking=False):
        to, values, stream = self._unwrap(destination), self._unwrap(source), self.current_stream()
        uploads, downloads = source is values, destination is to
        if uploads:
            blocks = self.registered | {block.data_ptr(): block.numel() for block in self.pinned}
            is_pinned = any(0 <= source.data_ptr() - address < nbytes for address, nbytes in blocks.items())
            with self.lock:
                self.uploaded += to.numel() * to.element_size()
                self.blocking_uploads += not non_blocking
                self.pageable_uploads += not is_pinned
                self.casts_on_cpu += source.dtype != to.dtype
            if non_blocking and not is_pinned:  # The driver stages pageable memory before it returns.
                values = values.clone()
        self.downloaded += downloads * to.numel() * to.element_size()
        stream.enqueue(lambda: to.copy_(values))
        if downloads or (uploads and not non_blocking):
            stream.synchronize()
        return destination

    def _wrap(self, values, is_view=False):
        if not isinstance(values, torch.Tensor):
            return values
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(GpuTensor, tuple(values.shape), device=DEVICE, **layout)
        storage = tensor.untyped_storage()  # `parameter.data = ...` carries this along, but no attribute.
        with self.lock:
            self._values[storage._cdata] = (StorageWeakRef(storage), values)
            if not is_view:
                self.peak_bytes = max(self.peak_bytes, self.allocated_bytes())
        return tensor

    def _unwrap(self, value):
        if isinstance(value, torch.device) and value.type == DEVICE.type:
            return torch.device("cpu")
        return self._values[value.untyped_storage()._cdata][1] if isinstance(value, GpuTensor) else value


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return Gpu.current.dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({list(self.shape)}, {self.dtype})"


class _Allocations(TorchDispatchMode):
    """Catches the calls that name the device but have no tensor on it yet."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        named = (kwargs.get("device"), *args)
        if any(isinstance(value, torch.device) and value.type == DEVICE.type for value in named):
            return Gpu.current.dispatch(operator, args, kwargs)
        return operator(*args, **kwargs)


@contextmanager
def installed(monkeypatch):
    """Makes the loader treat the stand-in as a CUDA GPU that it has not met before."""
    gpu = Gpu.current = Gpu()
    monkeypatch.setattr(devices, "_upload_methods", {})
    monkeypatch.setattr(devices, "cuda_runtime", lambda device: gpu if device.type == DEVICE.type else None)
    monkeypatch.setattr(cuda, "pinned_bytes", lambda nbytes: gpu.pin(nbytes))
    with _Allocations():
        yield gpu
