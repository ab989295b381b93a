"""The panel of `warmload ui`, in a browser."""

import sys

import pytest
import torch
from support.browser import NARROW, WIDE, in_view, scrolled_to
from support.files import noise, weights, write, write_shards
from support.tab import Window
from support.waiting import wait_until

from warmload.manager.modules import Modules
from warmload.manager.service import Service

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)> \"'模型.safetensors" if sys.platform != "win32" else "a&amp;b '模型.safetensors"
PLAIN = "b.safetensors"


@pytest.fixture
def models(app):
    (app.models / "a.safetensors").rename(app.models / MARKUP)
    return app.models


def test_a_row_shows_its_modules_and_a_pin_warms_them(app, models, browser):
    encoder = write(app.scratch / MARKUP, weights(count=1))
    Modules(Service(), app.scratch / "state").remember(PLAIN, [encoder])
    window = Window(browser, app.start("--state", str(app.scratch / "state")).url, WIDE)
    line = window.row(PLAIN).locator(".warmload-module")
    scrolled_to(line.get_by_text("Cold"))
    in_view(line.get_by_text(MARKUP, exact=True))
    window.press(f"Pin {PLAIN}")
    in_view(line.get_by_text("Warm"))
    wait_until(lambda: window.entries()[PLAIN] == "warm, pinned")


def test_the_dropdown_switches_and_the_history_shows_it(app, models, browser):
    (models / "page.safetensors").write_text("<html>")
    window = Window(browser, app.start().url, WIDE)
    newest = window.page.locator(".warmload-load summary").first
    for name, outcome in [(MARKUP, "Disk"), (PLAIN, "Disk"), (MARKUP, "RAM"), ("page.safetensors", "Failed")]:
        window.choose(name)
        scrolled_to(newest.get_by_text(name, exact=True))
        assert newest.locator(".warmload-badge").inner_text() == outcome
    window.sees("history", "1 of the last 3 loads")
    assert window.page.locator(".warmload-plot i").count() == 3
    assert window.page.locator(":is(#warmload_panel, #warmload_corner) img").count() == 0
    window.shows_in_dropdown(MARKUP)
    assert app.loaded() == [MARKUP, PLAIN, MARKUP]


def test_switch_pin_and_evict_and_a_restart(app, models, browser):
    window = Window(browser, app.start().url, WIDE)
    window.press(f"Pin {MARKUP}")
    window.is_told(f"{MARKUP} is pinned.", beside=window.button(f"Unpin {MARKUP}"))
    window.sees_state(MARKUP, "Warm")
    window.switch(PLAIN)
    wait_until(lambda: window.entries() == {MARKUP: "warm, pinned", PLAIN: "warm"})
    assert window.page.locator(".warmload-gauge i").count() == 2
    window.switch(MARKUP)
    window.press(f"Evict {PLAIN}")
    window.sees_state(PLAIN, "Cold")
    assert window.page.locator("#warmload_panel img").count() == 0
    app.stop()
    app.start()
    window.sees_state(MARKUP, "Warm")
    window.press(f"Unpin {MARKUP}")
    window.row(MARKUP).locator(".warmload-pinned").wait_for(state="detached")


def test_a_new_file_and_a_half_written_one(app, browser):
    models, window = app.models, Window(browser, app.start().url, WIDE)
    whole = (models / PLAIN).read_bytes()
    (models / "xl").mkdir()
    (models / "xl" / "new.safetensors").write_bytes(whole)
    with (models / "half.safetensors").open("wb", buffering=0) as download:
        download.write(whole[: len(whole) // 2])
        scrolled_to(window.row("half.safetensors").get_by_text("are missing"))
        window.sees_state("half.safetensors", "Incomplete")
        assert window.button("Switch half.safetensors").is_disabled()
        wait_until(lambda: "xl/new.safetensors" in window.entries())
        assert "half.safetensors" not in window.entries()
        download.write(whole[len(whole) // 2 :])
    window.choose("half.safetensors")
    window.sees_state("half.safetensors", "Active")
    (models / "xl" / "new.safetensors").unlink()
    window.row("xl/new.safetensors").wait_for(state="detached")
    wait_until(lambda: "xl/new.safetensors" not in window.entries())


def test_paging_searching_and_sorting_by_keyboard(app, browser):
    for index in range(20):
        write(app.models / f"model-{index:02}.safetensors", {"w": noise(1 + index)})
    page = Window(browser, app.start().url, NARROW).page
    page.get_by_text("1 to 15 of 22").wait_for()
    page.locator("#warmload_search").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    scrolled_to(page.get_by_text("16 to 22 of 22"))
    page.locator("#warmload_search").focus()
    page.keyboard.type("fp16 MODEL-1")
    page.get_by_text("10 checkpoints", exact=True).wait_for()
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    in_view(page.locator("[aria-sort=ascending]", has_text="Size"))
    page.keyboard.press("Enter")  # The focus has outlived the redraw.
    in_view(page.locator("[aria-sort=descending]", has_text="Size"))
    assert page.locator("tbody th").first.inner_text() == "model-19.safetensors"


def test_the_disk_test_the_report_and_a_stale_row(app, browser):
    window = Window(browser, app.start().url, WIDE)
    page = window.page
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    window.press("Test this disk")
    speed = page.locator(".warmload-speed").inner_text()
    window.press("Copy report")
    window.is_told("The report is on the clipboard", beside=window.button("Copy report"))
    report = page.evaluate("navigator.clipboard.readText()")
    assert speed in report
    window.sees("folders", str(app.models))
    assert str(app.scratch) not in report

    page.route("**/v1/panel/pin", lambda route: route.continue_(post_data='{"checkpoint": "gone"}'))
    window.press(f"Pin {PLAIN}")
    window.is_told("There is no such checkpoint", beside=window.button(f"Pin {PLAIN}"))


def test_optimise_and_merge_ask_first(app, models, browser):
    write(models / MARKUP, weights(count=1, dtype=torch.float32))
    write_shards(models / "t5", weights(count=3, shape=(8, 8)))
    window = Window(browser, app.start().url, WIDE)
    window.press("Merge t5/model.safetensors.index.json")
    in_view(window.dialog.get_by_text("This merges 3 files into t5.safetensors"))
    window.press("Not now")
    window.press(f"Optimise {MARKUP}")
    in_view(window.dialog.get_by_text("which saves 5 MB (50%)"))
    assert len(list(models.iterdir())) == 3
    window.button("Write the new file").dblclick()
    window.sees_state(MARKUP.replace(".safetensors", "-fp16.safetensors"), "Cold")
    window.sees("conversion", "is written, 5 MB")
    assert (len(list(models.iterdir())), window.page.locator("#warmload_panel img").count()) == (4, 0)
