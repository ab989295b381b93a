import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from support.add_ons import on_slow_drive, studio
from support.files import differences, noise, write

from warmload.manager.add_ons import reader

MODULE = "modules_forge.supported_controlnet"
FIRST = "zero_convs.0.0.weight"


def weights(first=torch.float16, second=torch.float16):
    return {FIRST: noise(256, 256, dtype=first, seed=1), "middle.weight": noise(256, 256, dtype=second, seed=2)}


def halved(tensors):
    return {key: tensor.half() for key, tensor in tensors.items()}


@pytest.fixture
def ui(tmp_path, monkeypatch, no_guesses):
    on_slow_drive(monkeypatch)
    with studio("neo", tmp_path, prepare=lambda host: host.module(MODULE)) as made:
        made.host.shared.cmd_opts.controlnet_dir = str(tmp_path / "ControlNet")
        made.controlnets = made.host.module(MODULE)
        yield made


def adopted(tensors, model):
    return [key for key, weight in model.state_dict().items() if weight.data_ptr() == tensors[key].data_ptr()]


def test_a_new_one_takes_over_the_private_tensors_that_need_no_cast(ui):
    path = write(ui.root / "ControlNet" / "depth.safetensors", stored := weights(second=torch.float32))
    for _ in "from the disk", "from RAM":
        tensors, model = ui.read(path, ui.controlnets.load)
        assert (adopted(tensors, model), differences(model.state_dict(), halved(stored))) == ([FIRST], [])
        model.get_parameter(FIRST).data.zero_()


@pytest.mark.parametrize(("first", "taken"), [(torch.float16, 2), (torch.float32, 0)])
def test_one_in_the_page_cache_is_read_if_it_is_taken_over_and_otherwise_mapped(ui, monkeypatch, reads, first, taken):
    monkeypatch.setattr(reader, "bytes_in_page_cache", lambda path: path.stat().st_size)
    monkeypatch.setattr(reader, "_is_on_slow_drive", lambda file: False)
    path = write(ui.root / "ControlNet" / "depth.safetensors", stored := weights(first))
    tensors, model = ui.read(path, ui.controlnets.load)
    assert (len(adopted(tensors, model)), path.name in reads) == (taken, bool(taken))
    assert differences(model.state_dict(), halved(stored)) == differences(tensors, stored) == []


@pytest.mark.parametrize("are_tied", [False, True])
def test_a_pickles_tensors_are_taken_over_unless_they_are_tied(ui, are_tied):
    def load(name):
        tensors = torch.load(name, map_location="cpu", weights_only=True)
        return tensors, ui.controlnets.ControlNetPatcher.try_build_from_state_dict(tensors, name)

    stored = {key: tensor.clone() for key, tensor in weights().items()}
    stored = dict.fromkeys(stored, stored[FIRST]) if are_tied else stored
    torch.save(stored, path := ui.root / "ControlNet" / "depth.pth")
    tensors, model = ui.read(path, load)
    assert (adopted(tensors, model), differences(model.state_dict(), stored)) == ([] if are_tied else list(stored), [])


def test_one_that_neo_still_has_is_neither_read_nor_copied(ui, reads, monkeypatch):
    path = write(ui.root / "ControlNet" / "depth.safetensors", weights())
    ui.controlnets._CONTROL_MODEL_CACHE.cache[str(path)] = built = ui.read(path, ui.controlnets.load)[1]
    ui.service.store.evict(path)
    reads.clear()
    monkeypatch.setitem(sys.modules, "scripts.global_state", SimpleNamespace(cn_models={"depth": str(path)}))
    _, model = ui.read(path, lambda name: ui.rest() or ui.controlnets.load(name), script_args=[{"model": "depth"}])
    assert (model, reads, ui.last_job["files"]) == (built, [], [])
    ui.controlnets._CONTROL_MODEL_CACHE.cache.clear()
    ui.read(path, ui.controlnets.load)
    assert [file["source"] for file in ui.last_job["files"]] == ["disk"]


@pytest.mark.parametrize(
    ("stored", "words"), [(weights() | {"surplus": noise(4)}, "Unexpected"), ({FIRST: noise(256, 256)}, "Missing")]
)
def test_the_host_still_hears_of_keys_that_do_not_fit(ui, stored, words):
    with pytest.raises(RuntimeError, match=words):
        ui.read(write(ui.root / "ControlNet" / "odd.safetensors", stored), ui.controlnets.load)


@pytest.mark.parametrize(
    ("stays_mapped", "dtype", "is_taken"),
    [(True, torch.float16, True), (False, torch.float16, False), (True, torch.float32, False)],
    ids=["whole", "adapter", "not aligned for MKL"],
)
def test_forge_takes_over_a_file_that_stays_mapped(tmp_path, monkeypatch, no_guesses, stays_mapped, dtype, is_taken):
    monkeypatch.setattr(reader, "bytes_in_page_cache", lambda path: path.stat().st_size)
    monkeypatch.setattr(reader, "_is_on_slow_drive", lambda file: False)
    with studio("forge", tmp_path, prepare=lambda host: host.module(MODULE)) as ui:
        ui.host.shared.cmd_opts.controlnet_dir = str(tmp_path)
        vars(ui.host.module(MODULE)).update(HAS_OWN_LINEAR=stays_mapped, DTYPE=dtype)
        stored, path = weights(dtype, dtype), tmp_path / "depth.safetensors"
        safetensors.torch.save_file(stored, path, {"by": "a header of odd length"})
        content = path.read_bytes()
        tensors, model = ui.read(path, ui.host.module(MODULE).load)
        assert tensors[FIRST].data_ptr() % 64
        assert (adopted(tensors, model), differences(model.state_dict(), stored)) == (list(stored) * is_taken, [])
        model.get_parameter(FIRST).data.zero_()
        assert path.read_bytes() == content
