"""Following the models folders."""

import errno
import os
import shutil
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import watchdog.events
import watchdog.observers
from support.faults import hold_exclusively
from support.files import noise, write
from support.waiting import wait_until

from warmload.convert import output
from warmload.manager.catalog import facts, folder, watch
from warmload.manager.catalog.catalog import Catalog
from warmload.manager.catalog.events import Events
from warmload.system.drives import NETWORK, Storage

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege on Windows")


def sd1(dtype=torch.float16):
    names = "model.diffusion_model.attn2.to_k.weight", "first_stage_model.w", "cond_stage_model.w"
    return {name: noise(64, 768, dtype=dtype) for name in names}


@pytest.fixture(autouse=True)
def brisk(monkeypatch, short_waits):
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.1)


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return write(tmp_path / "models" / "a.safetensors", sd1()).parent


@pytest.fixture(params=["events", "polling"])
def method(request, monkeypatch):
    if request.param == "polling":
        monkeypatch.setattr(watch, "storage_of", lambda path: Storage(NETWORK, "a share", sends_events=False))
    return request.param


@contextmanager
def following(*folders, **options):
    catalog = Catalog(
        folders, lambda name: name.lower().endswith(".safetensors"), folders[0].parent / "state", **options
    )
    catalog.start()
    try:
        wait_until(lambda: catalog.is_scanned)
        yield catalog
    finally:
        catalog.stop()


def wait_for(catalog, *names):
    """Until exactly these are listed, whole and examined."""
    wait_until(
        lambda: (
            [(name, bool(m.facts), m.problem) for name, m in catalog.models.items()] == [(n, True, None) for n in names]
        )
    )


@pytest.mark.parametrize(("old", "new"), [("x", "z"), ("z", "x")], ids=["seen twice", "not seen"])
def test_a_file_that_is_moved_during_a_scan_counts_as_renamed(models, monkeypatch, old, new):
    def move_in_mid_scan(scan, subfolder, accepts):
        if subfolder.prefix == "y/" and source.exists():
            source.rename(models / new / source.name)
        return read(scan, subfolder, accepts)

    for name in "xyz":
        (models / name).mkdir()
    source, read = write(models / old / "b.safetensors", sd1()), folder._read
    with following(models) as catalog:
        monkeypatch.setattr(folder, "_read", move_in_mid_scan)
        (models / "notes.txt").touch()  # A reason to scan.
        wait_until(lambda: list(catalog.models) == ["a.safetensors", f"{new}/b.safetensors"])
        assert catalog.models[f"{new}/b.safetensors"].earlier_paths == (source,)


def test_added_renamed_replaced_and_deleted_files(models, method):
    (models / "notes.txt").touch()
    with following(models) as catalog:
        wait_for(catalog, "a.safetensors")
        assert catalog.models["a.safetensors"].facts == facts.Facts("SD 1.x", "fp16", 3 * 64 * 768 * 2)
        (models / "xl" / "new").mkdir(parents=True)
        write(models / "xl" / "new" / "B.SafeTensors", sd1())
        wait_for(catalog, "a.safetensors", "xl/new/B.SafeTensors")
        (models / "a.safetensors").rename(models / "c.safetensors")
        wait_for(catalog, "c.safetensors", "xl/new/B.SafeTensors")
        os.replace(write(models / "c.part", sd1(torch.float32) | {"model_ema.w": noise(9)}), models / "c.safetensors")
        wait_until(
            lambda: getattr(getattr(catalog.models.get("c.safetensors"), "facts", 0), "precision", 0) == "fp32 with EMA"
        )
        (models / "xl" / "new" / "B.SafeTensors").unlink()
        wait_for(catalog, "c.safetensors")
        assert ("sends no events" in catalog.folders()[0].method) == (method == "polling")


@needs_links
def test_linked_folders_and_files_are_followed_but_not_into_a_loop(models, tmp_path):
    for name in ("other", "third"):
        (tmp_path / name).mkdir()
    (models / "loop").symlink_to(models)
    (models / "link.safetensors").symlink_to(target := write(tmp_path / "third" / "c.safetensors", sd1()))
    with following(models) as catalog:
        wait_for(catalog, "a.safetensors", "link.safetensors")
        (models / "linked").symlink_to(tmp_path / "other")
        time.sleep(0.3)  # So that the next file is heard of through the link's own watch.
        write(tmp_path / "other" / "b.safetensors", sd1())
        wait_for(catalog, "a.safetensors", "link.safetensors", "linked/b.safetensors")
        target.unlink()
        wait_until(lambda: "link to a file that is not there" in (catalog.models["link.safetensors"].problem or ""))
        (tmp_path / "other").rename(tmp_path / "unplugged")
        wait_until(lambda: "linked/" in catalog.folders()[0].problems)
        assert "unavailable" in catalog.models["linked/b.safetensors"].problem
        assert catalog.models["a.safetensors"].problem is None


