"""The pacer against modelled storage. No clock is involved."""

from dataclasses import dataclass

import pytest

from warmload.loading.pacing import DIRECT, FEW, MANY, Pacer
from warmload.loading.plan import SPAN_BYTES


@dataclass
class Storage:
    speeds: dict  # Total bytes a second at each depth.
    gain: float = 1.0
    is_local_drive: bool = True
    delivered: int = 0

    def overlap_gain(self):
        return self.gain

    def direct_speed(self):
        return self.speeds[1]

    def drive_bytes(self):
        return self.delivered

    def serve(self, pacer, reads=100):
        paces = []
        for _ in range(reads):
            self.delivered += SPAN_BYTES * self.is_local_drive
            pacer.observe(SPAN_BYTES, SPAN_BYTES * pacer.depth / self.speeds[pacer.depth], pacer.depth)
            paces.append((pacer.depth, pacer.direct))
        return paces


def hard_disk(gain=1.0):
    return Storage({1: 150e6, FEW: 70e6, MANY: 60e6}, gain)


def test_a_hard_disk_never_gets_two_reads_at_once():
    disk = hard_disk()
    assert set(disk.serve(Pacer(disk))) == {(1, False)}


@pytest.mark.parametrize(
    ("storage", "pace"),
    [
        (hard_disk(gain=3.0), (1, False)),
        (Storage({1: 130e6, FEW: 450e6, MANY: 900e6}, 4.0, is_local_drive=False), (MANY, False)),
        (Storage({1: 130e6, FEW: 500e6, MANY: 500e6}, 4.0, is_local_drive=False), (FEW, False)),
        (Storage({1: 400e6, FEW: 540e6, MANY: 540e6}, 3.0), (FEW, False)),
        (Storage({1: 2e9, DIRECT: 5e9}), (DIRECT, True)),
        (Storage({1: 9e9, FEW: 15e9}, is_local_drive=False), (FEW, False)),
    ],
    ids=["misleading trial", "distant volume", "saturated link", "SATA SSD", "NVMe", "cached"],
)
def test_the_pace_suits_the_storage(storage, pace):
    assert storage.serve(Pacer(storage))[-1] == pace


def test_a_hard_disk_behind_a_cached_beginning_returns_to_one_read():
    disk = hard_disk()
    pacer = Pacer(disk)
    assert Storage({1: 9e9, FEW: 15e9}).serve(pacer)[-1] == (FEW, False)
    assert set(disk.serve(pacer)[FEW:]) == {(1, False)}


def test_reading_ahead_for_another_reader_stays_buffered():
    nvme = Storage({1: 2e9, FEW: 5e9})
    assert nvme.serve(Pacer(nvme, allow_direct=False))[-1] == (FEW, False)
