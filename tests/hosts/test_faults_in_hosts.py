"""After any fault, a user gets the new model whole, the previous one whole, or a refusal that says why."""

import math
import os
import threading
from contextlib import contextmanager

import pytest
import torch
from support import any_host, faults
from support.any_host import KINDS, content, draw, stock_image, switch
from support.faults import MEMORY_ERRORS, STAGES, STAGES_THAT_READ, injecting, raising
from support.files import write
from support.forks import checkpoint
from support.gpu import DEVICE, FAILS_IN_INFERENCE_MODE, OLD_TORCH
from support.waiting import wait_until

from warmload import CheckpointError
from warmload.loader.load import Load
from warmload.system import stalls
from warmload.transfer import cuda
from warmload.transfer.transfer import Transfer

A, B = "a.safetensors", "b.safetensors"
LORA = 0.5

pytestmark = pytest.mark.parametrize("kind", KINDS)
both_ways = pytest.mark.parametrize("width", [768, 1024], ids=["overwritten", "built anew"])


class Scene:
    """A host that draws with A, and is about to switch to B."""

    def __init__(self, kind, folder, width, monkeypatch):
        self.kind, self.folder, self.width, self.monkeypatch = kind, folder, width, monkeypatch
        self.previous, self.new = stock_image(kind, 1, lora=LORA), stock_image(kind, 2, width, LORA)
        self.replacement = stock_image(kind, 3, width, LORA)
        (folder / A).write_bytes(content(kind, 1))
        (folder / B).write_bytes(content(kind, 2, width))

    @contextmanager
    def running(self):
        with any_host.start(self.kind, self.folder, A) as self.host:
            self.service = self.host.adapter.service
            self.host.adapter.host.manager.catalog.wait_until_known(60)
            self.host.adapter.host.manager.stop()  # Faults are for the load, not for the table.
            self.host.draw(LORA)
            yield self

    def stages(self):
        vae = {"external VAE": (self.host.sd_vae, "load_vae", 1)} if self.kind in ("a1111", "reforge") else {}
        return STAGES | vae | {"the host's own steps": (self.host.timer.Timer, "record", 1)}

    def switch_with(self, stage, fault, times=1):
        """As a job does, which reads nothing on selection."""
        stage = self.stages()[stage]
        self.service.store.evict(self.folder / B)
        if self.kind in ("forge", "neo"):
            with self.service.scheduler.foreground():
                self.host.select(B)
                self.service.prefetcher.cancel()
        with injecting(self.monkeypatch, stage, fault, times) as runs:
            outcome = draw(self.host, LORA) if self.kind in ("forge", "neo") else switch(self.host, B, LORA)
        return outcome if runs else None

    def require_recovery(self):
        assert switch(self.host, A, LORA) == self.previous
        wait_until(lambda: not (self.service.prefetcher.jobs() or self.service.prefetcher.running))
        faults.require_nothing_left(self.service.store, self.folder)
        assert (self.service.is_loading(), self.service.scheduler.is_busy) == (False, False)
        assert not self.host.adapter.transaction.lock._is_owned()

    def require_previous_or_refusal(self, outcome, cause):
        if self.kind in ("forge", "neo"):
            assert isinstance(outcome, Exception)
        else:
            assert outcome == self.previous
            assert self.host.shared.opts.sd_model_checkpoint.startswith(A)
        assert cause in next(load.error for load in self.service.log.reports if load.checkpoint == B)


@pytest.fixture
def width():
    return 768


@pytest.fixture
def scene(kind, tmp_path, width, monkeypatch):
    with Scene(kind, tmp_path, width, monkeypatch).running() as scene:
        yield scene


def each_outcome(scene, stages, fault, times=1):
    """Not every host reaches every stage."""
    reached = 0
    for stage in stages:
        if (outcome := scene.switch_with(stage, fault, times)) is not None:
            reached += 1
            yield outcome
        scene.require_recovery()
    assert reached >= len(stages) - 2


@both_ways
def test_an_error_at_any_stage(scene):
    for outcome in each_outcome(scene, scene.stages(), faults.read_error):
        if outcome != scene.new:  # A fork does without a rehearsal that fails.
            scene.require_previous_or_refusal(outcome, "Input/output error")
    assert switch(scene.host, B, LORA) == scene.new


def test_a_model_that_is_moved_in_mid_load_is_not_used(scene):
    model = scene.host.model if scene.kind == "a1111" else scene.host.model.forge_objects_original.unet.model
    has_moved, write_span = threading.Lock(), Transfer.write

    def move_and_write(transfer, *arguments):
        if len(transfer.tensors) > 1 and has_moved.acquire(blocking=False):
            with torch.inference_mode(next(model.parameters()).is_inference()):
                model._apply(torch.clone)  # What `to` does between RAM and a GPU.
        write_span(transfer, *arguments)

    scene.host.adapter.host.manager.preload(B)
    wait_until(lambda: not scene.service.prefetcher.jobs())
    scene.monkeypatch.setattr(Transfer, "write", move_and_write)
    scene.require_previous_or_refusal(switch(scene.host, B, LORA), "The model was moved")
    assert switch(scene.host, B, LORA) == scene.new


@both_ways
def test_lack_of_memory_at_any_stage_evicts_and_tries_again(scene):
    errors = iter(list(MEMORY_ERRORS.values()) * 9)
    for outcome in each_outcome(scene, scene.stages(), lambda: raising(next(errors))()):
        assert outcome == scene.new
        assert scene.service.store.held_bytes == 0
        assert "Memory ran out" in scene.service.log.reports[1].error


