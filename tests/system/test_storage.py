"""Naming and measuring storage."""

import sys
import time
from pathlib import Path

import pytest
from support.files import weights, write

from warmload.system import drives, speed
from warmload.system.drives import HARD_DISK, NETWORK, UNKNOWN, WSL, Storage, storage_of
from warmload.system.memory import measure_swapping

MOUNTS = r"""overlay / overlay rw 0 0
C:\134 /mnt/c 9p rw,noatime,aname=drvfs;path=C:\;uid=1000 0 0
//ann-nas/models /mnt/my\040models cifs rw,username=ann 0 0
mfs#host:9421 /workspace fuse.mfs rw 0 0
pool /workspace/pool fuse.mergerfs rw 0 0
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no table of mounts")
@pytest.mark.parametrize(
    ("path", "kind", "words"),
    [
        ("/mnt/c/sd/a", WSL, "a Windows drive read through WSL"),
        ("/mnt/my models/a", NETWORK, "a network mount (cifs)"),
        ("/workspace/a", NETWORK, "a network mount (mfs)"),
        ("/workspace/pool/a", UNKNOWN, "a FUSE mount"),
        ("/mnt/cold/a", UNKNOWN, "a local drive"),
    ],
)
def test_mounts_are_named_by_kind_and_never_by_server(monkeypatch, path, kind, words):
    monkeypatch.setattr(drives, "mounts", lambda: drives.parse_mounts(MOUNTS))
    assert storage_of(Path(path)) == Storage(kind, words, sends_events=words == "a local drive")


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_tells_shares_from_drives(tmp_path, monkeypatch):
    assert storage_of(tmp_path).sends_events
    monkeypatch.setattr(drives.os.path, "realpath", str)  # It would ask the network.
    assert storage_of(Path(r"\\nas\models\a")).kind == storage_of(Path(r"\\?\UNC\nas\models\a")).kind == NETWORK
    assert storage_of(Path(r"\\wsl.localhost\Ubuntu\a")).kind == storage_of(Path(r"\\?\UNC\wsl$\a\b")).kind == WSL
    for local in (rf"\\?\{tmp_path}", rf"\\.\{tmp_path}", r"\\?\Volume{00000000-0000-0000-0000-000000000001}\a"):
        assert storage_of(Path(local)).kind != NETWORK


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_asks_the_volume_that_is_mounted_in_a_folder(tmp_path, monkeypatch):
    from warmload.system import windows

    def answering(answers):
        return lambda question, buffer, length: setattr(buffer, "value", answers[question]) or 1

    assert windows._volume_of(str(tmp_path)).endswith("}")
    monkeypatch.setattr(windows._kernel, "GetVolumePathNameW", answering({r"C:\models\a": "C:\\models\\"}))
    monkeypatch.setattr(windows._kernel, "GetVolumeNameForVolumeMountPointW", answering({"C:\\models\\": "other\\"}))
    assert windows._volume_of(r"C:\models\a") == "other"


def test_a_mount_may_have_any_name():
    assert drives.parse_mounts("usb /media/a\u2028b\r vfat rw 0 0\n") == [("/media/a\u2028b\r", "vfat", "rw")]


def test_a_drive_that_cannot_resolve_paths_is_still_named(tmp_path, monkeypatch):
    def refuse(path, **options):
        raise OSError("[WinError 1005] The volume does not contain a recognized file system")

    with monkeypatch.context() as patch:
        patch.setattr(drives.os.path, "realpath", refuse)
        assert storage_of(tmp_path).sends_events


def test_measurements_overrule_what_a_drive_says_of_itself():
    fuse = Storage(UNKNOWN, "a FUSE mount", sends_events=False)
    assert Storage(HARD_DISK, "a hard disk").as_measured(2e9, gains_from_overlap=True).kind == UNKNOWN
    assert fuse.as_measured(150e6, gains_from_overlap=False).kind == HARD_DISK
    assert fuse.as_measured(150e6, gains_from_overlap=True).kind == NETWORK


def test_the_disk_test_is_short_however_slow_the_disk_and_changes_nothing(tmp_path, monkeypatch):
    path = write(tmp_path / "a.safetensors", weights(count=12))
    before, read_at, sizes = path.read_bytes(), speed.read_at, []

    def slowly(file, path, offset, into, at_least):
        sizes.append(at_least)
        time.sleep(at_least / 100e6)
        read_at(file, path, offset, into, at_least)

    monkeypatch.setattr(speed, "read_at", slowly)
    monkeypatch.setattr(speed, "_SECONDS_EACH", 0.01)
    result = speed.measure_disk(path)
    assert 0 < result.one_stream <= 100e6
    assert sum(sizes) < len(before)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_the_swap_counters_only_go_up():
    first, second = measure_swapping(), measure_swapping()
    assert 0 <= first.read <= second.read
    assert 0 <= first.written <= second.written
