"""A file with a hole, which shows only in mid-read, in each stand-in web UI."""

import pytest
from support import any_host, forks
from support import host as a1111
from support.any_host import KINDS, content, draw, stock_image, switch
from support.files import write

from warmload import CheckpointError
from warmload.common.units import KIB
from warmload.system.memory import SystemMemory

A, B = "a.safetensors", "b.safetensors"
CAUSE = "has 131 kB of zeros after its first 131 kB, as an unfinished download does"


def with_hole(whole):
    return whole[: 128 * KIB] + bytes(128 * KIB) + whole[256 * KIB :]


@pytest.fixture
def folder(kind, tmp_path):
    (tmp_path / A).write_bytes(content(kind, 1))
    (tmp_path / B).write_bytes(with_hole(content(kind, 2)))
    return tmp_path


@pytest.mark.parametrize("kind", KINDS)
def test_it_never_draws_is_read_once_and_is_shown_in_the_table(kind, folder, reads):
    previous, mended = stock_image(kind, 1), stock_image(kind, 2)
    with any_host.start(kind, folder, A) as host:
        manager = host.adapter.host.manager
        for is_second_try in (False, True):
            reads.clear()
            outcome = switch(host, B)
            assert outcome == previous or CAUSE in str(outcome)
            assert CAUSE in next(load.error for load in host.adapter.service.log.reports if load.checkpoint == B)
            assert (B in reads) != is_second_try
            assert switch(host, A) == previous
        (row,) = manager.rows([manager.catalog.models[B]])
        assert (CAUSE in row.problem, row.ram_bytes) == (True, 0)
        (folder / B).write_bytes(content(kind, 2))
        assert switch(host, B) == mended


@pytest.mark.parametrize("kind", ["forge"])
def test_a_file_too_large_for_ram_is_checked_by_its_hash(kind, folder, monkeypatch):
    with forks.start(kind, folder) as host:
        host.set(warmload_ram_budget="0")
        monkeypatch.setattr("warmload.loader.load.measure_memory", lambda *untouched: SystemMemory(16 * 10**9, 0))
        assert CAUSE in str(switch(host, B))
        assert CAUSE in str(draw(host))


@pytest.mark.parametrize("kind", ["a1111", "reforge"])
def test_an_external_vae(kind, folder):
    prefix = "first_stage_model."
    weights = {key.removeprefix(prefix): value for key, value in a1111.checkpoint(8).items() if key.startswith(prefix)}
    vae = write(folder / "own.vae.safetensors", weights)
    vae.write_bytes(with_hole(vae.read_bytes()))
    expected = stock_image(kind, 1)
    with any_host.start(kind, folder, A) as host:
        host.set(sd_vae=str(vae))
        with pytest.raises(CheckpointError, match=CAUSE):
            host.sd_vae.reload_vae_weights() if kind == "a1111" else host.sd_vae.load_vae(host.model)
        host.set(sd_vae=None)
        assert draw(host) == expected
