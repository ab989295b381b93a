"""A path that leads to another file never gets the old file's weights, and an unchanged file keeps its hits."""

import json
import os
import stat
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import twins
from support.faults import injecting
from support.files import differences, module_for, weights, write, write_shards

from warmload import CheckpointError, Staging, WarmCache, load_into
from warmload.formats import index
from warmload.formats.header import encode_header
from warmload.formats.shards import find_model
from warmload.manager.catalog import folder
from warmload.manager.catalog.facts import KnownFacts
from warmload.store.staged import copy as copy_module
from warmload.store.staged.copy import read_copy, version_of
from warmload.system import drives, identity
from warmload.system.identity import FileIdentity

pytestmark = pytest.mark.usefixtures("slow_drive")
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege on Windows")

OLD, NEW = (weights(seed, torch.float32, count=3, shape=(64, 200)) for seed in (1, 2))
FILE, INDEX = "a.safetensors", "model.safetensors.index.json"


@pytest.fixture
def folders(tmp_path):
    """Both have a file and a set of shards, which differ only in their values."""
    for name, tensors in (("models", OLD), ("other", NEW)):
        write_shards(tmp_path / name, tensors)
        write(tmp_path / name / FILE, tensors)
    twins.give_one_date(tmp_path)
    return tmp_path / "models", tmp_path / "other"


@pytest.fixture(params=["ram", "staged"])
def store(request):
    return request.param


@pytest.fixture
def load(tmp_path, store):
    """Checks the weights and gives their source. Each load has a Staging of its own, as after a restart."""
    cache = WarmCache(10**8)

    def load(path, tensors):
        staging, module = Staging(tmp_path / "fast", 10**9), module_for(tensors, torch.float16)
        report = load_into(module, path, **({"cache": cache} if store == "ram" else {"staging": staging}))
        assert staging.wait(60)
        assert differences(module, tensors, torch.float16) == []
        return report.source

    return load


@pytest.mark.parametrize("name", [FILE, INDEX])
@pytest.mark.parametrize("platform", ["local", "share", "bare mount"])
def test_a_swapped_folder(folders, load, store, monkeypatch, name, platform):
    if platform == "local":
        twins.share_times(monkeypatch)
    elif platform == "share":  # Only the birth times differ.
        births = {path.stat().st_ino: born for born, path in enumerate(folders[0].parent.glob("*/*"), 1)}
        monkeypatch.setattr(identity, "keeps_inodes", lambda real: False)
        monkeypatch.setattr(identity, "_birth_and_change", lambda path, status: (births.get(status.st_ino, 0), 2))
    else:
        twins.as_bare_mount(monkeypatch)
    path = folders[0] / name
    assert [load(path, OLD) for _ in range(2)] == ["disk", store]
    twins.swap(*folders)
    assert [load(path, NEW) for _ in range(2)] == ["disk", store]


@not_on_windows
@pytest.mark.parametrize("linked", ["", FILE])
def test_a_repointed_link_where_nothing_else_differs(folders, load, store, monkeypatch, tmp_path, linked):
    twins.share_times(monkeypatch)
    monkeypatch.setattr(identity, "keeps_inodes", lambda real: False)
    link = tmp_path / (linked or "link")
    for target, tensors in zip(folders, (OLD, NEW), strict=True):
        link.unlink(missing_ok=True)
        link.symlink_to(target / linked)
        assert [load(link if linked else link / FILE, tensors) for _ in range(2)] == ["disk", store]


def test_an_overwrite_in_place_that_keeps_size_and_date(folders, load):
    load(path := folders[0] / FILE, OLD)
    twins.overwrite_keeping_date(path, (folders[1] / FILE).read_bytes())
    assert load(path, NEW) == "disk"


@pytest.mark.parametrize("name", [FILE, INDEX])
@pytest.mark.parametrize("passes_for_local", [False, True])
def test_a_mount_that_renumbers_its_files_keeps_its_hits(folders, load, store, monkeypatch, name, passes_for_local):
    if not passes_for_local:
        twins.as_bare_mount(monkeypatch)
    twins.renumber(monkeypatch, "st_ino", "st_dev")
    assert [load(folders[0] / name, OLD) for _ in range(2)] == ["disk", store]


