"""What the tab's buttons do in the stand-in of each web UI."""

import os
import sys
import time
from types import SimpleNamespace

import pytest
from support import any_host
from support.add_ons import studio
from support.any_host import KINDS
from support.waiting import wait_until

A, B, C = (f"{name}.safetensors" for name in "abc")

pytestmark = [pytest.mark.parametrize("kind", KINDS), pytest.mark.usefixtures("short_waits")]


def post(ui, route, **body):
    return ui.client.post(f"/warmload/v1/panel/{route}", json=body)


def poll(ui):
    return ui.client.get("/warmload/v1/panel").json()


def switch(ui, name):
    assert post(ui, "switch", checkpoint=name).is_success
    wait_until(lambda: ui.manager.switcher.current is None)
    return ui.host.draw()


def test_switch_selects_and_loads_a_replaced_file(kind, tmp_path, monkeypatch):
    expected = [any_host.stock_image(kind, seed) for seed in (2, 3)]
    with studio(kind, tmp_path) as ui:
        assert switch(ui, B) == expected[0]
        assert poll(ui)["dropdown"]["chosen"].startswith(B)
        assert ui.host.shared.opts.saved["sd_model_checkpoint"].startswith(B)
        (tmp_path / "new").write_bytes(any_host.content(kind, 3))
        os.replace(tmp_path / "new", tmp_path / "checkpoints" / B)
        wait_until(lambda: poll(ui)["dropdown"]["remark"] == "Its file has been replaced.")
        prompts = ["encoded by the earlier file", None]
        request = SimpleNamespace(cached_c=prompts)
        monkeypatch.setattr(ui.host.processing, "StableDiffusionProcessingTxt2Img", request, raising=False)
        assert (switch(ui, B), prompts[0]) == (expected[1], None)
        assert poll(ui)["dropdown"]["remark"] == ""


def test_a_switch_outlives_a_job_that_puts_its_checkpoint_back(kind, tmp_path):
    expected = any_host.stock_image(kind, 2)
    with studio(kind, tmp_path) as ui:
        with ui.host.call_queue.queue_lock:
            assert post(ui, "switch", checkpoint=B).is_success
            wait_until(lambda: ui.manager.switcher.current == B)
            time.sleep(0.1)
            ui.host.shared.opts.data["sd_model_checkpoint"] = A
        wait_until(lambda: ui.manager.switcher.current is None)
        assert ui.host.draw() == expected


def test_a_renamed_model_stays_active_warm_and_hashed(kind, tmp_path, reads):
    with studio(kind, tmp_path) as ui:
        expected = ui.host.draw()
        wait_until(
            lambda: A in ui.warm and ui.manager.catalog.is_scanned and len(ui.manager.host._listing._followed) == 2
        )
        (tmp_path / "checkpoints" / A).rename(tmp_path / "checkpoints" / C)
        wait_until(lambda: C in ui.warm and C in ui.host.sd_models.checkpoint_aliases)
        assert {row.name: row.state for row in ui.manager.rows()} == {B: "cold", C: "active"}
        assert poll(ui)["dropdown"]["remark"] == f"Its file has been renamed to {C}."
        reads.clear()
        ui.host.adapter.hashes._computed.clear()
        assert (
            switch(ui, C),
            reads,
            ui.host.adapter.hashes._computed.keys() - {ui.service.loaded[tmp_path / "checkpoints" / C]},
        ) == (expected, [], set())


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_the_hosts_other_name_for_a_file_shares_its_entry_and_hash(kind, tmp_path, reads, monkeypatch):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / A).write_bytes(any_host.content(kind, 1))
    (tmp_path / "checkpoints" / C).symlink_to(A)
    with studio(kind, tmp_path) as ui:
        expected = ui.host.draw()
        any_host.switch(ui.host, B)
        ui.manager.catalog.wait_until_known(60)
        reads.clear()
        monkeypatch.setattr(sys.modules["warmload.hosts.webui.hashes"], "HashJob", None)
        assert (any_host.switch(ui.host, C), reads, ui.warm, ui.host.hashes.files_read) == (expected, [], {A, B}, [])
        assert {row.name: row.state for row in ui.manager.rows()} == {A: "active", B: "warm"}


def test_a_refused_choice_is_an_alert_on_every_tab(kind, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / C).write_bytes(any_host.content(kind, 3)[:-99])
    with studio(kind, tmp_path) as ui:
        any_host.switch(ui.host, C)
        assert "is truncated" in ui.client.get("/warmload/v1/panel?shown=false").json()["sections"]["alerts"][1]
        assert poll(ui)["dropdown"]["chosen"].startswith(A)
        post(ui, "dismiss", checkpoint=C)
        assert poll(ui)["sections"]["alerts"][1] == ""


@pytest.mark.usefixtures("slow_drive")
def test_the_buttons_change_the_hosts_settings_only_where_its_own_page_may(kind, tmp_path):
    staging = {"folder": str(tmp_path / "fast"), "limit": "1"}
    requests = {"budget": {"budget": "2"}, "stage": staging, "unstage": {"remove": True}, "switch": {"checkpoint": B}}
    with studio(kind, tmp_path) as ui:
        flags, options = vars(ui.host.shared.cmd_opts), ui.host.shared.opts
        assert [post(ui, route, **requests[route]).status_code for route in ("budget", "stage")] == [200, 200]
        assert (options.saved["warmload_ram_budget"], options.saved["warmload_staging_folder"]) == (
            "2",
            staging["folder"],
        )
        for flag, value, routes in [
            ("freeze_settings", True, requests),
            ("freeze_settings_in_sections", "ui, warmload", ["budget", "stage", "unstage"]),
            ("freeze_specific_settings", "warmload_ram_budget,sd_model_checkpoint", ["budget", "switch"]),
            ("hide_ui_dir_config", True, ["stage", "unstage"]),
        ]:
            flags[flag] = value
            for route in routes:
                assert f"--{flag.replace('_', '-')}," in post(ui, route, **requests[route]).json()["detail"]
            assert ui.client.get("/warmload/v1/panel/staging").is_success == ("stage" not in routes)
            flags[flag] = None
        assert (ui.service.staging.folder.path, poll(ui)["dropdown"]["chosen"][: len(A)]) == (tmp_path / "fast", A)


def test_the_check_runs_and_gives_way_to_generate(kind, tmp_path, reads):
    with studio(kind, tmp_path) as ui:
        expected, checkup = ui.host.draw(), ui.manager.checkup
        ui.manager.catalog.wait_until_known(60)
        wait_until(lambda: post(ui, "check", check=True).is_success)
        wait_until(lambda: "passed, 0 failed" in poll(ui)["sections"]["check"][1])
        assert "| RAM cache | pass |" in ui.client.get("/warmload/v1/panel/check").json()["report"]

        reads.before = lambda name: wait_until(lambda: checkup.latest.findings.stopped_because)
        assert post(ui, "check", check=True).is_success
        seen = []
        assert ui.host.draw(while_sampling=lambda: seen.append(checkup.is_running)) == expected
        assert (set(seen), "gave way" in checkup.latest.findings.summary) == ({False}, True)
