"""Libraries as people keep them: with clutter, links and renames."""

import os
import shutil
import sys

import pytest
import torch
from support.files import differences, weights, write, write_shards
from support.standalone import standalone
from support.waiting import wait_until

from warmload import Staging, WarmCache, load_file, load_into
from warmload.convert.source import open_source
from warmload.manager.catalog import folder
from warmload.manager.catalog.catalog import Catalog
from warmload.manager.pins import Pins
from warmload.system.identity import FileIdentity

A, B, C = (f"{name}.safetensors" for name in "abc")

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
pytestmark = pytest.mark.usefixtures("short_waits")


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models" / "xl").mkdir(parents=True)
    for seed, name in enumerate((A, B)):
        write(tmp_path / "models" / "xl" / name, weights(seed, count=1))
    return tmp_path / "models"


def states(host):
    return {row.name: row.state for row in host.manager.rows()}


def test_clutter_is_neither_listed_nor_a_second_model(models):
    (models / "xl" / B).unlink()
    (models / "xl" / f"._{A}").write_bytes(b"\0\5\26\7")
    for name in ("@eaDir", "#recycle", "$RECYCLE.BIN", ".stversions", ".Trash-1000", "__MACOSX", ".hidden"):
        (models / name).mkdir()
        write(models / name / A, weights(count=1, shape=(2, 2)))
    with standalone(models) as host:
        assert list(states(host)) == [f".hidden/{A}", f"xl/{A}"]
    assert load_file(models / "xl").keys() == open_source(models / "xl").tensors.keys() == weights(count=1).keys()


@needs_links
def test_a_file_is_one_row_entry_and_pin_under_every_name(models, reads):
    (models / "0-link").symlink_to(models / "xl")
    (models / "xl" / "up").symlink_to(models)
    (models / C).symlink_to(models / "xl" / A)
    with standalone(models) as host:
        assert states(host) == {f"xl/{A}": "cold", f"xl/{B}": "cold"}
        host.switch(f"0-link/{A}")
        host.switch(f"xl/{B}")
        reads.clear()
        host.switch(C)
        host.manager.pin(f"xl/up/0-link/{A}")
        assert (reads, len(host.service.store.holdings()), host.manager.pins.names) == ([], 2, (f"xl/{A}",))
        host.manager.unpin(C)
        assert host.manager.pins.names == ()


@needs_links
def test_a_link_that_is_pointed_elsewhere_gives_the_new_file_before_any_scan(models, monkeypatch):
    (link := models / C).symlink_to(models / "xl" / A)
    with standalone(models) as host:
        monkeypatch.setattr(host.manager.catalog.links, "replace", lambda usual: None)
        link.unlink()
        link.symlink_to(models / "xl" / B)
        assert differences(load_file(link), weights(1, count=1)) == []


@needs_links
def test_folders_that_link_to_each_other_are_each_read_once(tmp_path, monkeypatch):
    names, listed, scandir = [f"folder-{index}" for index in range(12)], [], os.scandir
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / A).touch()
        for other in names:
            (tmp_path / name / f"to-{other}").symlink_to(tmp_path / other)
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    scan = folder.scan_folder(tmp_path, lambda name: name == A)
    assert (sorted(scan.files), len(listed)) == (sorted(f"{name}/{A}" for name in names), 13)


@needs_links
def test_two_models_folders_that_are_one_list_it_once(models, tmp_path):
    write_shards(models / "t5", weights(count=3, shape=(4, 4)))
    (tmp_path / "shared").symlink_to(models / "xl")
    (catalog := Catalog([models, tmp_path / "shared"], lambda name: name.endswith(".safetensors"), tmp_path)).start()
    try:
        catalog.wait_until_known(60)
        assert list(catalog.models) == ["t5/model.safetensors.index.json", f"xl/{A}", f"xl/{B}"]
        assert catalog.find(A).name == f"xl/{A}"
    finally:
        catalog.stop()


@needs_links
@pytest.mark.usefixtures("slow_drive")
def test_the_library_keeps_and_stages_a_linked_file_once(models, tmp_path):
    (tmp_path / "shared").symlink_to(models / "xl")
    layer = torch.nn.Linear(64, 64)
    paths = write(models / "xl" / C, layer.state_dict()), tmp_path / "shared" / C
    cache, sources = WarmCache(10**8), []
    for path in paths:
        sources.append(load_into(layer, path, cache=cache).source)
        sources.append(load_into(layer, path, staging=(staging := Staging(tmp_path / "fast", 10**9))).source)
        assert staging.wait(60)
    assert sources == ["disk", "disk", "ram", "staged"]
    assert (len(cache.holdings()), len(staging.folder.copies())) == (1, 1)


