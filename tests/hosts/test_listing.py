"""The web UI's list of checkpoints follows the folder, and no name comes to choose another file."""

import shutil
import time
from contextlib import contextmanager

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from support import any_host
from support.any_host import KINDS, content, switch
from support.faults import hold_exclusively
from support.waiting import wait_until

from warmload.manager.catalog import arrivals, watch

A, B, C, D = (f"{name}.safetensors" for name in "abcd")

pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def models(tmp_path, kind):
    for seed, name in enumerate((A, B, C)):
        (tmp_path / name).write_bytes(content(kind, seed))
    return tmp_path


@contextmanager
def start(kind, models):
    with any_host.start(kind, models, A) as host:
        wait_until(lambda: len(host.adapter.host._listing._followed) == 3)
        yield host


def test_reload_ui_on_a_slow_folder_takes_nothing_off_the_hosts_list(kind, models, monkeypatch):
    with start(kind, models) as host:
        manager, scan_folder = host.adapter.host.manager, watch.scan_folder
        manager.pin(B)
        host.unload_scripts()
        monkeypatch.setattr(watch, "scan_folder", lambda *arguments: time.sleep(0.6) or scan_folder(*arguments))
        host.run_scripts()
        host.serve()
        time.sleep(0.3)
        assert (set(host.sd_models.checkpoints_list), manager.service.store.pinned) == ({A, B, C}, {models / B})


def test_the_hosts_list_follows_the_folder_between_jobs_and_keeps_its_entries(kind, models, monkeypatch):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0.1)
    with start(kind, models) as host:
        listed, catalog = host.sd_models.checkpoints_list, host.adapter.host.manager.catalog
        before = dict(listed)
        catalog.wait_until_known(60)
        host.shared.state.begin()
        shutil.copy(models / B, models / "aa.safetensors")
        (models / D).write_bytes((models / B).read_bytes()[:-9])
        (models / A).unlink()
        (models / C).unlink()
        wait_until(
            lambda: list(catalog.models) == ["aa.safetensors", B, D] and not catalog.find("aa.safetensors").problem
        )
        time.sleep(0.2)
        assert listed == before
        host.shared.state.end()
        wait_until(lambda: list(listed) == [A, "aa.safetensors", B])  # A is in use, and D is not whole.
        assert listed[B] is before[B]

        host.select("aa.safetensors")
        host.draw()
        shutil.copy(models / "aa.safetensors", models / B)
        wait_until(lambda: A not in listed and listed.get(B) not in (None, before[B]))


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_entry_that_is_chosen_just_before_it_would_leave_the_hosts_list_stays(kind, models, monkeypatch, change):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    with start(kind, models) as host:
        listing, entry, answers = host.adapter.host._listing, host.sd_models.checkpoints_list[B], []
        exchange = listing._exchange

        def choose_and_exchange(*entries):
            host.shared.opts.data["sd_model_checkpoint"] = B
            answers.append(exchange(*entries))
            return answers[-1]

        monkeypatch.setattr(listing, "_exchange", choose_and_exchange)
        shutil.copy(models / C, models / "copy.part").replace(models / B) if change == "replaced" else (
            models / B
        ).unlink()
        wait_until(lambda: answers)
        assert host.sd_models.checkpoint_aliases[B] is entry


def test_a_title_from_before_its_file_was_replaced_still_chooses_that_file(kind, models, monkeypatch):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    with start(kind, models) as host:
        listed = host.sd_models.checkpoints_list
        host.select(B)
        host.draw()
        entry, expected = listed[B], host.select(C) or host.draw()
        host.select(A)
        host.draw()
        title, short_hash = entry.title, entry.shorthash  # Reading ahead may give the entry the new file's.
        assert short_hash in title
        shutil.copy(models / C, models / "copy.part").replace(models / B)
        wait_until(lambda: listed.get(B) not in (None, entry) and short_hash not in host.sd_models.checkpoint_aliases)
        assert (host.select(title) or host.draw()) == expected
        assert short_hash not in host.sd_models.checkpoint_aliases


