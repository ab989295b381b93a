import logging
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from support.add_ons import lora, on_slow_drive, studio
from support.any_host import KINDS
from support.gpu import DEVICE, FAILS_IN_INFERENCE_MODE, OLD_TORCH

from warmload.timing.job_log import KEPT_JOBS

_PAUSE = 0.25  # Enough for a verdict.

on_gpu = pytest.mark.skipif(FAILS_IN_INFERENCE_MODE, reason=OLD_TORCH)


def slowed(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (time.sleep(_PAUSE), original(*args, **kwargs))[1])


def causes(ui):
    return {verdict["cause"]: verdict["remedy"] for verdict in ui.last_job["verdicts"]}


@pytest.mark.parametrize("kind", KINDS)
def test_the_phases_add_up_and_name_the_queue_the_load_and_an_extension(kind, tmp_path, monkeypatch):
    with studio(kind, tmp_path) as ui:
        ui.host.set(sd_model_checkpoint="b.safetensors")
        if kind in ("forge", "neo"):
            ui.host.select("b.safetensors")
        elif kind == "reforge":
            ui.host.shared.opts.data["sd_model_checkpoint"] = "b.safetensors"
        queued_at, runner = time.time() - 3, ui.host.scripts.ScriptRunner()
        progress = SimpleNamespace(pending_tasks={"task(1)": queued_at, "stale": 1}, current_task="task(1)")
        monkeypatch.setitem(sys.modules, "modules.progress", progress)
        runner.scripts = [SimpleNamespace(filename="/ui/extensions/sleepy/scripts/main.py")]

        def work():
            for _ in runner.ordered_scripts("process"):
                time.sleep(0.02)

        began = []
        ui.job(work, while_sampling=lambda: began.append(time.time()))
        job = ui.last_job
        phases = {phase["name"]: phase for phase in job["phases"]}
        assert list(phases)[:2] == ["Wait in the queue", "Load b.safetensors"]
        assert list(phases)[-2:] == ["Run the extension sleepy", "Not attributed"]
        assert sum(phase["seconds"] for phase in phases.values()) == pytest.approx(job["seconds"])
        assert job["started_at"] == pytest.approx(queued_at, abs=1e-3)
        assert 3.02 <= job["seconds"] <= began[0] - queued_at + 0.05
        assert [(file["name"], file["role"]) for file in job["files"]] == [("b.safetensors", "checkpoint")]


def test_a_load_in_mid_job_is_a_later_wait(tmp_path):
    with studio("a1111", tmp_path) as ui:
        ui.job(while_sampling=lambda: ui.host.second_pass("b.safetensors"))
        assert [phase["name"] for phase in ui.last_job["later_waits"]] == ["Load b.safetensors"]
        assert "Load b.safetensors" not in [phase["name"] for phase in ui.last_job["phases"]]


@pytest.mark.parametrize("drive", ["fast", "slow"])
def test_jobs_that_waited_for_nothing_print_nothing_and_push_out_no_other(tmp_path, caplog, monkeypatch, drive):
    if drive == "slow":
        on_slow_drive(monkeypatch)
    monkeypatch.setattr("warmload.timing.timeline._NOTABLE_SECONDS", 60)
    with studio("a1111", tmp_path) as ui:
        torch.save({"conv.weight": torch.ones(300, 300)}, upscaler := ui.root / "ESRGAN" / "4x.pth")
        upscale = partial(ui.read, upscaler, lambda name: torch.load(name, map_location="cpu", weights_only=True))
        upscale()
        ui.job(lambda: ui.host.second_pass("b.safetensors"))
        ui.job()  # It goes back to the first checkpoint.
        caplog.clear()
        with caplog.at_level(logging.INFO):
            for _ in range(KEPT_JOBS + 1):
                upscale()
        jobs = ui.client.get("/warmload/v1/jobs").json()
        assert [record for record in caplog.records if "armload" in record.name] == []
        assert "b.safetensors" in [file["name"] for job in jobs for file in job["files"]]


