"""`warmload ui` on a drive that a test can slow or hold, and a user's window on it."""

import socket
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from support.browser import choose, in_view, new_window, scrolled_to
from support.standalone import serving
from support.waiting import wait_until

DROPDOWN = "#warmload_checkpoint"


def model_the_drive(scratch):
    """In the app's process. Files in `scratch` set how the models' drive behaves."""
    from warmload.loader import stage_job
    from warmload.manager.catalog import folder as scanning
    from warmload.store.staged import folder
    from warmload.system import drives
    from warmload.transfer import sources

    def read_at(file, path, offset, into, **options):
        if "models" in path.parts:
            while Path(scratch, "held").exists():
                time.sleep(0.02)
            time.sleep(len(into) / 10e6 * Path(scratch, "slow").exists())
        original(file, path, offset, into, **options)

    original, sources.read_at = sources.read_at, read_at
    stage_job.on_one_drive = lambda source, staging: False
    drives.can_write_in = scanning.can_write_in = lambda place: "read-only" not in place.parts
    folder.FREE_BYTES_LEFT = 0


class App:
    """It keeps its port and its state through a restart."""

    def __init__(self, scratch):
        self.scratch, self.models = scratch, scratch / "models"
        self.models.mkdir(exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self._running = ExitStack()

    def start(self, *arguments):
        first = f"from support.tab import model_the_drive; model_the_drive({str(self.scratch)!r})"
        command = ("--models", str(self.models), "--port", str(self._port), *arguments)
        self.url = self._running.enter_context(serving(self.scratch, *command, first=first))
        return self

    def stop(self):
        self._running.close()

    def set(self, behaviour, is_on=True):
        (self.scratch / behaviour).touch() if is_on else (self.scratch / behaviour).unlink()

    def get(self, route):
        return httpx.get(f"{self.url}/warmload/v1/{route}", trust_env=False, timeout=60).json()

    def loaded(self):
        """Oldest first."""
        return [load["checkpoint"] for load in reversed(self.get("loads")) if not load["error"]]


class Window:
    """A narrow one is used by keyboard, and a wide one by mouse."""

    def __init__(self, browser, url, size):
        self.page = new_window(browser, url, size)
        self._by_keyboard = size["width"] < 800
        self.message, self.corner = self.page.locator("#warmload_message"), self.page.locator("#warmload_corner")
        self.dialog = self.page.locator("#warmload_panel dialog[open]")
        self.section("table").locator("*").first.wait_for()

    def section(self, name):
        return self.page.locator(f"[data-section={name}]")

    def row(self, name):
        return self.page.locator("#warmload_panel tbody tr").filter(has=self.page.get_by_text(name, exact=True))

    def button(self, label):
        return self.page.get_by_role("button", name=label, exact=True)

    def press(self, label):
        button = scrolled_to(self.button(label))
        button.press("Enter") if self._by_keyboard else button.click(force=button.is_disabled())

    def sees_state(self, name, state):
        scrolled_to(self.row(name).locator("td .warmload-badge", has_text=state))

    def sees(self, section, words):
        return scrolled_to(self.section(section).get_by_text(words).first)

    def is_told(self, words, *, beside):
        def is_beside():  # A redraw may move both between the two looks.
            message, control = (each.bounding_box() for each in shown)
            gaps = message["y"] - control["y"] - control["height"], control["y"] - message["y"] - message["height"]
            return 0 <= max(gaps) < 10

        shown = [in_view(each) for each in (self.message.filter(has_text=words), beside)]
        wait_until(is_beside, 5)

    def switch(self, name):
        self.press(f"Switch {name}")
        self.sees_state(name, "Active")

    def choose(self, name):
        wait_until(lambda: name in self.entries())
        choose(self.page, DROPDOWN, name)

    def shows_in_dropdown(self, name):
        self.page.wait_for_function(f"name => document.querySelector('{DROPDOWN} input').value == name", arg=name)

    def entries(self):
        """Each entry of the dropdown with its mark."""
        self.page.wait_for_timeout(800)  # An open list is not updated.
        self.page.locator(f"{DROPDOWN} input").click()
        self.page.wait_for_timeout(300)
        found = self.page.locator(f"{DROPDOWN} li").evaluate_all(
            "all => all.map(e => [e.ariaLabel, e.dataset.warmloadMark])"
        )
        self.page.locator(f"{DROPDOWN} input").blur()
        self.page.locator(f"{DROPDOWN} li").first.wait_for(state="detached")
        return dict(found)