def test_renamed_and_swapped_files_stay_whole_warm_and_pinned(models, reads):
    a, b, c = (models / "xl" / name for name in (A, B, C))
    with standalone(models) as host:
        manager, seen = host.manager, []
        manager.pin(f"xl/{A}")
        manager.preload(f"xl/{B}")
        wait_until(lambda: set(states(host).values()) == {"warm"})
        reads.clear()
        for old, new in (a, c), (b, a), (c, b):
            old.rename(new)
            wait_until(
                lambda old=old, new=new: (
                    seen.extend(row.problem for row in manager.rows())
                    or (states(host).get(f"xl/{new.name}") == "warm" and f"xl/{old.name}" not in states(host))
                )
            )
        wait_until(lambda: manager.pins.names == (f"xl/{B}",))
        host.switch(f"xl/{B}")
        assert (differences(host.tensors, weights(0, count=1)), reads, set(seen)) == ([], [], {None})


def test_a_pin_waits_for_a_file_that_was_moved_away(models, tmp_path):
    with standalone(models) as host:
        host.manager.pin(f"xl/{A}")
        (models / "xl").rename(tmp_path / "away")
        wait_until(lambda: not host.service.store.pinned)
        (tmp_path / "away").rename(models / "xl")
        wait_until(lambda: states(host).get(f"xl/{A}") == "warm")
        assert host.manager.pins.names == (f"xl/{A}",)


def test_a_lost_folder_leaves_the_running_model_loaded_and_says_so(models, tmp_path):
    with standalone(models) as host:
        host.switch(f"xl/{A}")
        models.rename(tmp_path / "unplugged")
        wait_until(lambda: host.manager.running().remark == "Its file is unavailable.")
        assert states(host)[f"xl/{A}"] == "active"
        (tmp_path / "unplugged").rename(models)
        wait_until(lambda: not host.manager.running().remark)


def test_a_rename_does_not_hide_an_overwrite_in_place(models):
    path, cache = models / "xl" / A, WarmCache(10**8)
    load_into(layer := torch.nn.Linear(64, 64), write(path, layer.state_dict()), cache=cache)
    status = path.stat()
    os.utime(write(path, torch.nn.Linear(64, 64).state_dict()), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cache.move(path, FileIdentity.of(path.rename(models / C))) is None


def test_a_backup_is_not_taken_for_the_deleted_model(models, monkeypatch):
    monkeypatch.setattr(folder, "keeps_inodes", lambda real: False)
    shutil.copy2(models / "xl" / A, models / C)
    with standalone(models) as host:
        host.switch(f"xl/{A}")
        (models / "xl" / A).unlink()
        assert wait_until(lambda: host.manager.running().remark) == "Its file has gone."


@needs_links
def test_a_link_to_a_hidden_namesake_keeps_its_own_row(models, tmp_path):
    (later := tmp_path / "later").mkdir()
    write(later / A, weights(9, count=1))
    (later / C).symlink_to(models / "xl" / A)
    (catalog := Catalog([models / "xl", later], lambda name: name.endswith(".safetensors"), tmp_path)).start()
    try:
        catalog.wait_until_known(60)
        assert (catalog.find(A).path, catalog.find(C).path) == (later / A, later / C)
    finally:
        catalog.stop()


@needs_links
def test_a_pin_ends_only_for_another_whole_file(models, tmp_path):
    (link := models / C).symlink_to(target := write(tmp_path / C, weights(count=1)))
    with standalone(models, state=tmp_path / "state") as host:
        host.manager.pin(C)
        wait_until((tmp_path / "state" / "pinned-files.json").exists)
    link.unlink()
    with standalone(models, state=tmp_path / "state") as host:
        wait_until(lambda: "true" in (tmp_path / "state" / "pinned-files.json").read_text())
        target.unlink()
        link.symlink_to(target)
        wait_until(lambda: C in host.manager._upkeep._follower.seen)
        assert host.manager.pins.names == (C,)
        write(target, weights(count=2))
        wait_until(lambda: host.manager.pins.names == ())


def test_a_file_that_takes_a_gone_pins_name_is_not_warmed_before_the_pin_ends(models, tmp_path, monkeypatch):
    write(models / C, weights(count=1))
    with standalone(models, state=tmp_path / "state") as host:
        host.manager.pin(C)
        host.manager.pin(f"xl/{A}")
        (models / C).unlink()
        wait_until(lambda: "true" in (tmp_path / "state" / "pinned-files.json").read_text())
    write(models / C, weights(count=2))
    monkeypatch.setattr(Pins, "check_files", lambda *_: None)  # The header may be read just after a check.
    with standalone(models, state=tmp_path / "state") as host:
        wait_until(lambda: states(host)[f"xl/{A}"] == "warm")
        assert host.service.store.pinned == {models / "xl" / A}
        assert states(host)[C] == "cold"
