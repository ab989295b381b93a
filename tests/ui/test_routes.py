"""The manager, through its routes."""

import os
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from support.files import differences, noise, weights, write, write_rank, write_shards
from support.standalone import standalone
from support.waiting import wait_until

from warmload import load_file
from warmload.manager import upkeep
from warmload.ui.login import PAGE_KEY
from warmload.ui.routes import PREFIX, add_routes

A, B, C = "a.safetensors", "xl/b.safetensors", "c.safetensors"
SIZE = 1200 * 2048 * 2
BODY = {"checkpoint": C, "folder": 0, "cancel": True, "budget": "1", "remove": True, "check": True}
ACTIONS = ("preload", "pin", "unpin", "evict")
FOR_PANEL = ("switch", "dismiss", "test-disk", "offer", "convert", "cancel-conversion", "budget", "unstage")
FOR_PANEL += ("check", "cancel-check")
ROUTES = [
    ("GET", path) for path in ("loads", "jobs", "models", "panel", "panel/report", "panel/staging", "panel/check")
]
ROUTES += [("POST", path) for path in (*ACTIONS, *(f"panel/{each}" for each in (*ACTIONS, *FOR_PANEL)))]
STAGING_ROUTES = ("panel/staging-preview", "panel/stage")


@pytest.fixture
def models(tmp_path):
    (folder := tmp_path / "models" / "xl").mkdir(parents=True)
    for seed, name in enumerate((A, B, C)):
        write(folder.parent / name, weights(seed, count=1))
    write(tmp_path / "outside.safetensors", weights(count=1))
    return folder.parent


class Api:
    def __init__(self, host, accounts):
        self.host = host
        add_routes(app := FastAPI(), host.manager, list(accounts))
        self.client = TestClient(app, base_url=f"http://testserver{PREFIX}/")

    def post(self, action, name):
        return self.client.post(action, json={"checkpoint": name})

    def column(self, column):
        return {row["name"]: row[column] for row in self.client.get("models").json()}

    def wait_for(self, name, state):
        wait_until(lambda: self.column("state").get(name) == state)


@contextmanager
def serve(models, accounts=()):
    with standalone(models, budget=2 * SIZE, state=models.parent / "state") as host:
        yield Api(host, accounts)


@pytest.fixture
def api(models):
    with serve(models) as api:
        yield api


def test_preload_switch_and_evict(api):
    assert api.column("state") == {A: "cold", C: "cold", B: "cold"}
    assert api.post("preload", B).json()["name"] == B
    api.wait_for(B, "warm")
    api.host.switch(B)
    api.host.switch(A)
    assert api.column("state") == {A: "active", C: "cold", B: "warm"}
    assert [api.post("evict", name).json()["state"] for name in (A, B)] == ["active", "cold"]
    assert api.host.service.store.held_bytes == 0

    cold, warm = api.client.get("loads").json()
    assert (warm["checkpoint"], warm["source"], warm["bytes_read"], warm["error"]) == (B, "ram", 0, None)
    assert sum(phase["bytes"] for phase in cold["phases"]) == cold["bytes_read"] == SIZE
    assert sum(phase["seconds"] for phase in cold["phases"]) == pytest.approx(cold["seconds"])
    assert api.column("last_load_seconds") == {A: cold["seconds"], B: warm["seconds"], C: None}


def test_a_pin_that_cannot_fit_is_refused_with_the_figures(api):
    assert [api.post("pin", name).status_code for name in (A, B, A, C)] == [200, 200, 200, 409]
    refusal = api.post("pin", C).json()["detail"]
    assert "it needs 5 MB, and the budget is 10 MB, of which other pins take 10 MB" in refusal
    assert api.column("pinned") == {A: True, B: True, C: False}
    assert api.post("evict", A).json() == {"detail": f"{A} is pinned. Unpin it first."}
    assert [api.post(*step).status_code for step in [("unpin", A), ("pin", C)]] == [200, 200]
    api.wait_for(C, "warm")
    assert api.column("state") == {A: "cold", B: "warm", C: "warm"}


