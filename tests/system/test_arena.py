import random
import sys
from pathlib import Path

import pytest
import torch

from warmload.common.units import KIB, MIB
from warmload.system.arena import Arena

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs Linux and no GPU")


def resident():
    """Without the pages that the system may take."""
    sizes = dict(line.split()[:2] for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    return (int(sizes["Rss:"]) - int(sizes["LazyFree:"])) * KIB


def test_the_next_model_takes_the_pages_over_and_the_rest_goes_back(monkeypatch):
    monkeypatch.delattr("mmap.MADV_FREE", raising=False)  # As in conda's Python.
    arena = Arena()
    with arena.recycling():
        model = [arena.empty((8 * MIB,), torch.uint8, CPU).fill_(1) for _ in range(16)]
    before, address = resident(), model[0].data_ptr()
    with arena.recycling():
        model.clear()
        model.append(arena.empty((10, MIB), torch.float32, CPU))
        assert (model[0].data_ptr(), arena.untouched_bytes(model[0])) == (address, 0)
        assert arena.untouched_bytes(arena.empty((100 * MIB,), torch.uint8, CPU)) == 12 * MIB
    assert before - resident() > 80 * MIB
    model.clear()
    assert before - resident() > 120 * MIB


def test_no_tensor_that_lives_on_is_touched_even_if_only_a_view_of_it_does():
    arena, chance, alive = Arena(), random.Random(14), {}
    for turn in range(30):
        with arena.recycling():
            for number in range(20 * turn, 20 * turn + 20):
                if alive and chance.random() < 0.9:
                    del alive[chance.choice(list(alive))]
                tensor = arena.empty((chance.randrange(1, 100 * KIB), 2), torch.int32, CPU).fill_(number)
                alive[number] = tensor.detach()[:, 1]
        assert all(bool((view == number).all()) for number, view in alive.items())


def test_a_tensor_has_the_strides_that_were_asked_for_and_a_storage_of_its_own_size():
    arena, like = Arena(), torch.empty(64, 64, 3, 3).to(memory_format=torch.channels_last)
    with arena.recycling():
        tensor = arena.empty(like.shape, like.dtype, CPU, like.stride())
    assert (tensor.stride(), tensor.untyped_storage().nbytes()) == (like.stride(), like.untyped_storage().nbytes())


def test_tensors_that_share_a_range_are_aligned_and_keep_it_until_the_last_has_died():
    arena, kinds = Arena(), {"odd": ((3,), torch.float16), "scalar": ((), torch.int64), "large": ((MIB,), torch.uint8)}
    tensors = arena.empty_all(kinds)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()} == kinds
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors.values())
    address, last = tensors["odd"].data_ptr(), tensors["large"].fill_(7)
    del tensors
    (others := arena.empty_all(kinds))["large"].fill_(1)
    assert (last == 7).all()
    del last, others
    assert arena.empty_all(kinds)["odd"].data_ptr() == address