def test_samples_are_read_once_and_only_where_the_platform_says_too_little(folders, monkeypatch):
    path, opened, open_path = folders[0] / FILE, [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *args, **options: opened.append(path) or open_path(path, *args))
    FileIdentity.of(path)
    assert path not in opened
    twins.as_bare_mount(monkeypatch)
    assert FileIdentity.of(path) == FileIdentity.of(path)
    assert opened.count(path) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="a volume keeps its serial number")
@pytest.mark.parametrize("name", [FILE, INDEX])
def test_a_stamp_outlives_a_reboot_that_renumbers_the_devices(folders, monkeypatch, name):
    before = find_model(folders[0] / name)
    twins.renumber(monkeypatch, "st_dev", step=0)
    after = find_model(folders[0] / name)
    assert after != before
    assert after.stamp == before.stamp


def test_what_goes_into_a_stamp_stays_as_it_was_stored():
    file = FileIdentity(Path("a"), 200, 3, identity.Marks("/b", 0, 4, 5, 6, "c"))
    assert (file.stamp, file.with_shards([file]).stamp) == (
        "249c6ab424061d383a6694778ecae4c6",
        "9aa5b5099ab41198a110a4e4aa01c8a1",
    )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no table of mounts")
def test_which_mounts_keep_their_inodes(monkeypatch):
    types = {"/": "ext4", "/a": "nfs4", "/a/b": "xfs", "/c": "fuse.mergerfs", "/d": "exfat", "/e": "9p"}
    monkeypatch.setattr(drives, "mounts", lambda: [(folder, kind, "") for folder, kind in types.items()])
    assert [each for each in ("/ab", "/a", "/a/b", "/c", "/d", "/e") if drives.keeps_inodes(f"{each}/x")] == [
        "/ab",
        "/a/b",
    ]


def test_the_platform_gives_a_change_time_that_is_not_the_date(folders):
    file = FileIdentity.of(folders[0] / FILE)
    assert file.modified_ns == twins.DATE_NS < file.marks.changed_ns < time.time_ns() + 10**9


@pytest.mark.parametrize("is_mount", [False, True])
def test_the_check_after_a_read_lets_a_chmod_pass_and_no_other_file(folders, monkeypatch, is_mount):
    if is_mount:
        twins.as_bare_mount(monkeypatch)
    file = FileIdentity.of(folders[0] / FILE)
    file.path.chmod(stat.S_IREAD | stat.S_IWRITE)
    file.require_unchanged()
    twins.swap(*folders)
    with pytest.raises(CheckpointError, match="changed while"):
        file.require_unchanged()


def test_a_swap_just_before_the_read_does_not_fill_the_first_files_entry(folders, monkeypatch):
    twins.share_times(monkeypatch)
    path, cache, module = folders[0] / FILE, WarmCache(10**8), module_for(OLD)
    with injecting(monkeypatch, "prepare", lambda: twins.swap(*folders)), pytest.raises(CheckpointError):
        load_into(module, path, cache=cache)
    twins.swap(*folders)
    load_into(module, path, cache=cache)
    assert differences(module, OLD) == []


def test_an_index_is_not_remembered_with_another_files_text(folders, monkeypatch):
    twins.share_times(monkeypatch)
    (theirs := folders[1] / INDEX).write_bytes(theirs.read_bytes().replace(b"model-", b"other-"))
    twins.give_one_date(*folders)
    first = FileIdentity.of(folders[0] / INDEX)
    twins.swap(*folders)
    with pytest.raises(CheckpointError, match="changed while"):
        index.shards_in(first)
    assert index.shards_in(FileIdentity.of(first.path))[0].startswith("other-")
    twins.swap(*folders)
    assert index.shards_in(first)[0].startswith("model-")


def scan(models):
    return folder.scan_folder(models, lambda name: name.endswith(".safetensors")).files


@pytest.mark.parametrize("name", [FILE, INDEX])
def test_a_remembered_header_is_not_another_files(folders, tmp_path, name):
    time.sleep(0.02)
    twins.give_one_date(folders[1])  # A listing on Windows has no file id, so the change times must differ.
    facts = (known := KnownFacts(tmp_path)).learn(scan(folders[0])[name])
    known.save([folders[0] / name])
    (known := KnownFacts(tmp_path)).load()
    assert known.of(scan(folders[0])[name]) == facts
    twins.swap(*folders)
    assert known.of(scan(folders[0])[name]) is None


