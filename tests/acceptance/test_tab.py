import os
from pathlib import Path

import pytest
from support.browser import choose, in_view, launched, new_window, open_page, scrolled_to, wait_until
from support.waiting import wait_until as wait_for

pytestmark = pytest.mark.browser

DROPDOWN = ":is(#setting_sd_model_checkpoint, #quicksettings .model_selection:not([id^=setting]))"  # Forge's has no id.


def shows(page, name):
    page.wait_for_function(f"name => document.querySelector('{DROPDOWN} input')?.value.startsWith(name)", arg=name)


def settled(page):
    page.wait_for_function(f"document.querySelector('{DROPDOWN} input')?.value")
    page.wait_for_timeout(4000)  # The page's own start-up sets the dropdown, in Neo from a preset.
    return page


def open_tab(page, title="Warmload"):
    page.locator("#tabs > .tab-nav button", has_text=title).click()


def test_the_dropdown_switches_and_the_tab_shows_the_wait(warm, checkpoints):
    with open_page(warm.url) as page:
        settled(page)
        warm.load(checkpoints[0])
        shows(page, checkpoints[0])
        open_tab(page)
        choose(page, DROPDOWN, checkpoints[1])
        wait_until(page, lambda: warm.option("sd_model_checkpoint").startswith(checkpoints[1]))
        warm.draw()
        top = page.locator("[data-section=wait]")
        in_view(top.get_by_text(checkpoints[1], exact=True).first)
        for part in ".warmload-shares", ".warmload-verdict":
            in_view(top.locator(part).first)
        scrolled_to(page.locator("[data-section=jobs] summary").first).click()
        scrolled_to(page.locator("[data-section=jobs]").get_by_text("Not attributed").first)
        scrolled_to(page.locator("[data-section=roles]").get_by_text("LoRAs")).click()
        scrolled_to(page.locator('table[aria-label="LoRAs"] tbody tr').first)


def test_a_bad_file_gets_a_message_on_any_tab_and_the_dropdown_goes_back(warm, checkpoints, bad_files):
    with open_page(warm.url) as page:
        settled(page)
        warm.load(checkpoints[1])
        shows(page, checkpoints[1])
        page.wait_for_timeout(1000)
        choose(page, DROPDOWN, bad_files[0])
        alert = in_view(page.locator(".warmload-alert", has_text=bad_files[0]))
        shows(page, checkpoints[1])
        in_view(alert).get_by_text("Dismiss").click()
        alert.wait_for(state="detached")


def test_the_table_pins_and_switches_and_a_second_window_follows(warm, checkpoints):
    with launched() as browser:
        page, other = (settled(new_window(browser, warm.url)) for _ in range(2))
        warm.load(checkpoints[0])
        warm.post("/warmload/v1/evict", {"checkpoint": checkpoints[1]})
        open_tab(page)
        page.locator("#warmload_search").fill(checkpoints[1])
        row = page.locator("#warmload_panel tbody tr").filter(has=page.get_by_text(checkpoints[1], exact=True))
        row.get_by_text("Pin", exact=True).click()
        try:
            scrolled_to(row.locator(".warmload-warm"))
            page.locator(f"{DROPDOWN} input").click()
            assert checkpoints[1] in page.locator(f"{DROPDOWN} li[data-warmload-mark='warm, pinned']").inner_text()
            page.locator(f"{DROPDOWN} input").blur()
            row.get_by_text("Switch", exact=True).click()
            shows(page, checkpoints[1])
            shows(other, checkpoints[1])
            warm.draw()
            scrolled_to(row.locator(".warmload-active"))
        finally:
            warm.post("/warmload/v1/unpin", {"checkpoint": checkpoints[1]})
    assert (warm.loads()[0]["checkpoint"], warm.loads()[0]["source"]) == (checkpoints[1], "ram")


def test_a_page_that_follows_does_not_undo_an_api_clients_choice(warm, checkpoints):
    def choose_again_before_the_page_hears(route):
        answer = route.fetch()
        if checkpoints[1] in answer.text() and not overtaken:
            overtaken.append(warm.select(checkpoints[0]))
        route.fulfill(response=answer)

    with open_page(warm.url) as page:
        overtaken = []
        settled(page)
        warm.load(checkpoints[0])
        shows(page, checkpoints[0])
        page.wait_for_timeout(2000)
        page.route("**/run/predict*", choose_again_before_the_page_hears)
        warm.load(checkpoints[1])
        wait_until(page, lambda: overtaken)
        page.wait_for_timeout(3000)
        assert warm.option("sd_model_checkpoint").startswith(checkpoints[0])
        shows(page, checkpoints[0])


def test_a_budget_from_the_tab_outlives_apply_in_settings(warm):
    with open_page(warm.url) as page:
        open_tab(settled(page))
        try:
            page.get_by_text("Change the budget").click()
            page.locator("#warmload_budget input").fill("7 GB")
            page.keyboard.press("Enter")
            in_view(page.locator("#warmload_message", has_text="The budget is now"))
            page.wait_for_timeout(1500)
            open_tab(page, "Settings")
            page.locator("#settings_submit").click()
            page.get_by_text("settings changed").wait_for()
            assert warm.get("/warmload/v1/panel")["settings"]["warmload_ram_budget"] == "7 GB"
        finally:
            warm.set(warmload_ram_budget="Automatic")


def test_switch_loads_a_file_that_has_replaced_the_running_one(warm, checkpoints):
    first, second = (Path(warm.checkpoints()[name]["filename"]) for name in checkpoints[:2])
    own = first.with_name("tab-test.safetensors")
    warm.select(checkpoints[1])
    expected = warm.draw().pixels
    os.link(first, own)
    try:
        wait_for(lambda: own.name in warm.checkpoints())
        with open_page(warm.url) as page:
            open_tab(settled(page))
            warm.load(own.name)
            os.link(second, own.with_suffix(".new"))
            own.with_suffix(".new").replace(own)
            in_view(page.locator("[data-section=loaded]").get_by_text("Its file has been replaced"))
            page.locator("#warmload_search").fill(own.name)
            page.locator(f'[aria-label="Switch {own.name}"][aria-disabled=false]').click()
            page.wait_for_timeout(2000)
            assert warm.draw().pixels == expected
            scrolled_to(page.locator("#warmload_panel tbody .warmload-active"))
    finally:
        warm.select(checkpoints[0])
        own.unlink()