@pytest.mark.parametrize("style", ["growing", "preallocated", "aria2"])
def test_a_download_is_incomplete_until_it_is_whole(models, method, style):
    whole, path = (models / "a.safetensors").read_bytes(), models / "b.safetensors"
    with following(models) as catalog:
        if style == "aria2":
            (models / "b.safetensors.aria2").touch()
        path.write_bytes(b"" if style == "growing" else bytes(len(whole)))
        wait_until(lambda: "b.safetensors" in catalog.models and catalog.models["b.safetensors"].facts)
        with path.open("r+b") as download:
            download.write(whole[:100_000])
        time.sleep(0.5)  # The download stalls for longer than a file needs to settle.
        assert catalog.models["b.safetensors"].problem.startswith("Incomplete")
        with path.open("r+b") as download:
            download.write(whole)
        (models / "b.safetensors.aria2").unlink(missing_ok=True)
        wait_for(catalog, "a.safetensors", "b.safetensors")


def test_a_download_that_is_first_seen_at_its_full_size_is_incomplete(models, method):
    whole = (models / "a.safetensors").read_bytes()
    with following(models) as catalog:
        (models / "b.part").write_bytes(whole[:100_000].ljust(len(whole), b"\0"))
        (models / "b.part").rename(models / "b.safetensors")
        wait_until(lambda: "b.safetensors" in catalog.models)
        time.sleep(0.5)
        assert catalog.models["b.safetensors"].is_incomplete


def test_a_file_that_its_writer_holds_is_incomplete_until_it_lets_go(models, monkeypatch):
    held = hold_exclusively(monkeypatch, path := models / "b.safetensors")
    with following(models) as catalog:
        write(models / "b.part", sd1()).rename(path)
        wait_until(lambda: "b.safetensors" in catalog.models and catalog.models["b.safetensors"].facts)
        time.sleep(0.5)
        assert catalog.models["b.safetensors"].problem == "Incomplete: b.safetensors is still being written."
        held.clear()
        wait_for(catalog, "a.safetensors", "b.safetensors")


def test_the_first_scan_removes_what_a_killed_conversion_left_and_nothing_else(models):
    (models / "xl").mkdir()
    names = [f"warmload-{output._MACHINE}-{process}-00000000.unfinished" for process in (999999999, os.getpid())]
    for name in (*names, "mine.unfinished"):
        (models / "xl" / name).touch()
    with following(models):
        assert set(os.listdir(models / "xl")) == {names[1], "mine.unfinished"}


def test_a_pickle_that_is_cut_short_is_incomplete(tmp_path):
    torch.save(sd1(), path := tmp_path / "a.ckpt")
    assert facts.examine(folder.Found(path, 1, 1)).problem is None
    path.write_bytes(path.read_bytes()[:-100])
    assert facts.examine(folder.Found(path, 1, 1)).is_incomplete


def test_of_two_files_with_one_name_the_later_folders_counts(models, tmp_path):
    second = shutil.copytree(models, tmp_path / "second")
    with following(models, second) as catalog:
        (model,) = catalog.models.values()
        assert (model.path.parent, model.namesakes) == (second, (models / "a.safetensors",))


def test_a_lost_folder_is_shown_as_such_and_comes_back(models, tmp_path):
    (second := tmp_path / "drive" / "second").mkdir(parents=True)
    write(second / "b.safetensors", sd1())
    catalog_folders = models, second, tmp_path / "never"
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "win32":  # A watched folder's parent cannot be renamed there.
            patch.setattr(Events, "listen_to", lambda *arguments: False)
        with following(*catalog_folders) as catalog:
            wait_for(catalog, "a.safetensors", "b.safetensors")
            assert "not there" in catalog.folders()[2].problems[""]
            second.parent.rename(tmp_path / "unplugged")
            wait_until(lambda: "drive is connected" in (catalog.models["b.safetensors"].problem or ""))
            assert (catalog.folders()[0].problems, catalog.models["a.safetensors"].problem) == ({}, None)
            (tmp_path / "unplugged").rename(second.parent)
            wait_for(catalog, "a.safetensors", "b.safetensors")


def test_an_unreadable_or_stalled_folder_holds_up_no_other(models, tmp_path, monkeypatch):
    for path in (models / "private", tmp_path / "stalled"):
        path.mkdir()
    answers, scandir = threading.Event(), os.scandir

    def troubled(path):
        if str(path).endswith("private"):  # The tests may run as root, who can read anything.
            raise PermissionError(errno.EACCES, "Permission denied")
        if str(path).endswith("stalled"):
            answers.wait()
        return scandir(path)

    monkeypatch.setattr(folder.os, "scandir", troubled)
    monkeypatch.setattr(watch, "_STALLED_SECONDS", 0.1)
    catalog = Catalog([tmp_path / "stalled", models], lambda name: name.endswith(".safetensors"), tmp_path / "state")
    catalog.start()
    try:
        wait_for(catalog, "a.safetensors")
        wait_until(lambda: "slow to answer" in catalog.folders()[0].problems.get("", ""))
        assert catalog.folders()[1].problems["private/"] == "It cannot be read: Permission denied."
    finally:
        answers.set()
        catalog.stop()


