"""The page follows the server, in two windows of which one is narrow and used by keyboard."""

import os
import sys

import pytest
from support.browser import in_view, scrolled_to
from support.files import noise, weights, write
from support.tab import DROPDOWN
from support.waiting import wait_until

pytestmark = pytest.mark.browser

A, B, C = (f"{name}.safetensors" for name in "abc")


def test_a_refusal_is_seen_until_it_is_dismissed(app, windows):
    write(app.models / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    (app.models / "half.safetensors").write_bytes((app.models / A).read_bytes()[:-999])
    wide, narrow = windows()
    wide.switch(A)
    wide.choose("lora.safetensors")
    for window in wide, narrow:
        in_view(window.corner.get_by_text("is a LoRA"))
        window.shows_in_dropdown(A)
    wide.page.add_style_tag(content="#warmload_panel { display: none !important; }")  # As on another tab.
    wide.page.locator(f"{DROPDOWN} input").fill("half.safetensors")
    wide.page.keyboard.press("Enter")
    in_view(wide.corner.get_by_text("is truncated"))
    in_view(wide.corner.get_by_text("is a LoRA"))
    narrow.corner.get_by_role("button", name="Dismiss").first.press("Enter")
    wide.corner.get_by_text("is a LoRA").wait_for(state="detached")
    in_view(wide.corner.get_by_text("is truncated"))
    narrow.press("Switch half.safetensors")
    narrow.is_told("is truncated", beside=narrow.button("Switch half.safetensors"))


def test_the_running_models_file_is_replaced_renamed_and_deleted(app, windows):
    both = wide, narrow = windows()
    wide.switch(A)
    os.replace(write(app.scratch / "other", weights(7, count=2)), app.models / A)
    for window in both:
        window.sees("loaded", "Its file has been replaced")
        scrolled_to(window.row(A).get_by_text("from an earlier file of this name"))
        window.sees_state(A, "Cold")
        window.sees("gauge", "Nothing is warm")
    narrow.switch(A)
    assert [load["bytes_read"] for load in app.get("loads")] == [2 * 1200 * 2048 * 2, 1200 * 2048 * 2]

    (app.models / A).rename(app.models / C)
    for window in both:
        window.sees_state(C, "Active")
        window.shows_in_dropdown(C)
        window.sees("gauge", C)
        window.sees("wait", f"Its file has been renamed to {C}")
    (app.models / C).unlink()
    for window in both:
        window.sees("loaded", "Its file has gone")
        window.sees("gauge", "Nothing is warm")
        assert "has gone" in window.page.locator(DROPDOWN).evaluate("e => getComputedStyle(e, '::after').content")


def test_switch_does_what_the_server_needs_also_after_a_restart(app, windows):
    wide, narrow = windows()
    wide.switch(A)
    narrow.switch(B)
    wide.shows_in_dropdown(B)
    wide.switch(A)
    narrow.shows_in_dropdown(A)
    wait_until(narrow.button(f"Switch {A}").is_disabled)  # The dropdown shows a choice while it still loads.
    narrow.press(f"Switch {A}")
    narrow.is_told("It is loaded", beside=narrow.button(f"Switch {A}"))
    app.stop()
    write(app.models / C, weights(count=1))
    (app.models / B).unlink()
    app.start()
    for window in wide, narrow:
        window.sees("loaded", "No model is loaded")
        window.shows_in_dropdown("")
        wait_until(lambda window=window: list(window.entries()) == [A, C])
    wide.switch(A)
    assert app.loaded() == [A, B, A, A]


def test_a_switch_during_a_load_comes_next_and_progress_is_in_view(app, windows):
    names = [f"model-{index:02}.safetensors" for index in range(13)]
    for name in names:
        write(app.models / name, {"w": noise(9)})
    wide, narrow = windows()
    app.set("held")
    wide.press(f"Switch {names[-1]}")
    in_view(wide.row(names[-1]).get_by_text("Loading"))
    narrow.press(f"Switch {B}")
    narrow.is_told(f"{B} loads next.", beside=narrow.button(f"Switch {B}"))
    for window in wide, narrow:
        in_view(window.corner.get_by_role("progressbar"))
        in_view(window.corner.get_by_text(f"Next: {B}"))
    app.set("held", False)
    wide.sees_state(B, "Active")
    assert app.loaded() == [names[-1], B]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_the_page_outlives_a_server_that_ends_in_mid_load(app, windows):
    wide, narrow = windows()
    app.set("held")
    wide.choose(A)
    in_view(narrow.corner.get_by_role("progressbar"))
    app.stop()
    for window in wide, narrow:
        in_view(window.corner.get_by_text("The server does not answer"))
        assert not window.corner.get_by_role("progressbar").count()
    narrow.press(f"Pin {A}")
    narrow.is_told("does not answer", beside=narrow.button(f"Pin {A}"))
    app.set("held", False)
    app.start()
    wide.corner.get_by_text("The server does not answer").wait_for(state="hidden")
    for name in B, A:
        wide.choose(name)
        narrow.sees_state(name, "Active")
    narrow.switch(B)
    assert app.loaded() == [B, A, B]


def test_a_pin_whose_file_has_gone_is_shown_and_does_not_pass_to_another(app, windows):
    wide, narrow = windows()
    for name in A, B:
        wide.button(f"Pin {name}").dblclick(delay=50)
        wide.sees_state(name, "Pinned")
        (app.models / name).unlink()
        for window in wide, narrow:
            window.sees_state(name, "Missing")
    narrow.press(f"Unpin {B}")
    wide.row(B).wait_for(state="detached")
    app.stop()
    write(app.models / A, weights(7, count=2))
    app.start()
    for window in wide, narrow:
        window.sees_state(A, "Cold")
        scrolled_to(window.button(f"Pin {A}"))


def test_the_focus_stays_near_and_off_other_models_buttons(app, windows):
    for index in range(12):
        write(app.models / f"model-{index:02}.safetensors", {"w": noise(9 + index)})
    wide, narrow = windows()
    for window, name in (wide, "model-02.safetensors"), (narrow, "model-04.safetensors"):
        scrolled_to(window.button(f"Preload {name}")).focus()
        (app.models / name).rename(app.models / f"z-{name}")
        window.row(name).wait_for(state="detached")
        assert in_view(window.page.locator(":focus")).evaluate("element => element.matches('tbody th')")
    narrow.press(f"Pin {A}")
    assert in_view(narrow.button(f"Unpin {A}")).evaluate("element => element == document.activeElement")
    narrow.page.locator("#warmload_search").fill("pinned")
    narrow.row(B).wait_for(state="detached")
    narrow.press(f"Unpin {A}")
    narrow.row(A).wait_for(state="detached")
    assert in_view(narrow.page.locator(":focus")).inner_text() == "Models"