def test_pins_are_warmed_after_a_restart_a_rename_and_a_replacement(models):
    with serve(models) as api:
        api.post("pin", B)
    with serve(models) as api:
        api.wait_for(B, "warm")
        (models / B).rename(renamed := models / "renamed.safetensors")
        api.wait_for(renamed.name, "warm")
        os.replace(write(models / "new", {"w": noise(100)}), renamed)
        wait_until(lambda: api.column("ram_bytes")[renamed.name] == 200)
        assert (api.host.manager.pins.names, api.host.service.store.held_bytes) == ((renamed.name,), 200)


def test_a_pin_gives_way_when_ram_is_short_and_comes_back(models, monkeypatch):
    monkeypatch.setattr(upkeep, "_PIN_RETRY_SECONDS", 0)
    with serve(models) as api:
        api.post("pin", A)
        api.wait_for(A, "warm")
        api.host.service.store.chosen_budget_bytes = SIZE // 2
        api.host.service.store.refresh_budget()
        assert api.column("state")[A] == "cold"
        assert "The pinned models need 5 MB" in api.host.manager.notices()[0]
        api.host.service.store.chosen_budget_bytes = SIZE
        api.wait_for(A, "warm")


def test_a_pin_that_cannot_be_read_is_not_tried_again_and_again(models, reads, monkeypatch):
    attempts = []

    def fail(name):
        attempts.append(name)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(upkeep, "_PIN_RETRY_SECONDS", 0)
    with serve(models) as api:
        reads.before = fail
        api.post("pin", A)
        wait_until(lambda: "Input/output error" in (api.column("warning")[A] or ""))
        time.sleep(0.5)
        attempts.clear()
        time.sleep(1)
        assert attempts == []
        reads.before = lambda name: None
        api.host.switch(A)
        assert api.column("warning")[A] is None


def test_a_bad_file_is_listed_with_its_problem_and_refused(api, models):
    (models / "cut.safetensors").write_bytes((models / A).read_bytes()[:-9])
    write(models / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    for name, cause in [("cut.safetensors", "Incomplete"), ("lora.safetensors", "is a LoRA")]:
        for action in ("preload", "pin", "panel/switch"):
            assert (answer := api.post(action, name)).status_code == 409
            assert cause in answer.json()["detail"] == api.column("problem")[name]


@pytest.mark.parametrize("action", ACTIONS)
def test_anything_but_a_listed_name_is_refused(api, models, action):
    for name in ("", "xl", "../outside.safetensors", str(models / A), f"./{A}", "\0"):
        assert (answer := api.post(action, name)).status_code == 404
        assert "a name from the list" in answer.json()["detail"]
    json_type = {"Content-Type": "application/json"}
    bodies = [b"", b"{", b"[]", b'"a"', b"\xff", b'{"checkpoint": 1}', b'{"name": "a"}', b"[" * 50_000]
    assert {api.client.post(action, content=body, headers=json_type).status_code for body in bodies} == {422}
    assert api.client.post(action, content=b" " * 10**6, headers=json_type).status_code == 413
    assert api.client.post(action, data={"checkpoint": A}).status_code == 415
    assert (api.host.service.store.held_bytes, api.host.manager.pins.names) == (0, ())


def test_the_panels_own_routes_check_their_input(api):
    assert {api.client.get(f"panel?{query}").status_code for query in ("order=x", "page=-1", "more=1e9")} == {422}
    assert api.client.get("panel?page=99").json()["page"] == 0
    assert [api.client.post("panel/test-disk", json={"folder": f}).status_code for f in (0, 1, -1, "/")] == [
        200,
        404,
        404,
        422,
    ]


def test_the_panel_sends_only_what_has_changed(api):
    first = api.client.get("panel").json()["sections"]
    seen = ",".join(digest for digest, _ in first.values())
    assert api.client.get("panel", params={"seen": seen, "search": "XL"}).json()["sections"].keys() == {
        "table",
        "pager",
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a name")
def test_a_name_that_is_not_unicode_can_be_pinned(api, models):
    write(models / "\udcff<b>.safetensors", {"w": noise(2)})
    body = rb'{"checkpoint": "\udcff<b>.safetensors"}'
    assert api.client.post("pin", content=body, headers={"Content-Type": "application/json"}).json()["pinned"]
    api.wait_for("\udcff<b>.safetensors", "warm")
    sections = "".join(html for _, html in api.client.get("panel").json()["sections"].values())
    assert "?&lt;b&gt;.safetensors" in sections
    assert "<b>.safetensors" not in sections


def statuses(client, **login):
    answers = [client.request(method, path, json=BODY, **login) for method, path in ROUTES]
    answers += [client.post(path, json={"folder": "", "limit": ""}, **login) for path in STAGING_ROUTES]
    return {answer.status_code for answer in answers}


def test_every_route_needs_the_api_login(models):
    with serve(models, ["ann:secret", "bo:pässword"]) as api:
        wrong_headers = {"Authorization": "Basic ?x"}, {"X-Warmload-Page": "guess"}
        for attempt in ({}, {"auth": ("ann", "wrong")}, *({"headers": headers} for headers in wrong_headers)):
            assert statuses(api.client, **attempt) == {401}
        assert api.client.post("pin", content=b"{").status_code == 401
        assert statuses(api.client, auth=("bo", "pässword")) == {200, 409}  # Nothing to optimise.
        for method, path in ROUTES:
            answer = api.client.request(method, path, json=BODY, headers={"X-Warmload-Page": PAGE_KEY})
            assert answer.status_code in ((200, 409) if path.startswith("panel") else (401,))


def test_every_route_needs_the_page_login(api):
    api.client.app.auth, api.client.app.tokens = {"ann": "secret"}, {"abc": "ann"}  # As Gradio keeps them.
    for headers in ({}, {"Cookie": "access-token-unsecure=xyz"}, {"X-Warmload-Page": PAGE_KEY}):
        assert statuses(api.client, headers=headers) == {401}
    assert statuses(api.client, headers={"Cookie": "access-token-unsecure=abc"}) == {200, 409}


def test_every_route_refuses_another_site(api):
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "https://other.example"}):
        assert statuses(api.client, headers=headers) == {403}
    assert api.host.manager.pins.names == ()


