"""The check of the machine in the tab, in a browser."""

import json

import pytest
from support.browser import NARROW, WIDE, in_view, scrolled_to, serious_findings
from support.tab import Window

pytestmark = pytest.mark.browser


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_progress_cancel_the_result_and_its_copies(app, browser, size):
    (app.models / "b.safetensors").unlink()
    (app.models / "a.safetensors").rename(app.models / "a&amp;b.safetensors")
    window = Window(browser, app.start().url, size)
    page = window.page
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    window.sees_state("a&amp;b.safetensors", "Cold")
    app.set("held")
    window.press("Check this machine")
    window.sees("check", "of 17: C")
    in_view(window.section("check").get_by_role("progressbar"))
    window.press("Cancel the check")
    window.sees("check", "The check was cancelled.")
    app.set("held", False)

    window.press("Check this machine")
    window.section("check").locator("tr", has_text="Warm, Warmload").wait_for()
    window.sees("check", "passed, 0 failed")
    window.sees("check", "Model: a&amp;b.safetensors")
    for name, outcome in ("Buffered reads, with a cast", "Pass"), ("GPU self-check", "Skipped"):
        assert outcome in scrolled_to(window.row(name)).inner_text()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    window.press("Copy result")
    window.is_told("on the clipboard", beside=window.button("Copy result"))
    assert "| Buffered reads | pass |" in page.evaluate("navigator.clipboard.readText()")
    window.press("Copy as JSON")
    window.is_told("on the clipboard", beside=window.button("Copy as JSON"))
    copied = page.evaluate("navigator.clipboard.readText()")
    assert (len(json.loads(copied)["checks"]), app.scratch.name in copied) == (17, False)
    assert serious_findings(page) == []
