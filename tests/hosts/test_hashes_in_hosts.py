"""Jobs in each stand-in web UI while a new file's hash is held back."""

import copy
import sys
import threading
from pathlib import Path

import pytest
from support import any_host
from support.any_host import KINDS, content
from support.forks import Fork
from support.waiting import wait_until

from warmload import CheckpointError
from warmload.common.errors import BrokenDownloadError
from warmload.formats.damage import KNOWN_DAMAGE
from warmload.loader import hashing
from warmload.system.identity import FileIdentity

A, B, C = (f"{name}.safetensors" for name in "abc")

pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def folder(kind, tmp_path):
    for seed, name in enumerate((A, B, C), 1):
        (tmp_path / name).write_bytes(content(kind, seed))
    return tmp_path


class Gate:
    """Holds each hash back until somebody waits for it."""

    def __init__(self, monkeypatch):
        self.events, self._open = [], set()
        self._changed, self._holds = threading.Condition(), True
        run, wait = hashing.HashJob.run, hashing.HashJob.wait

        def held_run(job):
            with self._changed:
                self._changed.wait_for(lambda: job in self._open or not self._holds, 60)
            run(job)

        def opening_wait(job, timeout=None):
            with self._changed:
                if not job.is_cancelled:
                    self.events.append(job.path.name)
                self._open.add(job)
                self._changed.notify_all()
            return wait(job, timeout)

        monkeypatch.setattr(hashing.HashJob, "run", held_run)
        monkeypatch.setattr(hashing.HashJob, "wait", opening_wait)

    def sampling(self):
        self.events.append("sampling")

    def open(self):
        with self._changed:
            self._holds = False
            self._changed.notify_all()


@pytest.fixture
def as_in_stock(kind, folder, monkeypatch):
    """Plays with B selected, in stock and then with Warmload. Gives the order of sampling and waits."""

    def outcome(play, warmload):
        with any_host.start(kind, folder, A, warmload=warmload) as host, monkeypatch.context() as patch:
            host.set(samples_filename_pattern="image-{p.sd_model_hash}")
            gate = Gate(patch)
            try:
                host.select(B)
                result = play(host, gate)
            finally:
                gate.open()
            return (result, host.requests.saved, params(host)), gate.events

    def compare(play):
        (expected, _), (found, events) = outcome(play, False), outcome(play, True)
        assert found == expected
        return events

    return compare


def params(host):
    return Path(host.paths.data_path, "params.txt").read_text("utf-8")


def load(host, name):
    if isinstance(host, Fork):
        host.select(name)
        getattr(host.sd_models, "forge_model_reload", lambda: None)()
    else:
        host.second_pass(name)


def test_sampling_comes_first_and_the_infotext_file_name_and_params_equal_stocks(as_in_stock):
    def play(host, gate):
        return host.draw(while_sampling=gate.sampling), host.shared.opts.data.get("sd_checkpoint_hash")

    assert as_in_stock(play) == ["sampling", B]


def test_params_lack_only_the_hash_during_sampling(kind, folder, monkeypatch):
    with any_host.start(kind, folder, A) as host:
        earlier, seen = params(host), []
        Gate(monkeypatch)
        host.select(B)
        host.draw(while_sampling=lambda: seen.append(params(host)))
        assert seen == [earlier if kind == "neo" else f"a lighthouse\nSteps: 1, Model: {B}"]


def test_an_extension_gets_the_hash_from_a_copy_of_the_request(as_in_stock):
    def play(host, gate):
        seen = []
        p = host.request(while_sampling=lambda: seen.append(copy.copy(p).sd_model_hash))
        host.processing.process_images(p)
        return seen, vars(p)["sd_model_hash"]

    as_in_stock(play)


def test_a_nested_job_after_which_the_outer_params_are_put_back(as_in_stock):
    def play(host, gate):
        def detail():
            outer = params(host)
            host.draw(prompt="a face", while_sampling=gate.sampling)
            Path(host.paths.data_path, "params.txt").write_text(outer, "utf-8")

        return host.draw(postprocess_image=detail, while_sampling=gate.sampling)

    assert as_in_stock(play) == ["sampling", "sampling", B]


def test_each_cell_of_a_grid_has_its_own_hash(as_in_stock):
    def play(host, gate):
        p, cells = host.request(while_sampling=gate.sampling), []
        for name in (B, C, B):
            host.select(name)
            cells.append(host.processing.process_images(p := copy.copy(p)))
        return cells

    assert as_in_stock(play) == ["sampling", B, "sampling", C, "sampling"]


@pytest.mark.parametrize(("jobs", "batches"), [(2, 1), (1, 2)])
def test_a_refiner_is_named_with_its_hash_from_its_second_use(as_in_stock, jobs, batches):
    def play(host, gate):
        def refine():
            load(host, B)
            p.extra_generation_params["Refiner"] = p.refiner_checkpoint_info.short_title
            load(host, C)
            gate.sampling()

        for _ in range(jobs):
            host.select(B)
            info = host.sd_models.checkpoint_aliases[C]
            p = host.request(n_iter=batches, refiner_checkpoint_info=info, while_sampling=refine)
            host.processing.process_images(p)

    assert as_in_stock(play) == ["sampling", B, "sampling", C]