def test_a_failed_job_does_not_run_on_into_the_next(tmp_path):
    with studio("a1111", tmp_path) as ui:
        ui.host.shared.state.begin()  # The web UI never ends it.
        with pytest.raises(ZeroDivisionError):
            ui.host.draw(while_preparing=lambda: 1 / 0)
        began = time.time()
        ui.host.draw()
        assert ui.last_job["started_at"] >= began


def test_the_verdict_on_an_add_on_on_a_slow_drive(tmp_path, monkeypatch, reads):
    on_slow_drive(monkeypatch)
    with studio("neo", tmp_path) as ui:
        reads.before = lambda name: time.sleep(_PAUSE * name.startswith("style"))
        path = ui.add("style", lora(1))
        ui.read(path, safetensors.torch.load_file)
        assert "--lora-dirs" in causes(ui)["add-on"]
        assert "style.safetensors (LoRA): from disk" in ui.client.get("/warmload/v1/panel/report").json()
        (verdict,) = ui.last_job["verdicts"]
        assert "Pin it</button>" in ui.client.get("/warmload/v1/panel").json()["sections"]["wait"][1]
        ui.service.store.clear()
        ui.client.post("/warmload/v1/pin", json={"checkpoint": verdict["subject"], "role": verdict["role"]})
        ui.rest()
        assert ui.last_job["verdicts"][0]["is_remedied"]
        ui.read(path, safetensors.torch.load_file)
        assert causes(ui) == {}


@pytest.mark.parametrize(("kind", "setting"), [("forge", "Low Bits"), ("neo", "Low Bits"), ("reforge", "high-vram")])
def test_the_verdict_on_loras_that_are_merged_at_every_image(kind, setting, tmp_path, monkeypatch):
    with studio(kind, tmp_path) as ui:
        slowed(monkeypatch, ui.host.layers, "merge")
        monkeypatch.setattr("warmload.timing.job_verdicts.WORTH_SECONDS", _PAUSE)

        def job(hires_lora):
            ui.job(lora=1, prompt="<lora:style:1>", while_sampling=lambda: ui.host.draw(hires_lora))
            return causes(ui).get("merge")

        assert job(None) is None
        assert setting in job(None)
        assert job(1) is None


@on_gpu
@pytest.mark.parametrize(("kind", "setting"), [("forge", "GPU Weights"), ("neo", "--reserve-vram")])
def test_the_verdict_on_weights_that_move_at_every_image(kind, setting, tmp_path, monkeypatch, gpu):
    with studio(kind, tmp_path, device=DEVICE) as ui:
        ui.job()
        assert causes(ui) == {}
        slowed(monkeypatch, ui.host.layers, "move")
        patcher, verdicts = ui.host.model.forge_objects_original.unet, []
        for _ in range(2):
            if kind == "neo":
                patcher.unpatch_model(patcher.offload_device)
            else:
                ui.host.module("backend.memory_management").unload_all_models()
            ui.job()
            verdicts.append(causes(ui).get("move"))
        assert verdicts[0] is None
        assert setting in verdicts[1]
        ui.job()  # With that setting, the web UI leaves the model in VRAM.
        assert "move" not in causes(ui)


@on_gpu
@pytest.mark.parametrize("kind", ["neo", "reforge"])
def test_other_loras_do_not_take_the_model_to_ram(kind, tmp_path, monkeypatch, gpu):
    images, moves = [], []
    for is_on in True, False:
        with studio(kind, tmp_path, device=DEVICE) as ui:
            ui.host.set(warmload_enabled=is_on)
            ui.host.draw(1)
            move, devices = ui.host.layers.move, []
            monkeypatch.setattr(ui.host.layers, "move", lambda m, to, f=move, seen=devices: (seen.append(to), f(m, to)))
            images.append([ui.host.switch("b.safetensors", lora=1), ui.host.draw(2), ui.host.draw()])
            moves.append(ui.host.devices.cpu in devices)
    assert (images[0], moves) == (images[1], [False, True])