def test_a_sharded_model_is_one_row_that_can_be_pinned_and_switched_to(models):
    index = write_shards(models / "t5", tensors := weights(count=2, shape=(600, 2048)), count=2)
    name, last = "t5/model.safetensors.index.json", index.with_name("model-00002-of-00002.safetensors")
    whole = last.read_bytes()
    last.unlink()
    with serve(models) as api:
        assert list(api.column("name")) == [A, C, name, B]
        assert "Incomplete" in api.column("problem")[name]
        assert last.name in api.post("pin", name).json()["detail"]
        last.write_bytes(whole)
        wait_until(lambda: api.column("problem")[name] is None)
        assert api.post("pin", name).json()["shards"] == 2
        api.wait_for(name, "warm")
        api.host.switch(name)
        assert (api.host.service.log.reports[0].source, differences(api.host.tensors, tensors)) == ("ram", [])


@pytest.mark.usefixtures("slow_drive")
def test_a_staged_model_has_that_state_and_is_preloaded_as_it_was_staged(models, tmp_path, reads):
    write(models / C, weights(dtype=torch.float32, count=1))
    with standalone(models, dtype=torch.float16) as host:
        host.service.stage_in(tmp_path / "fast", 10**9)
        host.switch(C)
        assert host.service.staging.wait(60)
    with standalone(models, dtype=torch.float16) as host:
        host.service.stage_in(tmp_path / "fast", 10**9)
        (api := Api(host, ())).wait_for(C, "staged")
        assert "1 staged copy, 5 MB of 1.00 GB" in api.client.get("panel/report").json()
        reads.clear()
        api.post("preload", C)
        api.wait_for(C, "warm")
        host.switch(C)
        assert (host.service.log.reports[0].source, C in reads) == ("ram", False)


@pytest.mark.parametrize(
    ("folder", "limit", "cause"),
    [
        ("fast", "1", "whole path"),
        ("{tmp}/models/xl/fast", "1", "inside a models folder"),
        ("{tmp}/outside.safetensors/fast", "1", "outside.safetensors is a file"),
        ("{tmp}/fast", "1", "on the same drive"),
        ("{tmp}/fast", "lots", "is not a number"),
        ("{tmp}/fast", "0", "above zero"),
        ("{tmp}/fa\0st", "1", "control character"),
    ],
)
def test_an_unusable_staging_choice_is_refused_and_changes_nothing(api, tmp_path, folder, limit, cause):
    before = api.host.settings()
    for route in STAGING_ROUTES:
        assert (
            cause
            in api.client.post(route, json={"folder": folder.format(tmp=tmp_path), "limit": limit}).json()["detail"]
        )
    assert (api.host.settings(), api.host.service.staging, (tmp_path / "fast").exists()) == (before, None, False)