@pytest.mark.parametrize("hires", [B, C])
def test_a_hires_checkpoint_that_was_loaded_before_is_named_with_its_hash(as_in_stock, hires):
    def play(host, gate):
        load(host, hires)
        host.select(B)
        return host.draw(hr_checkpoint_info=host.sd_models.checkpoint_aliases[hires], while_sampling=gate.sampling)

    assert as_in_stock(play)[0] == "sampling"


def test_a_job_that_fails_does_not_wait_and_its_params_are_completed_later(as_in_stock):
    def play(host, gate):
        with pytest.raises(ZeroDivisionError):
            host.draw(while_sampling=lambda: 1 / 0)
        gate.open()
        wait_until(lambda: "Model hash" in params(host))

    assert as_in_stock(play) == []


def test_an_interrupted_job_waits_only_if_it_has_an_image(as_in_stock):
    def play(host, gate):
        state = host.shared.state
        load(host, B)
        state.interrupted = True
        assert (host.draw()[0], gate.events) == (None, [])
        state.interrupted = False
        return host.draw(while_sampling=lambda: setattr(state, "interrupted", True))

    assert as_in_stock(play) == [B]


def test_reload_ui_during_sampling_leaves_the_job_its_hash(as_in_stock):
    as_in_stock(lambda host, gate: host.draw(while_sampling=host.unload_scripts))


def test_reload_ui_as_the_hash_ends_leaves_the_next_job_its_hash(kind, folder, monkeypatch):
    expected, stored, drawn = any_host.stock_image(kind, 2), threading.Event(), threading.Event()
    with any_host.start(kind, folder, A) as host:
        gate, label = Gate(monkeypatch), host.adapter.hashes._label

        def late_label(info, models):
            stored.set()
            drawn.wait(0.2)
            label(info, models)

        load(host, B)
        monkeypatch.setattr(host.adapter.hashes, "_label", late_label)
        gate.open()
        assert stored.wait(60)
        host.unload_scripts()
        found = host.sd_models.model_data.sd_model.sd_model_hash
        drawn.set()
    assert found == expected[1]


def test_without_hashing_nothing_waits(as_in_stock):
    def play(host, gate):
        host.shared.cmd_opts.no_hashing = True
        host.select(C)
        return host.draw()

    assert as_in_stock(play) == []


def test_a_request_of_an_unknown_class_waits_before_it_samples(as_in_stock):
    def play(host, gate):
        known = host.processing.StableDiffusionProcessing
        p = host.request(while_sampling=gate.sampling)
        p.__class__ = type("Other", (known,), {"sd_model_hash": None})
        return host.processing.process_images(p)

    assert as_in_stock(play) == [B, "sampling"]


def find_hole(job):
    if job.is_cancelled:  # As a selection's read is by the load. It reads no further.
        return
    KNOWN_DAMAGE.add(job.file, "It has a hole.", None)  # With an offset, any later look would find the file mended.
    raise BrokenDownloadError("It has a hole.")


@pytest.mark.parametrize("in_infotext", [True, False])
def test_no_image_is_saved_from_a_file_in_which_the_hash_finds_a_hole(kind, folder, monkeypatch, in_infotext):
    with any_host.start(kind, folder, A) as host:
        gate = Gate(monkeypatch)
        monkeypatch.setattr(hashing.HashJob, "_hash_the_rest", find_hole)
        host.set(add_model_hash_to_info=in_infotext)
        host.requests.saved.clear()
        host.select(B)
        for _ in range(2):
            with pytest.raises(CheckpointError, match="hole"):
                host.draw(while_sampling=gate.sampling)
        assert (host.requests.saved, gate.events) == ([], ["sampling", B])


def test_a_prefetch_that_was_under_way_does_not_hide_the_hole(kind, folder, monkeypatch):
    with any_host.start(kind, folder, A) as host:
        gate = Gate(monkeypatch)
        monkeypatch.setattr(hashing.HashJob, "_hash_the_rest", find_hole)
        assert isinstance(any_host.switch(host, B), CheckpointError)
        with host.adapter.host.hashing(FileIdentity.of(folder / B)), pytest.raises(CheckpointError, match="hole"):
            host.adapter.hashes.require_no_hole(host.sd_models.checkpoint_aliases[B])
        gate.open()


def test_a_jobs_thread_leaves_no_connection_to_the_hosts_store(kind, folder):
    with any_host.start(kind, folder, A) as host:
        sections, adapter = sys.modules["modules.cache"].sections, host.adapter
        adapter.host.manager.preload(B)
        wait_until(lambda: f"checkpoint/{B}" in sections["hashes"])
        wait_until(lambda: not (adapter.service.prefetcher.jobs() or adapter.service.prefetcher.running))
    assert [thread.name for each in sections.values() for thread in each.connected if not thread.is_alive()] == []


def test_the_hosts_own_field_and_open_are_back_after_unloading(kind, folder):
    with any_host.start(kind, folder, A) as host:
        host.unload_scripts()
        assert vars(host.processing.StableDiffusionProcessing)["sd_model_hash"] is None
        assert "open" not in vars(host.processing)
