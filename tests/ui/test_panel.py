"""The panel of `warmload ui`, in a browser."""

import sys

import httpx
import pytest
import torch
from support.browser import choose, open_page
from support.files import noise, weights, write, write_shards
from support.standalone import serving
from support.waiting import wait_until

from warmload.manager.modules import Modules
from warmload.manager.service import Service

pytestmark = pytest.mark.browser

DROPDOWN = "#warmload_checkpoint"
MARKUP = "<img src=x onerror=alert(1)> \"'模型.safetensors" if sys.platform != "win32" else "a&amp;b '模型.safetensors"
PLAIN = "plain.safetensors"


@pytest.fixture
def models(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name in (MARKUP, PLAIN):
        write(folder / name, weights(count=1))
    return folder


def row(page, name):
    return page.locator("#warmload_panel tbody tr").filter(has=page.get_by_text(name, exact=True))


def press(page, action, name):
    page.get_by_label(f"{action} {name}", exact=True).click()


def entries(page):
    """Each entry of the dropdown with its mark."""
    page.locator(f"{DROPDOWN} input").click()
    page.wait_for_timeout(300)
    found = page.locator(f"{DROPDOWN} li").evaluate_all("all => all.map(e => [e.ariaLabel, e.dataset.warmloadMark])")
    page.locator(f"{DROPDOWN} input").blur()
    page.locator(f"{DROPDOWN} li").first.wait_for(state="detached")
    return dict(found)


def wait_for_value(page, name):
    page.wait_for_function(f"name => document.querySelector('{DROPDOWN} input').value == name", arg=name)


def test_a_row_shows_its_modules_and_a_pin_warms_them(tmp_path, models):
    encoder = write(tmp_path / MARKUP, weights(count=1))
    Modules(Service(), tmp_path / "state").remember(PLAIN, [encoder])
    with serving(tmp_path, "--models", str(models), "--state", str(tmp_path / "state")) as url, open_page(url) as page:
        line = row(page, PLAIN).locator(".warmload-module")
        line.get_by_text("Cold").wait_for()
        assert line.get_by_text(MARKUP, exact=True).is_visible()
        press(page, "Pin", PLAIN)
        line.get_by_text("Warm").wait_for()
        wait_until(lambda: entries(page)[PLAIN] == "warm, pinned")


def test_the_dropdown_switches_and_the_history_shows_it(tmp_path, models):
    (models / "page.safetensors").write_text("<html>")
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        page.get_by_text("No loads yet").wait_for()
        wait_until(lambda: len(entries(page)) == 3)
        newest = page.locator(".warmload-load").first
        for name, outcome in [(MARKUP, "Disk"), (PLAIN, "Disk"), (MARKUP, "RAM"), ("page.safetensors", "Failed")]:
            choose(page, DROPDOWN, name)
            newest.get_by_text(name, exact=True).wait_for()
            assert newest.locator(".warmload-badge").inner_text() == outcome
        assert "is a web page" in newest.inner_text()
        assert "1 of the last 3 loads" in page.locator("[data-section=history]").inner_text()
        assert page.locator(".warmload-plot i").count() == 3
        assert page.locator("#warmload_panel img").count() == 0
        wait_for_value(page, MARKUP)
        assert len(httpx.get(f"{url}/warmload/v1/loads", trust_env=False).json()) == 4


def test_switch_pin_and_evict_and_a_restart(tmp_path, models):
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        press(page, "Pin", MARKUP)
        row(page, MARKUP).locator(".warmload-warm").wait_for()
        press(page, "Switch", PLAIN)
        row(page, PLAIN).locator(".warmload-active").wait_for()
        wait_for_value(page, PLAIN)
        wait_until(lambda: entries(page) == {MARKUP: "warm, pinned", PLAIN: "warm"})
        assert page.locator(".warmload-gauge i").count() == 2
        press(page, "Switch", MARKUP)
        row(page, PLAIN).locator(".warmload-warm").wait_for()
        press(page, "Evict", PLAIN)
        row(page, PLAIN).locator(".warmload-cold").wait_for()
        assert page.locator("#warmload_panel img").count() == 0
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        row(page, MARKUP).locator(".warmload-warm").wait_for()
        assert page.locator(".warmload-load").count() == 2
        press(page, "Unpin", MARKUP)
        row(page, MARKUP).locator(".warmload-pinned").wait_for(state="detached")


def test_a_new_file_and_a_half_written_one(tmp_path, models):
    whole = (models / PLAIN).read_bytes()
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        row(page, PLAIN).wait_for()
        (models / "xl").mkdir()
        (models / "xl" / "new.safetensors").write_bytes(whole)
        with (models / "half.safetensors").open("wb", buffering=0) as download:
            download.write(whole[: len(whole) // 2])
            row(page, "half.safetensors").get_by_text("are missing").wait_for()
            assert row(page, "half.safetensors").locator(".warmload-incomplete").count() == 1
            assert page.get_by_label("Switch half.safetensors").is_disabled()
            wait_until(lambda: "xl/new.safetensors" in entries(page))
            assert "half.safetensors" not in entries(page)
            download.write(whole[len(whole) // 2 :])
        wait_until(lambda: "half.safetensors" in entries(page))
        choose(page, DROPDOWN, "half.safetensors")
        row(page, "half.safetensors").locator(".warmload-active").wait_for()
        (models / "xl" / "new.safetensors").unlink()
        row(page, "xl/new.safetensors").wait_for(state="detached")
        wait_until(lambda: "xl/new.safetensors" not in entries(page))


def test_by_keyboard_on_a_narrow_dark_page(tmp_path, models):
    for index in range(20):
        write(models / f"model-{index:02}.safetensors", {"w": noise(1 + index)})
    with serving(tmp_path, "--models", str(models)) as url, open_page(f"{url}/?__theme=dark") as page:
        page.set_viewport_size({"width": 360, "height": 700})
        page.get_by_text("1 to 15 of 22").wait_for()
        page.locator("#warmload_search").focus()
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        page.get_by_text("16 to 22 of 22").wait_for()
        page.locator("#warmload_search").focus()
        page.keyboard.type("fp16 MODEL-1")
        page.get_by_text("10 checkpoints", exact=True).wait_for()
        for key in ("Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        page.locator("[aria-sort=ascending]", has_text="Size").wait_for()
        page.keyboard.press("Enter")  # The focus has outlived the redraw.
        page.locator("[aria-sort=descending]", has_text="Size").wait_for()
        assert page.locator("tbody th").first.inner_text() == "model-19.safetensors"
        assert page.locator(".warmload *").evaluate_all("all => all.every(e => e.getBoundingClientRect().right <= 360)")


def test_the_disk_test_the_report_and_a_refusal(tmp_path, models):
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_text("Test this disk").click()
        speed = page.locator(".warmload-speed").inner_text()
        page.get_by_text("Copy report").click()
        page.get_by_text("The report is on the clipboard").wait_for()
        report = page.evaluate("navigator.clipboard.readText()")
        assert speed in report
        assert str(models) in page.locator(".warmload-folder").inner_text()
        assert str(tmp_path) not in report

        page.route("**/v1/panel/pin", lambda route: route.continue_(post_data='{"checkpoint": "gone"}'))
        press(page, "Pin", PLAIN)
        page.locator("#warmload_message", has_text="There is no such checkpoint").wait_for()


def test_optimise_and_merge_ask_first(tmp_path, models):
    write(models / MARKUP, weights(count=1, dtype=torch.float32))
    write_shards(models / "t5", weights(count=3, shape=(8, 8)))
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        press(page, "Merge", "t5/model.safetensors.index.json")
        page.get_by_text("This merges 3 files into t5.safetensors").wait_for()
        page.get_by_text("Not now").click()
        press(page, "Optimise", MARKUP)
        page.get_by_text("which saves 5 MB (50%)").wait_for()
        assert len(list(models.iterdir())) == 3
        page.keyboard.press("Enter")
        row(page, MARKUP.replace(".safetensors", "-fp16.safetensors")).locator(".warmload-cold").wait_for()
        page.get_by_text("is written, 5 MB").wait_for()
        assert not page.get_by_text("Not now").is_visible()
        assert (len(list(models.iterdir())), page.locator("#warmload_panel img").count()) == (4, 0)