@pytest.mark.parametrize("header_is_read", [False, True])
def test_a_file_that_cannot_be_opened_keeps_no_other_off_the_hosts_list(kind, models, monkeypatch, header_is_read):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0.1)
    monkeypatch.setattr(arrivals, "_STALL_SECONDS", 0)
    monkeypatch.setattr("warmload.manager.catalog.catalog._RETRY_SECONDS", 0.5)
    held = hold_exclusively(monkeypatch, *([] if header_is_read else [models / D]))
    with start(kind, models) as host:
        listed, catalog = host.sd_models.checkpoints_list, host.adapter.host.manager.catalog
        host.shared.state.begin()
        for name in (D, "e.safetensors"):
            shutil.copy(models / B, models / "copy.part").rename(models / name)
        wait_until(lambda: (model := catalog.find(D)) and not model.is_arriving)
        held.add(models / D)
        host.shared.state.end()
        wait_until(lambda: "e.safetensors" in listed)
        assert D not in listed
        held.clear()
        wait_until(lambda: D in listed)


def test_a_new_file_takes_no_short_name_from_another(kind, models, monkeypatch):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    with start(kind, models) as host:
        expected, listed = switch(host, "b"), host.sd_models.checkpoints_list
        (models / "old").mkdir()
        shutil.copy(models / C, models / "copy.part").rename(models / "old" / B)
        (new,) = wait_until(lambda: [info for info in list(listed.values()) if info.name.startswith("old")])
        assert switch(host, "b") == expected
        host.adapter.host.manager.preload(f"old/{B}")
        wait_until(lambda: new.sha256)
        host.adapter.hashes.wait_for(new.filename)
        assert switch(host, "b") == expected


@pytest.mark.parametrize("change", ["renamed", "deleted"])
def test_a_page_that_still_offers_a_vanished_file_gets_a_refusal(kind, models, monkeypatch, change):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    with start(kind, models) as host:
        expected = switch(host, B)
        (models / C).rename(models / D) if change == "renamed" else (models / C).unlink()
        wait_until(lambda: C not in host.sd_models.checkpoints_list)
        assert switch(host, C) == expected
        assert C in host.last_load.error


def test_a_stored_title_with_an_outdated_hash_chooses_the_file_of_its_name(kind, models):
    expected = any_host.stock_image(kind, 1)
    with any_host.start(kind, models, f"{B} [0123456789]") as host:
        assert host.draw() == expected


def test_a_file_that_has_moved_to_a_subfolder_is_found_by_its_old_name(kind, models, monkeypatch):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    with start(kind, models) as host:
        (models / "old").mkdir()
        moved = (models / C).rename(models / "old" / C)
        listed = host.sd_models.checkpoints_list
        wait_until(lambda: C not in listed and len(listed) == 3)
        assert host.sd_models.get_closet_checkpoint_match(C).filename == str(moved)


def test_a_new_file_keeps_its_own_name_from_one_in_another_models_folder(kind, models, tmp_path_factory):
    with start(kind, models) as host:
        other, new = map(host.sd_models.CheckpointInfo, (tmp_path_factory.mktemp("other") / D, models / D))
        host.sd_models.checkpoints_list[f"{D} [0123456789]"] = host.sd_models.checkpoint_aliases[D] = other
        wait_until(lambda: host.adapter.host._listing._exchange(None, new))
        assert host.sd_models.checkpoint_aliases[D] is new


def test_a_client_gets_the_whole_list_although_it_changes_meanwhile(kind, models, monkeypatch):
    def list_slowly():
        for info in listed.values():
            if not (models / "aa.safetensors").exists():
                shutil.copy(models / C, models / "copy.part").rename(models / "aa.safetensors")
                wait_until(lambda: "aa.safetensors" in listed)
            yield info.name

    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    with start(kind, models) as host:
        listed, app = host.sd_models.checkpoints_list, FastAPI()
        app.add_api_route("/sdapi/v1/sd-models", lambda: list(list_slowly()))
        assert TestClient(host.serve(app)).get("/sdapi/v1/sd-models").json() == [A, "aa.safetensors", B, C]
