"""With Warmload, a fork's own readers leave a file alone when they fail, and say why."""

import errno
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.files import noise, write
from support.forks import checkpoint, start

from warmload import CheckpointError
from warmload.loader.load import Load

each_fork = pytest.mark.parametrize("kind", ["forge", "neo", "reforge"])
NO_COMMIT = OSError("The paging file is too small for this operation to complete. (os error 1455)")


@pytest.fixture
def folder(tmp_path):
    whole = write(tmp_path / "whole.safetensors", {"weight": noise(1000)})
    torch.save({"weight": noise(1000)}, tmp_path / "whole.pt")
    (tmp_path / "cut.safetensors").write_bytes(whole.read_bytes()[:-100])
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:-100])
    (tmp_path / "page.pt").write_text("<html>Sign in</html>")
    (tmp_path / "odd.pt").write_bytes(b"\x80\x02\xff")
    (tmp_path / "cut.pt.corrupted").write_text("An earlier one, which the hosts delete.")
    return tmp_path


def models_in(folder):
    return {path.name: path.read_bytes() for pattern in ("*.pt*", "*.safetensors*") for path in folder.glob(pattern)}


def failing_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_the_stand_in_renames_without_warmload(folder):
    with start("forge", folder, warmload=False), pytest.raises(BufferError):
        safetensors.torch.load_file(str(folder / "cut.safetensors"))
    assert (folder / "cut.safetensors.corrupted").exists()


@each_fork
def test_no_way_of_calling_a_reader_renames_a_file(kind, folder):
    before, early = models_in(folder), {}

    def as_earlier_extensions_do(host):
        early.update(load=torch.load, load_file=safetensors.torch.load_file)
        torch.load = lambda *args, **kwargs: early["load"](*args, **kwargs)

    calls = [
        ("cut.safetensors", "is truncated", lambda name: safetensors.torch.load_file(name)),
        ("cut.safetensors", "is truncated", lambda name: early["load_file"](filename=name)),
        ("cut.pt", "is truncated", lambda name: torch.load(name, weights_only=True)),
        ("cut.pt", "is truncated", lambda name: early["load"](f=name, weights_only=True)),
        ("cut.pt", "is truncated", lambda name: early["load"](Path(name), weights_only=True)),
        ("page.pt", "is a web page", lambda name: torch.load(name, weights_only=True)),
        ("odd.pt", "was left as it is", lambda name: torch.load(name, weights_only=True)),
        ("absent.pt", "was not found", lambda name: torch.load(name, weights_only=True)),
    ]
    with start(kind, folder, prepare=as_earlier_extensions_do), ThreadPoolExecutor(1) as thread:
        for name, cause, call in calls:
            with pytest.raises(CheckpointError, match=f"{name} {cause}"):
                thread.submit(call, str(folder / name)).result()
        assert torch.equal(torch.load(str(folder / "whole.pt"), weights_only=True)["weight"], noise(1000))
        with pytest.raises(EOFError):
            torch.load(io.BytesIO(), weights_only=True)
    assert models_in(folder) == before


@each_fork
@pytest.mark.parametrize(
    "error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate"), RuntimeError("CUDA out of memory"), NO_COMMIT]
)
def test_lack_of_memory_is_not_taken_for_damage(kind, folder, monkeypatch, error):
    before = models_in(folder)
    monkeypatch.setattr(safetensors.torch, "safe_open", failing_with(error))
    with start(kind, folder), pytest.raises(MemoryError, match=r"whole\.safetensors") as raised:
        safetensors.torch.load_file(str(folder / "whole.safetensors"))
    assert str(error) in str(raised.value)
    assert models_in(folder) == before


def test_neos_reader_does_not_call_a_file_corrupt_when_memory_runs_out(folder, monkeypatch):
    def import_reader(host):
        host.processing.load_torch_file = partial(host.module("backend.utils").load_torch_file, return_metadata=True)

    with start("neo", folder, prepare=import_reader) as host:
        host.unload_scripts()
        host.run_scripts()
        monkeypatch.setattr(host.readers, "read", failing_with(NO_COMMIT))
        for module in (host.processing, host.module("backend.utils")):
            with pytest.raises(MemoryError, match=r"whole\.safetensors.*paging file"):
                module.load_torch_file(str(folder / "whole.safetensors"))


@each_fork
@pytest.mark.parametrize("state", ["stepped down", "switched off", "reloading", "reloaded"])
def test_files_are_safe_whatever_warmload_does_otherwise(kind, folder, state):
    def change_a_seam(host):
        if state == "stepped down":
            host.timer.__file__ = __file__

    before = models_in(folder)
    with start(kind, folder, prepare=change_a_seam) as host:
        assert ("loads by itself" in " ".join(host.adapter.host.limitations)) == (state == "stepped down")
        host.set(warmload_enabled=state != "switched off")
        if state.startswith("reload"):
            host.unload_scripts()
        if state == "reloaded":
            host.run_scripts()
        with pytest.raises(CheckpointError, match="truncated"):
            safetensors.torch.load_file(str(folder / "cut.safetensors"))
    assert models_in(folder) == before


def test_an_unknown_guard_is_reported(folder):
    def change_the_guard(host):
        host.module("modules_forge.patch_basic").__file__ = __file__

    with start("forge", folder, prepare=change_the_guard) as host:
        assert "may rename a file" in " ".join(host.adapter.host.manager.notices())


@pytest.mark.parametrize("kind", ["forge", "neo"])
def test_an_error_in_reading_for_a_build_is_not_called_an_unknown_model(kind, tmp_path, monkeypatch):
    write(tmp_path / "a.safetensors", checkpoint(1))
    with start(kind, tmp_path) as host:
        monkeypatch.setattr(Load, "fill", failing_with(CheckpointError("The drive is gone.")))
        with pytest.raises(CheckpointError, match="drive is gone"):
            host.switch("a.safetensors")


@pytest.mark.parametrize("kind", ["forge", "neo"])
def test_a_build_through_the_hosts_reader_is_tried_again_after_lack_of_memory(kind, tmp_path, monkeypatch):
    def fail_once(*args):
        monkeypatch.setattr(host.readers, "read", usual)
        raise NO_COMMIT

    write(tmp_path / "a.safetensors", checkpoint(1))
    with start(kind, tmp_path) as host:
        usual = host.readers.read
        loader = host.module("backend.loader")
        reader, loader.load_torch_file = loader.load_torch_file, lambda *args, **kwargs: reader(*args, **kwargs)
        monkeypatch.setattr(host.readers, "read", fail_once)
        assert host.builds_to("a.safetensors")
        assert host.readers.files_read == ["a.safetensors"]