def test_a_header_that_stalls_holds_up_no_other_folder(models, tmp_path, monkeypatch):
    stalled = shutil.copytree(models, tmp_path / "stalled")
    (stalled / "a.safetensors").rename(stalled / "b.safetensors")
    asked, answers, read = threading.Event(), threading.Event(), facts.WeightFile.read

    def stalling(file):
        if file.path.parent == stalled:
            asked.set()
            answers.wait()
        return read(file)

    monkeypatch.setattr(facts.WeightFile, "read", stalling)
    with following(stalled, models) as catalog:
        try:
            assert asked.wait(60)
            write(models / "c.safetensors", sd1())
            wait_until(lambda: (model := catalog.models.get("c.safetensors")) and model.facts and not model.problem)
        finally:
            answers.set()
        wait_for(catalog, "a.safetensors", "b.safetensors", "c.safetensors")


def test_a_folder_that_was_moved_in_is_watched_too(models, tmp_path):
    (outside := tmp_path / "xl").mkdir()
    write(outside / "b.safetensors", sd1())
    with following(models) as catalog:
        time.sleep(0.3)  # So that the watches are older than the move.
        outside.rename(models / "xl")
        wait_for(catalog, "a.safetensors", "xl/b.safetensors")
        time.sleep(0.3)  # So that no scan is still due.
        write(models / "xl" / "c.safetensors", sd1())
        wait_for(catalog, "a.safetensors", "xl/b.safetensors", "xl/c.safetensors")


def test_a_models_folder_that_is_swapped_for_another_is_followed(models, tmp_path):
    (other := tmp_path / "other").mkdir()
    write(other / "b.safetensors", sd1())
    with following(models) as catalog:
        time.sleep(0.3)
        models.rename(tmp_path / "old")
        other.rename(models)
        wait_for(catalog, "b.safetensors")
        time.sleep(0.3)
        write(models / "c.safetensors", sd1())
        wait_for(catalog, "b.safetensors", "c.safetensors")


@pytest.mark.parametrize(
    ("kind", "path", "is_hint"),
    [
        ("EventsLostEvent", "models", True),
        ("FileAttribEvent", "a.safetensors", True),
        ("DirAttribEvent", "xl", True),
        ("FileAttribEvent", "a.txt", False),
        ("FileOpenedEvent", "a.safetensors", False),
        ("FileClosedNoWriteEvent", "a.safetensors", False),
    ],
)
def test_which_events_are_hints(kind, path, is_hint):
    if not hasattr(watchdog.events, kind):
        pytest.skip("this watchdog has no such event")
    hinted = threading.Event()
    Events(lambda name: name.endswith(".safetensors"), hinted.set).dispatch(getattr(watchdog.events, kind)(path))
    assert hinted.is_set() == is_hint


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "watch limit reached"), RuntimeError("watch limit reached")])
def test_a_folder_that_cannot_be_watched_is_polled(models, monkeypatch, error):
    def refuse(*arguments, **options):
        raise error

    monkeypatch.setattr(watchdog.observers.Observer, "schedule", refuse)
    with following(models) as catalog:
        wait_until(lambda: "watch limit" in catalog.folders()[0].method)
        write(models / "b.safetensors", sd1())
        wait_for(catalog, "a.safetensors", "b.safetensors")


def test_headers_are_read_once_and_an_idle_folder_is_left_alone(models, monkeypatch):
    with following(models):
        wait_until((models.parent / "state" / "headers.json").exists)
    scans, scan_folder = [], watch.scan_folder
    monkeypatch.delattr(facts.WeightFile, "read")
    monkeypatch.setattr(watch, "scan_folder", lambda *arguments: scans.append(1) or scan_folder(*arguments))
    with following(models) as catalog:
        wait_for(catalog, "a.safetensors")
        wait_until(lambda: len(scans) == 2)  # The second follows the setting of the watch.
        (models / "a.safetensors").read_bytes()
        time.sleep(0.5)
        assert len(scans) == 2


def test_while_the_host_works_only_the_headers_on_screen_are_read(models):
    write(models / "b.safetensors", sd1())
    with following(models, is_working=lambda: True) as catalog:
        catalog.examine_soon([catalog.models["b.safetensors"]])
        wait_until(lambda: catalog.models["b.safetensors"].facts)
        assert catalog.models["a.safetensors"].facts is None


def test_a_drive_that_cannot_resolve_paths_is_listed(models, monkeypatch):
    def refuse(path, **options):
        raise OSError("[WinError 1005] The volume does not contain a recognized file system")

    (models / "xl").mkdir()
    write(models / "xl" / "b.safetensors", sd1())
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", refuse)
        scan = folder.scan_folder(models, lambda name: True)
    assert sorted(scan.files) == ["a.safetensors", "xl/b.safetensors"]


def test_a_watch_that_stops_itself_is_not_closed_again(models, monkeypatch):
    emitter_class, closed = watchdog.observers.Observer()._emitter_class, []
    close = emitter_class.on_thread_stop
    monkeypatch.setattr(emitter_class, "on_thread_stop", lambda emitter: closed.append(close(emitter)))
    (events := Events(lambda name: True, lambda: None)).listen_to({str(models): True})
    (emitter,) = events._observer.emitters
    emitter.stop()  # As it does when it takes its folder for deleted.
    events.stop()
    assert len(closed) == 1
