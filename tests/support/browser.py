"""Headless browsers, for the tests of the panel."""

import json
import os
import shutil
import socket
from contextlib import contextmanager

import pytest

WIDE, NARROW = {"width": 1366, "height": 768}, {"width": 400, "height": 768}
MILLISECONDS = int(os.environ.get("WARMLOAD_TEST_MILLISECONDS", 60_000))

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def launched():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=_program("chromium", "chromium-browser"), args=_QUIET)


@contextmanager
def firefox(scratch):
    """Through Mozilla's own driver, since playwright needs a patched Firefox."""
    driver = pytest.importorskip("marionette_driver.marionette", reason="marionette_driver is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = {"headless": True, "gecko_log": str(scratch / "firefox.log"), "workspace": str(scratch)}
    browser = driver.Marionette(
        bin=_program("firefox", "firefox-esr"), port=port, prefs={"network.dns.disabled": True}, **options
    )
    try:
        browser.start_session()
        yield browser
    finally:
        browser.cleanup()


def _program(name, other_name):
    found = os.environ.get(name.upper()) or shutil.which(other_name) or shutil.which(name)
    return found or pytest.skip(f"{name} is neither on PATH nor named by {name.upper()}")


def new_window(browser, url, size=WIDE):
    page = browser.new_page(viewport=size)
    page.set_default_timeout(MILLISECONDS)
    # Gradio asks other hosts for fonts and scripts.
    page.route(lambda address: not address.startswith(url.partition("/?")[0]), lambda route: route.abort())
    page.goto(url)
    return page


@contextmanager
def open_page(url, size=WIDE):
    with launched() as browser:
        yield new_window(browser, url, size)


def in_view(locator):
    """Waits until all of it can be seen without scrolling."""
    from playwright.sync_api import expect

    expect(locator).to_be_visible(timeout=MILLISECONDS)
    expect(locator).to_be_in_viewport(ratio=0.98, timeout=MILLISECONDS)
    return locator


def scrolled_to(locator):
    locator.wait_for()
    locator.evaluate("element => element.scrollIntoView({block: 'center'})")
    return in_view(locator)


def choose(page, dropdown, name):
    page.locator(f"{dropdown} input").click()
    page.locator(f"{dropdown} li[aria-label^={json.dumps(name, ensure_ascii=False)}]").first.click()


def serious_findings(page):
    """Those of axe-core, in our part of the page."""
    if not os.environ.get("AXE"):
        pytest.skip("AXE does not name axe-core's axe.min.js")
    page.add_script_tag(path=os.environ["AXE"])
    violations = page.evaluate("axe.run(['#warmload_panel', '#warmload_corner'])")["violations"]
    serious = (each for each in violations if each["impact"] in ("serious", "critical"))
    return [(each["id"], node["html"], node["failureSummary"]) for each in serious for node in each["nodes"]]


def wait_until(page, condition):
    for _ in range(300):
        if condition():
            return
        page.wait_for_timeout(200)
    pytest.fail("The page's request never reached the server.")