def test_a_scan_of_a_share_asks_about_no_single_file(tmp_path, monkeypatch):
    def requests(count):
        for number in range(count):
            write(tmp_path / f"{number}.safetensors", {})
        twins.give_one_date(tmp_path)
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(folder, "keeps_inodes", lambda real: False)
            for owner, name in ((Path, "stat"), (Path, "open"), (os.path, "realpath"), (identity, "_birth_and_change")):
                call = getattr(owner, name)
                patch.setattr(owner, name, lambda *args, call=call: calls.append(args) or call(*args))
            assert len(scan(tmp_path)) == count
        return len(calls)

    assert requests(1) == requests(9)


def as_format_1(copy_path, source):
    """Gives a copy the header that format 1 would have written for `source`."""
    numbers = [
        (status.st_size, status.st_mtime_ns, status.st_ino if sys.platform == "win32" else status.st_ctime_ns)
        for status in (file.path.stat() for file in (source, *source.shards))
    ]
    generation = zlib.crc32(str(numbers).encode()) if source.shards else numbers[0][2]
    original = {"path": str(source.path), "size": source.size, "modified_ns": source.modified_ns}
    header = copy_module.read_header(FileIdentity.of(copy_path))
    metadata = {key: value for key, value in header.metadata.items() if key != "warmload.seal"}
    metadata |= {"warmload.staged": "1", "warmload.source": json.dumps(original | {"generation": generation})}
    start = header.data_start
    layout = [tensor._replace(start=tensor.start - start, end=tensor.end - start) for tensor in header.tensors.values()]
    with copy_path.open("r+b") as file:
        file.write(encode_header(layout, metadata | {"warmload.seal": copy_module._seal(metadata, layout, 0)}))


@pytest.mark.parametrize("store", ["staged"])
@pytest.mark.parametrize("name", [FILE, INDEX])
class TestCopyOfFormat1:
    @pytest.fixture
    def copy(self, folders, load, tmp_path, name):
        load(folders[0] / name, OLD)
        (copy,) = (tmp_path / "fast").glob("*.safetensors")
        return copy

    def test_it_is_taken_over(self, folders, load, copy, name):
        before = read_copy(copy)
        as_format_1(copy, find_model(folders[0] / name))
        assert [load(folders[0] / name, OLD) for _ in range(2)] == ["staged"] * 2
        assert (version_of(copy), read_copy(copy).source, read_copy(copy).sha256) == (2, before.source, before.sha256)

    def test_it_serves_from_a_folder_that_cannot_be_written(self, folders, load, copy, name, monkeypatch):
        def reading_only(path, mode="r", *args, open_path=Path.open, **options):
            if "+" in mode:
                raise PermissionError
            return open_path(path, mode, *args, **options)

        as_format_1(copy, find_model(folders[0] / name))
        monkeypatch.setattr(Path, "open", reading_only)
        assert (load(folders[0] / name, OLD), version_of(copy)) == ("staged", 1)

    def test_it_does_not_serve_another_file_with_the_same_numbers(self, folders, load, copy, name):
        twins.swap(*folders)
        as_format_1(copy, find_model(folders[0] / name))
        assert [load(folders[0] / name, NEW) for _ in range(2)] == ["disk", "staged"]

    def test_it_does_not_outlive_an_overwrite_that_its_samples_miss(self, folders, load, copy, name):
        as_format_1(copy, model := find_model(folders[0] / name))
        last = model.files[-1].path
        twins.overwrite_keeping_date(last, last.read_bytes()[:-4] + bytes(4))
        changed = OLD | {"w2": OLD["w2"].clone()}
        changed["w2"][-1, -1] = 0
        assert load(folders[0] / name, changed) == "disk"


def test_windows_time_of_creation_is_found_in_every_python():
    before_3_12, listed_in_3_12 = SimpleNamespace(st_ctime_ns=5), SimpleNamespace(st_ctime_ns=0, st_birthtime_ns=5)
    assert identity.created_ns(before_3_12) == identity.created_ns(listed_in_3_12) == 5