@both_ways
def test_lasting_lack_of_memory_refuses_images_until_a_load_succeeds(scene):
    with injecting(scene.monkeypatch, (Load, "fill", 1), raising(MEMORY_ERRORS["VRAM"]), math.inf):
        outcomes = [switch(scene.host, B), draw(scene.host)]
    assert [outcome for outcome in outcomes if "out of memory" not in str(outcome)] == []
    assert "Memory ran out (CUDA out of memory" in scene.host.last_load.error
    scene.require_recovery()


@pytest.mark.parametrize("change", ["replaced", "shortened", "removed"])
def test_a_changing_file_at_any_stage(scene, change):
    path, content_of = scene.folder / B, lambda seed: content(scene.kind, seed)
    fault = {
        "replaced": lambda: faults.replace_unnoticeably(path, content_of(3)),
        "shortened": lambda: os.truncate(path, 500_000),
        "removed": path.unlink,
    }[change]
    for outcome in each_outcome(scene, STAGES, fault):
        if isinstance(outcome, Exception) or outcome[0] not in (scene.new[0], scene.replacement[0]):
            scene.require_previous_or_refusal(outcome, B)
        path.write_bytes(content_of(2))


def test_a_stalled_mount(scene):
    for stage in ("header", "later read"):
        with faults.stalling(scene.monkeypatch, 1) as hang:
            scene.require_previous_or_refusal(scene.switch_with(stage, hang), "did not answer")
        scene.require_recovery()


def test_interrupt_lets_a_load_finish_unless_it_has_stalled(scene):
    state, batches = scene.host.shared.state, scene.host.requests.batches

    def interrupt():
        state.begin()
        state.interrupted = True

    def draw_all_the_same(p):  # The image shows what was loaded.
        state.interrupted = False
        return batches(p)

    scene.monkeypatch.setattr(scene.host.requests, "batches", draw_all_the_same)
    for outcome in each_outcome(scene, STAGES_THAT_READ, interrupt):
        assert outcome == scene.new
        state.end()
    interrupt()
    scene.monkeypatch.setattr(stalls, "SECONDS_IF_INTERRUPTED", 1)
    with faults.stalling(scene.monkeypatch, math.inf) as hang:
        scene.require_previous_or_refusal(scene.switch_with("later read", hang), "did not answer")
    state.end()
    scene.require_recovery()


def test_an_exit_that_no_host_catches_leaves_no_mixture(scene):
    with pytest.raises(SystemExit):
        scene.switch_with("write", raising(SystemExit))
    assert draw(scene.host, LORA) == scene.new


@both_ways
def test_lack_of_memory_after_the_model_is_in_service_repeats_the_whole_load(scene):
    announced = []
    with injecting(scene.monkeypatch, (scene.host.script_callbacks, "ordered_callbacks", 1), raising(MemoryError)):
        scene.host.script_callbacks.model_loaded.append(announced.append)
        assert switch(scene.host, B, LORA) == scene.new
    assert announced[-1] is scene.host.model
    assert "had kept" not in " ".join(scene.host.last_load.notes)


def test_an_error_in_another_extensions_callback(scene):
    scene.host.script_callbacks.model_loaded.append(lambda model: 1 / 0)
    assert switch(scene.host, B, LORA) == scene.new
    scene.require_recovery()


def test_reload_ui_at_any_stage(scene):
    threads = []

    def reload_ui():
        threads.append(thread := threading.Thread(target=scene.host.unload_scripts))
        thread.start()
        thread.join(0.05)

    for stage in ("header", "prepare", "later read", "finish"):
        assert scene.switch_with(stage, reload_ui) == scene.new
        threads.pop().join()
        scene.host.run_scripts()
        scene.require_recovery()


def test_failed_pinning(kind, tmp_path, gpu, monkeypatch):
    if kind != "a1111" and FAILS_IN_INFERENCE_MODE:
        pytest.skip(OLD_TORCH)
    scene, images = Scene(kind, tmp_path, 768, monkeypatch), []
    monkeypatch.setattr(cuda, "pinned_bytes", lambda nbytes: raising(MEMORY_ERRORS["VRAM"])())
    monkeypatch.setattr(gpu, "cudaHostRegister", lambda *args: 2)
    for warmload in (False, True):
        with any_host.start(kind, scene.folder, A, device=DEVICE, warmload=warmload) as host:
            images.append([switch(host, name) for name in (B, A, B)])
            notes = host.last_load.notes if warmload else ()
    assert images[0] == images[1]
    assert "refused pinned memory" in " ".join(notes)


@pytest.mark.parametrize("name", ["cut.safetensors", "zeros.safetensors", "page.ckpt", "lora.safetensors"])
def test_a_bad_start_up_checkpoint_leaves_the_others_selectable(kind, tmp_path, name):
    expected, whole = stock_image(kind, 1), content(kind, 1)
    (tmp_path / A).write_bytes(whole)
    write(tmp_path / name, {"lora_unet_a.lora_up.weight": checkpoint(1)["cond_stage_model.projection"]})
    bad = {"cut": whole[:-9], "zeros": whole[:9999].ljust(len(whole), b"\0"), "page": b"<html>"}
    (tmp_path / name).write_bytes(before := bad.get(name.partition(".")[0]) or (tmp_path / name).read_bytes())
    with any_host.start(kind, tmp_path, name) as host:
        assert isinstance(refusal := draw(host), CheckpointError)
        assert str(refusal).startswith(name)
        assert switch(host, A) == expected
    assert (tmp_path / name).read_bytes() == before
