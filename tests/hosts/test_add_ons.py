import gc
import hashlib
import json
import sys
import threading
from types import SimpleNamespace

import pytest
import safetensors
import safetensors.torch
import torch
from support.add_ons import lora, on_slow_drive, studio
from support.any_host import KINDS
from support.faults import raising
from support.files import byte_view, differences, noise, replace_with_older, write
from support.gpu import DEVICE
from support.waiting import wait_until

from warmload.common.errors import CheckpointError
from warmload.formats.header import StoredTensor
from warmload.manager.add_ons import reader

APPLYING_LORAS = "activating extra network lora with arguments [...]"


@pytest.fixture
def slow(monkeypatch, no_guesses):
    on_slow_drive(monkeypatch)


@pytest.fixture
def ui(tmp_path, slow):
    with studio("a1111", tmp_path) as made:
        yield made


def by_safe_open(path):
    with safetensors.safe_open(path, framework="pt", device="cpu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def unpickle(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def sources(ui):
    return {file["name"]: (file["role"], file["source"], file["bytes_read"] > 0) for file in ui.last_job["files"]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_lora_is_read_once_and_each_caller_gets_its_own_tensors(kind, tmp_path, slow, reads):
    with studio(kind, tmp_path) as ui:
        path = ui.add("style", lora(1))
        first = ui.read(path, lambda name: safetensors.torch.load_file(name))
        assert sources(ui) == {"style.safetensors": ("lora", "disk", True)}
        assert list(first) == list(safetensors.torch.load_file(path))
        for tensor in first.values():
            byte_view(tensor)[:] = 0
        reads.clear()
        assert differences(ui.read(path, by_safe_open), lora(1)) == []
        assert (sources(ui), reads) == ({"style.safetensors": ("lora", "ram", False)}, [])


def test_a_replaced_lora_is_read_again(ui):
    path = ui.add("style", lora(1))
    ui.read(path)
    replace_with_older(path, lora(2))
    assert differences(ui.read(path), lora(2)) == []


def test_a_file_in_the_page_cache_is_checked_once_and_then_left_to_the_web_ui(tmp_path, monkeypatch, reads, no_guesses):
    check, checked = reader.require_no_holes_in_mapping, []
    monkeypatch.setattr(reader, "bytes_in_page_cache", lambda path: path.stat().st_size)
    monkeypatch.setattr(reader, "_is_on_slow_drive", lambda file: False)
    monkeypatch.setattr(reader, "require_no_holes_in_mapping", lambda *given: checked.append(check(*given)))
    for is_first in True, False:
        with studio("a1111", tmp_path) as ui:
            path = tmp_path / "Lora" / "style.safetensors"
            if is_first:
                write(path, lora(1))
            assert differences(ui.read(path), lora(1)) == []
            ui.rest()
            assert ("style.safetensors" in reads, "style.safetensors" in ui.warm, len(checked)) == (False, False, 1)


def test_one_that_the_page_cache_has_from_a_slow_drive_is_kept_afterwards(ui, monkeypatch):
    monkeypatch.setattr(reader, "bytes_in_page_cache", lambda path: path.stat().st_size)
    ui.read(ui.add("style", lora(1)))
    wait_until(lambda: "style.safetensors" in ui.warm)


def test_a_look_at_the_metadata_or_one_tensor_reads_no_more(ui, reads):
    path = write(ui.root / "Lora" / "style.safetensors", lora(1), metadata={"trainer": "x"})

    def look(name):
        with safetensors.safe_open(name, "pt") as file:
            last = file.keys()[-1]
            return file.metadata(), torch.equal(file.get_tensor(last), lora(1)[last]), file.get_slice(last).get_shape()

    reads.clear()
    assert (ui.read(path, look), reads) == (({"trainer": "x"}, True, [320, 500]), [])


def test_other_threads_folders_and_times_are_left_alone(ui, reads):
    inside, outside = ui.add("style", lora(1)), write(ui.root / "other.safetensors", lora(2))
    readers = safetensors.safe_open, safetensors.torch.safe_open, torch.load

    def in_other_thread(name):
        (thread := threading.Thread(target=safetensors.torch.load_file, args=(name,))).start()
        thread.join()

    reads.clear()
    ui.read(inside, in_other_thread), ui.read(outside), safetensors.torch.load_file(inside)
    ui.host.set(warmload_enabled=False)
    ui.read(inside)
    assert (reads, (safetensors.safe_open, safetensors.torch.safe_open, torch.load)) == ([], readers)


@pytest.mark.parametrize("is_first", [True, False], ids=["as Forge asks", "as A1111 asks"])
def test_the_hash_of_a_lora_costs_no_second_read(ui, reads, is_first):
    path, hashes, digests = ui.add("style", lora(1)), ui.host.hashes, []

    def work():
        steps = [lambda: digests.append(hashes.sha256(str(path), "lora/style", True)), lambda: by_safe_open(str(path))]
        for step in steps[:: 1 if is_first else -1]:
            step()

    ui.job(work)
    assert (digests, hashes.files_read) == ([hashes.addnet_hash_safetensors(path.read_bytes())], [])
    assert ui.last_job["files"][0]["bytes_read"] == path.stat().st_size
    assert [job.bytes_reread for job in ui.manager.add_on_reader._hash_jobs.values()] == [0]


def test_an_extension_that_asks_for_a_loras_whole_hash_gets_that(ui):
    path, digests = ui.add("style", lora(1)), []
    ui.job(lambda: digests.append(ui.host.hashes.sha256(str(path), "lora/style")))
    assert (digests, ui.last_job["files"]) == ([hashlib.sha256(path.read_bytes()).hexdigest()], [])


def test_without_room_for_a_copy_the_web_ui_maps_the_file(ui, monkeypatch):
    monkeypatch.setattr(StoredTensor, "empty", lambda *args: raising(MemoryError)())
    assert differences(ui.read(ui.add("style", lora(1))), lora(1)) == []
    assert ui.last_job["problems"] == []


def test_a_pickle_for_the_gpu_is_kept_too(ui, gpu):
    torch.save(stored := {"conv.weight": noise(300, 300)}, path := ui.root / "ESRGAN" / "4x.pth")
    for source in "disk", "ram":
        result = ui.read(path, lambda name: torch.load(name, map_location=DEVICE, weights_only=True))
        assert (result["conv.weight"].device, differences(result, stored)) == (DEVICE, [])
        assert sources(ui)["4x.pth"][1] == source


@pytest.mark.parametrize(("kind", "is_read"), [("forge", False), ("neo", True)])
def test_a_lora_is_read_early_for_a_switch_where_that_makes_the_web_ui_drop_it(kind, is_read, tmp_path, slow, reads):
    with studio(kind, tmp_path) as ui:
        held = ui.read(path := ui.add("style", lora(1)))
        ui.service.store.evict(path)
        ui.host.select("b.safetensors")
        reads.clear()
        request = ui.host.request(prompt="<lora:style:1>", while_preparing=ui.rest, override_settings={})
        ui.host.scripts.ScriptRunner().before_process(request)
        ui.host.processing.process_images(request)
        assert (bool(held), path.name in reads) == (True, is_read)


def test_a_controlnet_that_another_has_displaced_is_read_early_again(ui, reads):
    depth, pose = ui.add_controlnet("depth"), ui.add_controlnet("pose")

    def is_read_early():
        reads.clear()
        ui.job(ui.rest, script_args=[{"model": "depth"}])
        return depth.name in reads

    assert is_read_early()  # The web UI never opens it, so it must have it.
    ui.service.store.evict(depth)
    assert not is_read_early()
    ui.read(pose)
    assert is_read_early()


def test_what_an_interrupted_job_never_came_to_is_read_ahead_again(ui):
    path, hires = ui.add("hires", lora(1)), {"enable_hr": True, "hr_prompt": "<lora:hires:1>"}
    ui.job(while_sampling=lambda: setattr(ui.host.shared.state, "interrupted", True), **hires)
    ui.host.shared.state.interrupted = False
    ui.rest()
    ui.service.store.evict(path)
    ui.job(while_sampling=ui.rest, **hires)
    assert path.name in ui.warm


def test_a_pickle_is_unpacked_by_the_web_ui_and_then_comes_from_ram(ui, reads):
    stored = {"params_ema": {"conv.weight": noise(300, 300), "conv.bias": noise(300)}}
    torch.save(stored, path := ui.root / "ESRGAN" / "4x.pth")
    for source in "disk", "ram":
        reads.clear()
        result = ui.read(path, unpickle)
        assert (list(result), differences(result["params_ema"], stored["params_ema"])) == (["params_ema"], [])
        assert sources(ui) == {"4x.pth": ("upscaler", source, source == "disk")}
        result["params_ema"]["conv.weight"].zero_()
    assert reads == []


@pytest.mark.parametrize("extra", [{"step": 7}, {"none": {}}, {1: torch.ones(2)}, {"tied": None}])
def test_a_pickle_with_more_than_tensors_is_unpacked_each_time(ui, extra):
    weight = noise(300, 300)
    stored = {"weight": weight} | ({"tied": weight} if "tied" in extra else extra)
    torch.save(stored, path := ui.root / "ESRGAN" / "4x.pth")
    assert [list(ui.read(path, unpickle)) for _ in range(2)] == [list(stored)] * 2
    assert "4x.pth" not in ui.warm


def test_an_add_on_comes_from_its_staged_copy_after_a_restart(tmp_path, slow, slow_drive):
    for source in "disk", "staged":
        with studio("a1111", tmp_path, options={"warmload_staging_folder": str(tmp_path / "fast")}) as ui:
            path = ui.add("style", lora(1)) if source == "disk" else tmp_path / "Lora" / "style.safetensors"
            assert differences(ui.read(path), lora(1)) == []
            assert sources(ui)["style.safetensors"][1] == source
            wait_until(lambda: not ui.service.staging.being_written)


def cut(content):
    return content[:-1000]


def go_on_without(filename):
    with pytest.raises(CheckpointError):
        safetensors.torch.load_file(filename)


def holed(content):
    return content[:400_001] + bytes(100_000) + content[500_001:]


@pytest.mark.parametrize(("kind", "without"), [("a1111", "it"), ("neo", "any LoRA")])
@pytest.mark.parametrize(("damage", "cause"), [(cut, "truncated"), (holed, "zeros")])
def test_a_broken_lora_is_named_in_the_result_and_left_as_it_is(kind, without, damage, cause, tmp_path, slow):
    with studio(kind, tmp_path) as ui:
        path = ui.add("style", lora(1))
        path.write_bytes(content := damage(path.read_bytes()))
        request = ui.job(lambda: go_on_without(str(path)), prompt="<lora:style:1>")
        (told,) = ui.last_job["problems"]
        assert all(words in told for words in ("style.safetensors", cause, f"went on without {without}."))
        assert (list(request.comments), request.extra_generation_params["Add-on errors"]) == ([told], told)
        assert (path.read_bytes(), "style.safetensors" in ui.warm) == (content, False)


@pytest.mark.parametrize("kind", ["a1111", "neo"])
@pytest.mark.parametrize("is_broken", [True, False])
def test_a_job_that_lacks_a_lora_shares_no_encoded_prompt_with_others(kind, is_broken, tmp_path, monkeypatch):
    with studio(kind, tmp_path) as ui:
        path = ui.add("style", lora(1))
        path.write_bytes((cut if is_broken else bytes)(path.read_bytes()))
        cached, found = ["the earlier job's", None], []
        request = SimpleNamespace(cached_c=cached)
        monkeypatch.setattr(ui.host.processing, "StableDiffusionProcessingTxt2Img", request, raising=False)

        def activate_and_encode():
            (go_on_without if is_broken else safetensors.torch.load_file)(str(path))
            found.append(cached[0])
            cached[0] = "this job's"

        ui.job(activate_and_encode, prompt="<lora:style:1>")
        assert [*found, cached[0]] == ([None, None] if is_broken else ["the earlier job's", "this job's"])


@pytest.mark.parametrize(("kind", "without"), [("a1111", "any ControlNet"), ("forge", "it and the units after it")])
def test_a_broken_controlnet_is_named_with_what_it_takes_along(kind, without, tmp_path, slow):
    with studio(kind, tmp_path) as ui:
        path = ui.add_controlnet("depth")
        path.write_bytes(cut(path.read_bytes()))
        ui.read(path, go_on_without)
        (told,) = ui.last_job["problems"]
        assert told.endswith(f"went on without {without}.")


@pytest.mark.parametrize(("damage", "cause"), [(bytes, "no module type fits"), (cut, "truncated")])
def test_a_lora_that_the_web_ui_gives_up_on_is_named_once(ui, damage, cause):
    path = ui.add("style", lora(1))
    path.write_bytes(damage(path.read_bytes()))

    def load_network():
        try:
            safetensors.torch.load_file(str(path))
            raise AssertionError("no module type fits")
        except Exception as error:
            ui.host.errors.display(error, f"loading network {path}")

    request = ui.job(load_network)
    (told,) = ui.last_job["problems"]
    assert all(words in told for words in ("style.safetensors", cause))
    assert list(request.comments) == [told]


def report(ui, error, task):
    """What the user is told after the web UI has printed that error."""
    request = ui.job(lambda: ui.host.errors.display(error, task))
    assert list(request.comments) == ui.last_job["problems"]
    return request.extra_generation_params.get("Add-on errors")


@pytest.mark.parametrize("folder", ["/home/ann o'neil/Lora/", "C:\\Users\\ann\\Lora\\", "\\\\nas\\ann\\"])
@pytest.mark.parametrize("task", ["loading network style.safetensors", APPLYING_LORAS])
def test_a_lora_that_has_gone_is_named_without_its_folder(ui, folder, task):
    told = report(ui, FileNotFoundError(2, "No such file", f"{folder}style.safetensors"), task)
    assert all(words in told for words in ("No such file", "style.safetensors"))
    assert ("ann" in told, told.endswith("without any LoRA.")) == (False, task == APPLYING_LORAS)


@pytest.mark.parametrize("kind", ["a1111", "forge"])
def test_a_failure_to_apply_the_loras_is_told_without_the_prompt(kind, tmp_path):
    with studio(kind, tmp_path) as ui:
        told = report(ui, ValueError("could not convert 'a secret'"), APPLYING_LORAS)
        assert ("ValueError" in told, "secret" in told, told.endswith("without any LoRA.")) == (True, False, True)


@pytest.mark.parametrize("task", ["loading network style.safetensors", "running another extension", None])
def test_an_error_that_leaves_a_forks_loras_in_place_is_not_told(tmp_path, task):
    with studio("forge", tmp_path) as ui:
        assert report(ui, FileNotFoundError(), task) is None


def test_a_hole_is_found_in_a_file_that_the_web_ui_would_map(ui, monkeypatch):
    monkeypatch.setattr(reader, "bytes_in_page_cache", lambda path: path.stat().st_size)
    path = write(ui.root / "Lora" / "style.safetensors", lora(1))
    path.write_bytes(holed(path.read_bytes()))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="of zeros"):
            ui.read(path)


def test_a_lora_with_untrained_layers_loads(ui):
    tensors = {name: torch.zeros_like(each) if "lora_up" in name else each for name, each in lora(1).items()}
    assert differences(ui.read(ui.add("style", tensors)), tensors) == []


def test_a_lora_for_another_family_is_pointed_out_and_loads(ui):
    wait_until(lambda: getattr(ui.manager.catalog.models.get("a.safetensors"), "facts", None))
    facts = ui.manager.catalog.models["a.safetensors"].facts
    object.__setattr__(facts, "architecture", "SD 1.x")  # The stand-in's names are of no family.
    ui.read(ui.add("fitting", lora(1)))
    assert ui.last_job["problems"] == []
    assert differences(ui.read(ui.add("xl", lora(1, 2048))), lora(1, 2048)) == []
    assert ui.last_job["problems"] == ["xl.safetensors is a LoRA for SDXL, and the checkpoint is SD 1.x."]


def test_a_jobs_files_are_read_in_the_order_of_need_before_it_asks(ui, reads, monkeypatch):
    for name in "plain", "styled", "hires", "unused":
        ui.add(name, lora(1))
    unit, upscaler = (
        write(ui.root / "depth.safetensors", lora(2)),
        write(ui.root / "ESRGAN" / "4x.safetensors", lora(3)),
    )
    known = SimpleNamespace(controlnet_filename_dict={"depth [12ab]": str(unit), "off [34cd]": str(upscaler)})
    monkeypatch.setitem(sys.modules, "lib_controlnet.global_state", known)
    ui.host.shared.sd_upscalers = [SimpleNamespace(name="4x", data_path=str(upscaler), scaler=None)]
    ui.host.shared.prompt_styles = SimpleNamespace(styles={"oil": SimpleNamespace(prompt="<lyco:styled:1>")})
    reads.clear()

    def while_preparing():
        wait_until(lambda: "styled.safetensors" in ui.warm)
        assert set(reads) == {"depth.safetensors", "plain.safetensors", "styled.safetensors"}

    ui.job(
        while_preparing,
        while_sampling=lambda: wait_until(lambda: "hires.safetensors" in ui.warm),
        prompt="a secret <lora:plain:0.5> <lora:missing:1>",
        styles=["oil"],
        script_args=[
            None,
            {"enabled": False, "model": "off [34cd]"},
            SimpleNamespace(enabled=True, model="depth [12ab]"),
        ],
        enable_hr=True,
        hr_upscaler="4x",
        hr_prompt="<lora:hires:1>",
    )
    assert [name.partition(".")[0] for name in dict.fromkeys(reads)] == ["depth", "plain", "styled", "4x", "hires"]
    ui.manager.usage.save()
    told = [ui.client.get(f"/warmload/v1/{route}").text for route in ("jobs", "panel", "panel/report")]
    stored = [file.read_text() for file in (ui.root / "data").rglob("*.json")]
    assert "plain.safetensors" in "".join(stored)
    assert "secret" not in "".join([*told, *stored])


def test_an_early_read_counts_for_the_job(ui):
    path = ui.add("style", lora(1))
    ui.job(
        lambda: wait_until(lambda: "style.safetensors" in ui.warm) and by_safe_open(str(path)), prompt="<lora:style:1>"
    )
    assert sources(ui) == {"style.safetensors": ("lora", "disk", True)}


def test_nothing_is_read_early_without_reading_ahead_or_for_what_the_web_ui_holds(ui, reads):
    path = ui.add("style", lora(1))
    ui.host.set(warmload_read_ahead=False)
    reads.clear()
    ui.job(ui.rest, prompt="<lora:style:1>")
    ui.host.set(warmload_read_ahead=True)
    ui.job(ui.rest, prompt="<lora:style:1>")  # The last job did not open it, so the web UI has it.
    assert path.name not in reads


def test_the_next_cell_of_a_grid_is_read_during_this_one(ui):
    for name in "one", "two", "three":
        ui.add(name, lora(1))
    state, seen = ui.host.shared.state, []
    state.begin()
    state.xyz_plot_x = SimpleNamespace(axis=SimpleNamespace(label="Prompt S/R"), values=["one", "two", "three"])
    for name in "one", "two":
        request = ui.host.request(prompt=f"<lora:{name}:1>", while_sampling=ui.rest)
        ui.host.processing.process_images(request)
        seen.append(sorted(each.partition(".")[0] for each in ui.warm - {"a.safetensors"}))
    state.end()
    assert seen == [["one", "two"], ["one", "three", "two"]]


def test_a_checkpoints_usual_add_ons_are_warm_after_a_restart(tmp_path, monkeypatch):
    on_slow_drive(monkeypatch)
    with studio("a1111", tmp_path) as ui:
        ui.read(ui.add("once", lora(2)))
        path = ui.add("daily", lora(1))
        for _ in range(2):
            ui.read(path)
    with studio("a1111", tmp_path) as ui:
        wait_until(lambda: "daily.safetensors" in ui.warm)
        ui.rest()
        assert "once.safetensors" not in ui.warm


def test_a_lora_in_daily_use_outlives_a_model_seen_once_unless_the_web_ui_holds_it(ui):
    path, store = ui.add("daily", lora(1)), ui.service.store
    for name in "b.safetensors", "a.safetensors":
        ui.host.select(name)
    for _ in range(3):
        ui.read(path)
    held = ui.read(ui.add("held", lora(2)))
    for _ in range(4):
        held = ui.read(ui.root / "Lora" / "held.safetensors")
    gc.collect()
    ui.manager.outlook.update()
    lost = []
    while ui.warm:
        before = ui.warm
        store.budget_bytes = store.held_bytes - 1
        lost += before - ui.warm
    assert held
    assert (lost[0], lost[-1]) == ("held.safetensors", "daily.safetensors")


def test_a_damaged_record_of_use_stops_nothing(tmp_path, slow):
    (state := tmp_path / "data" / "warmload-state").mkdir(parents=True)
    (state / "add-ons.json").write_text(json.dumps({"version": 1, "data": {"x": {"role": "lora", "reads": "many"}}}))
    with studio("a1111", tmp_path) as ui:
        assert differences(ui.read(ui.add("style", lora(1))), lora(1)) == []
        assert any("add-ons.json was damaged" in notice for notice in ui.manager.notices())


def test_the_routes_list_preload_pin_and_evict_by_role(tmp_path, slow):
    def row(ui):
        (found,) = ui.client.get("/warmload/v1/models?role=lora").json()
        return found

    def post(ui, action, **body):
        return ui.client.post(f"/warmload/v1/{action}", json={"checkpoint": "a.safetensors", "role": "lora"} | body)

    with studio("a1111", tmp_path) as ui:
        ui.add("a", lora(1))  # A checkpoint has the same name.
        assert not any(library._catalog for library in ui.manager.libraries.values())
        assert [row(ui)[key] for key in ("name", "state", "architecture")] == ["a.safetensors", "cold", "SD 1.x"]
        assert post(ui, "preload").status_code == 200
        wait_until(lambda: row(ui)["state"] == "warm")
        assert post(ui, "evict").json()["state"] == "cold"
        assert post(ui, "pin").json()["pinned"]
        assert (post(ui, "evict").status_code, post(ui, "pin", checkpoint="../x").status_code) == (409, 404)
        assert not any(model["pinned"] for model in ui.client.get("/warmload/v1/models").json())
    with studio("a1111", tmp_path) as ui:
        wait_until(
            lambda: tmp_path / "Lora" / "a.safetensors" in {file.path for file, _ in ui.service.store.contents()}
        )
        assert not post(ui, "unpin").json()["pinned"]
        ui.host.set(warmload_ram_budget="0.0001")
        assert "cannot be pinned" in post(ui, "pin").json()["detail"]


@pytest.mark.parametrize("role", ["loras", "../x", 7, ["lora"]])
def test_an_unknown_role_is_refused_with_the_list(ui, role):
    answers = [ui.client.post("/warmload/v1/pin", json={"checkpoint": "a.safetensors", "role": role})]
    answers += [ui.client.get(f"/warmload/v1/{route}", params={"role": str(role)}) for route in ("models", "panel")]
    assert {answer.status_code for answer in answers} == {422}
    assert all("lora, controlnet, upscaler, vae, text_encoder" in answer.json()["detail"] for answer in answers)
