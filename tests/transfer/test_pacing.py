"""The pacer against modelled storage. No clock is involved."""

from dataclasses import dataclass

import pytest

from warmload.transfer.pacing import DIRECT, FEW, MANY, Pacer
from warmload.transfer.spans import SPAN_BYTES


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


def test_a_cached_file_does_not_keep_asking_about_the_drives():
    cached, counts = Storage({1: 9e9, FEW: 20e9}, is_local_drive=False), []
    cached.drive_bytes = lambda: counts.append(None) or 0
    cached.serve(Pacer(cached), reads=500)
    assert len(counts) <= 10


def test_a_fast_drive_behind_a_cached_beginning_is_read_direct():
    nvme = Storage({1: 2e9, FEW: 4e9, DIRECT: 5e9})
    pacer = Pacer(nvme)
    assert Storage({1: 9e9, FEW: 20e9}).serve(pacer)[-1] == (FEW, False)
    assert nvme.serve(pacer, reads=32)[-1] == (DIRECT, True)


def test_a_drive_that_is_as_fast_as_the_cache_is_noticed_too():
    nvme = Storage({1: 2e9, FEW: 8e9, DIRECT: 9e9})
    pacer = Pacer(nvme)
    Storage({1: 2e9, FEW: 8e9}).serve(pacer)
    assert nvme.serve(pacer, reads=130)[-1] == (DIRECT, True)


def test_another_programs_reads_do_not_turn_a_cached_file_direct():
    drive = Storage({1: 2e9})
    pacer = Pacer(drive)
    Storage({1: 9e9, FEW: 20e9}).serve(pacer, reads=60)
    drive.delivered += 20 * SPAN_BYTES
    assert Storage({FEW: 4e9}).serve(pacer)[-1] == (FEW, False)
