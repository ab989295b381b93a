import platform

import psutil
import pytest

from warmload.common.units import MIB
from warmload.system import heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps the gaps")
def test_the_gaps_between_what_stays_go_back_to_the_system():
    pieces = [b"x" * (MIB // 16) for _ in range(2048)]
    staying = pieces[::16]
    del pieces
    before = psutil.Process().memory_info().rss
    heap.trim()
    assert before - psutil.Process().memory_info().rss > 64 * MIB
    assert set(staying) == {b"x" * (MIB // 16)}
