"""Reading ahead, staging and converting, in the stand-in of each web UI."""

import hashlib
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
import torch
from fastapi.testclient import TestClient
from support import forks
from support import host as a1111
from support.files import noise, write, write_shards
from support.waiting import wait_until

from warmload import CheckpointError
from warmload.loader import hashing
from warmload.manager.errors import RefusedError

A, B, C, D = (f"{name}.safetensors" for name in "abcd")

pytestmark = pytest.mark.parametrize("kind", ["a1111", "forge", "neo", "reforge"])


@pytest.fixture
def models(tmp_path, kind):
    for seed, name in enumerate((A, B, C)):
        write(tmp_path / name, (a1111 if kind == "a1111" else forks).checkpoint(seed))
    return tmp_path


@contextmanager
def start(kind, models, **setup):
    with a1111.start(models, A, **setup) if kind == "a1111" else forks.start(kind, models, **setup) as host:
        host.serve()
        host.select(A)
        host.draw()
        yield host


def finish_reading(host):
    wait_until(lambda: not host.adapter.service.prefetcher.jobs())


def draw_grid(host, names, while_sampling, label="Checkpoint name"):
    state = host.shared.state
    state.begin()
    state.xyz_plot_x = SimpleNamespace(axis=SimpleNamespace(label="Seed"), values=[1])
    state.xyz_plot_y = SimpleNamespace(axis=SimpleNamespace(label=label), values=names)
    try:
        return [host.select(name) or host.draw(while_sampling=while_sampling) for name in names]
    finally:
        state.end()


@pytest.mark.parametrize("budget", ["1", "0.003"])
@pytest.mark.usefixtures("no_guesses")
def test_a_grids_next_checkpoint_is_read_while_the_current_one_samples(kind, models, reads, budget):
    with start(kind, models, warmload=False) as host:
        expected = draw_grid(host, [A, B, A, C], lambda: None)
    with start(kind, models) as host:
        host.set(warmload_ram_budget=budget)
        reads.clear()
        read_by_then = []
        images = draw_grid(host, [A, B, A, C], lambda: finish_reading(host) or read_by_then.append(set(reads)))
        assert (images, host.hashes.files_read) == (expected, [])
        assert read_by_then == [{B}, {B}, {B, C}, {B, C}]
        assert [load.source for load in host.adapter.service.log.reports[:3]] == ["ram"] * 3
        assert "while an earlier image was sampled" in host.last_load.notes[-1]


def test_a_grid_that_has_ended_is_forgotten(kind, models, reads):
    def interrupt():
        raise InterruptedError

    with start(kind, models) as host:
        with pytest.raises(InterruptedError), host.adapter.service.scheduler.foreground():
            draw_grid(host, [A, B], interrupt)
        host.draw(while_sampling=lambda: finish_reading(host))
        assert (B in reads, [each.name for each in host.adapter.host.manager.outlook.order]) == (False, [A])


@pytest.mark.usefixtures("no_guesses")
def test_the_refiner_and_hires_checkpoints_are_read_only_after_the_hosts_own_files(kind, models, reads):
    with start(kind, models) as host:
        reads.clear()
        seen = []
        host.draw(
            refiner_checkpoint=C,
            enable_hr=True,
            hr_checkpoint_name=B,
            while_preparing=lambda: time.sleep(0.3) or seen.append(list(reads)),
            while_sampling=lambda: finish_reading(host) or seen.append(list(dict.fromkeys(reads))),
        )
        assert seen == [[], [C, B]]


def test_nothing_is_read_for_a_hires_pass_that_is_off_or_when_warmload_is(kind, models, reads):
    with start(kind, models) as host:
        reads.clear()
        host.draw(enable_hr=False, hr_checkpoint_name=B, while_sampling=lambda: finish_reading(host))
        host.set(warmload_enabled=False)
        host.draw(refiner_checkpoint=C, while_sampling=lambda: finish_reading(host))
        assert reads == []


def test_without_reading_ahead_a_rotation_of_three_where_two_fit_is_warm_two_times_in_three(kind, models):
    with start(kind, models) as host:
        host.set(warmload_ram_budget="0.003", warmload_read_ahead=False)
        for name in [B, C, A] * 4:
            host.select(name)
            finish_reading(host)
            host.draw()
        assert [load.source for load in host.adapter.service.log.reports[:6]].count("ram") == 4


def test_a_pinned_model_is_warm_and_hashed_after_reload_ui(kind, models):
    with start(kind, models) as host:
        host.adapter.host.manager.pin(B)
        finish_reading(host)
        host.unload_scripts()
        host.adapter.service.store.clear()
        host.run_scripts()
        host.serve()
        wait_until(lambda: [row.state for row in host.adapter.host.manager.rows()] == ["active", "warm", "cold"])
        host.select(B)
        host.draw()
        assert (host.last_load.source, host.hashes.files_read) == ("ram", [])


