"""A quick round of the tab in Firefox."""

import pytest
from support.browser import firefox
from support.files import noise, write
from support.waiting import wait_until

pytestmark = pytest.mark.browser

_FIND_IN_VIEW = """
    const [selector, words, scrolls] = arguments;
    const found = [...document.querySelectorAll(selector)].find((each) => each.innerText.includes(words));
    if (scrolls) found?.scrollIntoView({block: "center"});
    const box = found?.getBoundingClientRect();
    return box?.height && box.top >= 0 && box.bottom <= innerHeight && box.right <= innerWidth ? found : null;
"""
_ENTER, _ESCAPE = "\ue007", "\ue00c"


def test_a_switch_a_remedy_a_refusal_and_a_dialog(app):
    def in_view(selector, words="", scrolls=False):
        return wait_until(lambda: browser.execute_script(_FIND_IN_VIEW, [selector, words, scrolls]))

    def dropdown():
        return browser.find_element("css selector", "#warmload_checkpoint input")

    write(app.models / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    app.set("slow")
    with firefox(app.scratch) as browser:
        browser.set_window_rect(width=1366, height=768)
        browser.navigate(app.start().url)
        in_view('[aria-label="Switch a.safetensors"]', scrolls=True).click()
        wait_until(lambda: dropdown().get_property("value") == "a.safetensors")
        in_view(".warmload-main", "Pin it", scrolls=True).send_keys(_ENTER)
        in_view(".warmload-verdict", "It is pinned")
        dropdown().click()
        in_view('li[aria-label="lora.safetensors"]').click()
        in_view(".warmload-alert", "is a LoRA")
        in_view(".warmload-alert button").click()
        in_view("[data-key=budget]", scrolls=True).click()
        in_view("dialog[open] input").send_keys(_ESCAPE)
        in_view(":focus", "Change the budget")
        app.stop()
        in_view("#warmload_corner p", "does not answer")
