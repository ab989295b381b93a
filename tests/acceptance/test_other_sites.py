import json

import pytest
from support.browser import open_page
from support.other_site import other_site, proxy_to

pytestmark = pytest.mark.browser

JSON_TYPE = {"Content-Type": "application/json"}


@pytest.fixture
def name(host):
    host.set(warmload_enabled=True, warmload_ram_budget="5")  # A pin that does not fit would be refused anyway.
    name = next(row["name"] for row in host.get("/warmload/v1/models") if not row["problem"] and not row["pinned"])
    yield name
    host.post("/warmload/v1/unpin", {"checkpoint": name})


def is_pinned(host, name):
    return next(row["pinned"] for row in host.get("/warmload/v1/models") if row["name"] == name)


@pytest.mark.parametrize("has_proxy", [False, True])
def test_another_sites_page_can_neither_act_nor_read(host, name, has_proxy):
    with proxy_to(host.url) as proxy, other_site() as fetch:
        routes, body = f"{proxy if has_proxy else host.url}/warmload/v1", json.dumps({"checkpoint": name})
        seen = []
        for path in ("pin", "panel/pin"):
            seen += fetch(f"{routes}/{path}", method="POST", headers=JSON_TYPE, body=body)
            seen += fetch(f"{routes}/{path}", method="POST", mode="no-cors", body=body)
        for path in ("models", "loads", "panel", "panel/report"):
            seen += fetch(f"{routes}/{path}")
    assert (is_pinned(host, name), seen) == (False, ["hidden"] * 16)


def test_the_tab_still_acts(host, name):
    with open_page(host.url) as page:
        page.locator("#tabs > .tab-nav button", has_text="Warmload").click()
        page.locator("#warmload_search").fill(name)
        page.get_by_label(f"Pin {name}", exact=True).click()
        page.get_by_label(f"Unpin {name}", exact=True).wait_for()
    assert is_pinned(host, name)