def test_the_rest_of_a_hash_waits_for_the_hosts_own_reads(kind, models, monkeypatch):
    write(models / D, {"model_ema.all": noise(300_000)} | (a1111 if kind == "a1111" else forks).checkpoint(4))
    with start(kind, models) as host:
        hash_reads, read_at = [], hashing.read_at

        def read_and_start_a_job(*arguments):
            hash_reads.append(host.shared.state.begin())
            read_at(*arguments)

        monkeypatch.setattr(hashing, "read_at", read_and_start_a_job)
        host.adapter.host.manager.preload(D)
        wait_until(lambda: hash_reads)
        time.sleep(0.3)
        assert len(hash_reads) == 1
        monkeypatch.setattr(hashing, "read_at", read_at)
        host.shared.state.end()
        wait_until(lambda: host.sd_models.checkpoint_aliases[D].sha256)


@pytest.mark.parametrize("name", [D, "old.ckpt"])
@pytest.mark.usefixtures("slow_drive")
def test_after_a_restart_a_staged_copy_gives_the_originals_image_and_hash(kind, models, tmp_path_factory, reads, name):
    tensors = (a1111 if kind == "a1111" else forks).checkpoint(7, dtype=torch.float32)
    tensors["model_ema.all"] = noise(200_000)
    write(models / name, tensors) if name == D else torch.save(tensors, models / name)
    staging = {"warmload_staging_folder": str(tmp_path_factory.mktemp("fast"))}
    with start(kind, models, warmload=False) as host:
        expected = host.select(name) or host.draw()
    for source in ("disk", "staged"):
        with start(kind, models) as host:
            host.set(**staging)
            reads.clear()
            assert (host.select(name) or host.draw(), host.last_load.source) == (expected, source)
            assert host.adapter.service.staging.wait(60)
            assert source == "disk" or name not in reads
            assert host.model.sd_checkpoint_info.sha256 == hashlib.sha256((models / name).read_bytes()).hexdigest()
            assert host.hashes.files_read == []
            assert not host.adapter.hashes.is_pending(str(models / name))


def test_a_bad_staging_setting_is_shown_and_stages_nothing(kind, models):
    with start(kind, models) as host:
        host.set(warmload_staging_folder=str(models / "fast"))
        assert "inside a models folder" in host.adapter.host.manager.notices()[0]
        assert host.adapter.service.staging is None


def test_a_sharded_checkpoint_is_offered_for_merging_and_one_shard_is_refused(kind, models):
    index = "xl/model.safetensors.index.json"
    write_shards(models / "xl", (a1111 if kind == "a1111" else forks).checkpoint(1))
    with start(kind, models) as host:
        expected, manager = host.select(B) or host.draw(), host.adapter.host.manager
        with pytest.raises(RefusedError, match="needs a checkpoint in one file"):
            manager.preload(index)
        assert [(row.name, row.conversion) for row in manager.rows() if row.shards] == [(index, "merge")]
        manager.optimiser.start(manager.listed(index))
        wait_until(lambda: "xl.safetensors" in host.sd_models.checkpoint_aliases)
        assert not [name for name in host.sd_models.checkpoint_aliases if "index" in name]
        assert (host.select("xl.safetensors") or host.draw())[0] == expected[0]  # The hash is its own.

        (shard := host.sd_models.CheckpointInfo(models / "xl" / "model-00001-of-00003.safetensors")).register()
        with suppress(CheckpointError):  # Forge turns it down on selection, and raises nothing.
            host.select(shard.title)
        assert "is one shard of a model" in host.last_load.error


@pytest.mark.parametrize("vae", ["d-anime.pt", "d.vae.pt"], ids=["listed", "new"])
def test_an_optimised_file_keeps_the_vae_that_the_host_pairs_with_the_original(kind, models, monkeypatch, vae):
    write(models / D, (a1111 if kind == "a1111" else forks).checkpoint(4, dtype=torch.float32))
    with start(kind, models) as host:
        (models / "d.vae.pt").touch()
        vaes = {str(models / D): f"models/VAE/{vae}"} if vae == "d-anime.pt" else {}
        manager = host.adapter.host.manager
        monkeypatch.setattr(host.sd_vae, "find_vae_near_checkpoint", vaes.get, raising=False)
        manager.optimiser.start(manager.listed(D))
        assert wait_until(lambda: manager.optimiser.outcome)[1]
        cards = [card.read_text() for card in models.glob("d-fp16.json")]
        assert cards == ([] if kind in ("forge", "neo") else [f'{{"vae": "{vae}"}}'])


def test_without_a_page_its_accounts_guard_the_routes(kind, models):
    with start(kind, models) as host:
        vars(host.shared.cmd_opts).update(nowebui=True, gradio_auth="ann:secret")
        client = TestClient(host.serve())
        logins = None, ("ann", "wrong"), ("ann", "secret")
        assert [client.get("/warmload/v1/models", auth=login).status_code for login in logins] == [401, 401, 200]
