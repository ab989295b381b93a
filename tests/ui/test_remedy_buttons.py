"""The top of the tab, and the buttons and dialogs of its remedies."""

import json

import pytest
import torch
from support.browser import in_view, serious_findings
from support.files import noise, weights, write
from support.waiting import wait_until

pytestmark = pytest.mark.browser

A, B, FULL = (f"{name}.safetensors" for name in ("a", "b", "full"))


def test_the_answer_comes_first_and_offers_only_what_would_help(app, windows):
    app.set("slow")
    wide, narrow = windows()
    in_view(wide.section("wait").get_by_text("this shows how long you waited"))
    wide.switch(A)
    for window in wide, narrow:
        window.page.evaluate("document.querySelector('h1').scrollIntoView()")
        top = window.section("wait")
        in_view(top.locator(".warmload-shares").get_by_text("Reading"))
        for part in ".warmload-total", ".warmload-disk", ".warmload-main", "summary":
            in_view(top.locator(part).first)
        assert "Settings" not in top.inner_text()
    assert narrow.page.locator(".warmload-figure:visible").evaluate_all(
        "all => all.length > 5 && all.every(e => e.getClientRects().length == 1)"
    )
    narrow.section("wait").locator("summary").press("Enter")
    narrow.sees("wait", "Read weights from disk")
    narrow.press("Pin it")
    wide.sees("wait", "It is pinned, so it comes from RAM")
    assert not wide.button("Pin it").count()


def test_staging_is_proposed_shown_agreed_remembered_and_undone(app, windows):
    app.set("slow")
    wide, narrow = windows("--budget", "0")
    wide.switch(A)
    narrow.press("Stage it")
    in_view(narrow.dialog.get_by_text(f"Copied now: {A} (5 MB)"))
    field, proposed = narrow.dialog.get_by_label("Staging folder"), app.scratch / "warmload-staging"
    assert (field.input_value(), proposed.exists()) == (str(proposed), False)
    field.fill(str(app.models / "fast"))
    field.press("Enter")
    in_view(narrow.dialog.get_by_text("is inside a models folder"))
    field.fill(f'"{(folder := app.scratch / "fast drive")}"')
    in_view(narrow.dialog.get_by_text("Copied now"))
    assert not folder.exists()
    narrow.press("Start staging")
    wide.sees("folders", "1 staged copy")
    app.stop()
    app.start()
    wide.sees("loaded", "No model is loaded")
    wide.switch(A)
    assert app.get("loads")[0]["source"] == "staged"
    wide.press("Stop staging")
    wide.press("Stop and remove the copies")
    wide.sees("folders", "Staging is off")
    wait_until(lambda: not list(folder.iterdir()))


def test_the_budget_is_refused_where_it_is_typed_and_remembered(app, windows):
    app.set("slow")
    wide, narrow = windows("--budget", "0")
    wide.switch(A)
    narrow.press("Change the budget")
    for typed, cause in ("plenty", "is neither Automatic nor"), ("1,500", "thousands or decimals"):
        narrow.dialog.get_by_label("Budget").fill(typed)
        narrow.page.keyboard.press("Enter")
        in_view(narrow.dialog.get_by_text(cause))
    wide.sees("gauge", "The budget is 0 bytes")
    narrow.dialog.get_by_label("Budget").fill(" 500 MB ")
    narrow.page.keyboard.press("Enter")
    narrow.is_told("The budget is now 500 MB", beside=narrow.button("Change the budget"))
    wide.sees("gauge", "The budget is 500 MB")
    (saved,) = app.scratch.rglob("settings.json")
    assert json.loads(saved.read_bytes()) == {"version": 1, "data": {"warmload_ram_budget": "500 MB"}}


def test_escape_declines_an_offer_and_a_read_only_folder_gets_none(app, windows):
    (app.models / "read-only").mkdir()
    for name in FULL, f"read-only/{FULL}":
        write(app.models / name, weights(count=1, dtype=torch.float32))
    _, narrow = windows()
    narrow.press(f"Optimise {FULL}")
    in_view(narrow.dialog.get_by_text("which saves 5 MB"))
    narrow.page.keyboard.press("Escape")
    narrow.dialog.wait_for(state="detached")
    assert in_view(narrow.page.locator(":focus")).get_attribute("aria-label") == f"Optimise {FULL}"
    assert len(list(app.models.iterdir())) == 4
    assert not narrow.button(f"Optimise read-only/{FULL}").count()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_accessibility_check_finds_nothing_serious(app, windows, theme):
    write(app.models / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    app.set("slow")
    wide, narrow = windows(query=f"/?__theme={theme}")
    wide.press(f"Pin {A}")
    wide.sees_state(A, "Warm")
    wide.switch(A)
    wide.switch(B)
    wide.choose("lora.safetensors")
    for window in wide, narrow:
        in_view(window.button("Dismiss"))
        window.page.locator("#warmload_panel details").evaluate_all("all => all.forEach(fold => (fold.open = true))")
        assert serious_findings(window.page) == []
    assert narrow.page.locator(".warmload *:visible").evaluate_all(
        "all => all.every(e => e.getBoundingClientRect().right <= 400)"
    )
    narrow.press("Set up staging")
    in_view(narrow.dialog.get_by_text("Copied now"))
    assert serious_findings(narrow.page) == []