def test_optimise_shows_the_saving_and_then_writes_a_new_file(models):
    unet = {"model.diffusion_model.w": noise(1000, 1000, dtype=torch.float32)}
    kept = {"first_stage_model.w": noise(9, dtype=torch.bfloat16)}
    before = write(models / B, unet | kept | {"model_ema.w": noise(1000, 1000, dtype=torch.float32)}).read_bytes()
    (models / "xl" / "b-fp16.safetensors").write_text("mine")
    with serve(models) as api:
        assert api.column("conversion") == {A: None, C: None, B: "optimise", "xl/b-fp16.safetensors": None}
        assert api.post("panel/offer", A).status_code == 409
        assert api.post("panel/convert", "../outside.safetensors").status_code == 404
        assert "2 MB in place of 8 MB, which saves 6 MB (75%)" in api.post("panel/offer", B).json()
        assert len(list(models.glob("xl/*"))) == 2
        api.post("panel/convert", B)
        api.wait_for("xl/b-fp16-2.safetensors", "cold")
    expected = {name: tensor.half() for name, tensor in unet.items()} | kept
    assert differences(load_file(models / "xl" / "b-fp16-2.safetensors"), expected) == []
    assert ((models / B).read_bytes(), (models / "xl" / "b-fp16.safetensors").read_text()) == (before, "mine")


def test_optimise_keeps_what_the_image_needs_and_avoids_another_models_config(models):
    cast = {"model.diffusion_model.w": noise(1000, 100, dtype=torch.float32)}
    large, ema = {"model.diffusion_model.large": torch.tensor([9e4])}, {"model_ema.w": noise(9)}
    write(models / A, cast | large | ema).with_suffix(".yaml").write_text("params:\n  use_ema: True")
    (models / "a-fp16.yaml").write_text("parameterization: v")
    with serve(models) as api:
        api.post("panel/convert", A)
        words, went_well = wait_until(lambda: api.host.manager.optimiser.outcome)
    assert (went_well, "keep their own: 'model.diffusion_model.large'" in words) == (True, True)
    expected = {name: tensor.half() for name, tensor in cast.items()} | large | ema
    assert differences(load_file(models / "a-fp16-2.safetensors"), expected) == []


def test_slices_are_listed_and_merge_says_how_to_state_their_ranks(models):
    name = "save/shard-00001-model-00001-of-00001.safetensors"
    for rank in (1, 2):
        write_rank(models / "save", rank, {"w": (noise(4, 3), (0, 3 * rank - 3))})
    with serve(models) as api:
        assert "slices from several ranks" in api.column("problem")[name]
        assert api.column("conversion")[name] == "merge"
        for route in ("panel/offer", "panel/convert"):
            assert "warmload convert FOLDER OUTPUT --ranks N" in api.post(route, name).json()["detail"]
    assert not (models / "save.safetensors").exists()


def test_a_merge_waits_for_a_load_and_can_be_cancelled(models):
    write_shards(models / "save", tensors := weights(count=3, shape=(4, 6)))
    name = "save/model.safetensors.index.json"
    with serve(models) as api:
        optimiser, before = api.host.manager.optimiser, sorted(models.iterdir())
        with api.host.service.scheduler.foreground():
            api.post("panel/convert", name)
            assert "is being written" in api.post("panel/convert", name).json()["detail"]
            api.client.post("panel/cancel-conversion", json={"cancel": True})
            wait_until(lambda: optimiser.running is None)
        assert ("was cancelled" in optimiser.outcome[0], sorted(models.iterdir())) == (True, before)
        api.post("panel/convert", name)
        api.wait_for("save.safetensors", "cold")
    assert differences(load_file(models / "save.safetensors"), tensors) == []
