import pytest
from support.browser import NARROW, WIDE, launched
from support.files import weights, write
from support.tab import App, Window


@pytest.fixture
def app(tmp_path):
    """Not started yet, with a.safetensors and b.safetensors."""
    app = App(tmp_path)
    for seed, name in enumerate("ab"):
        write(app.models / f"{name}.safetensors", weights(seed, count=1))
    yield app
    (tmp_path / "held").unlink(missing_ok=True)
    app.stop()


@pytest.fixture
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def windows(app, browser):
    """Starts the app, and gives a wide window and a narrow one."""

    def start(*arguments, query=""):
        url = app.start(*arguments).url + query
        return Window(browser, url, WIDE), Window(browser, url, NARROW)

    return start
