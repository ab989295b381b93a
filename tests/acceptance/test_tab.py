import pytest
from support.browser import choose, open_page, wait_until

pytestmark = pytest.mark.browser

DROPDOWN = ":is(#setting_sd_model_checkpoint, #quicksettings .model_selection:not([id^=setting]))"  # Forge's has no id.


def test_the_dropdown_switches_and_the_tab_shows_it(warm, checkpoints):
    warm.load(checkpoints[1])
    warm.load(checkpoints[0])
    with open_page(warm.url) as page:
        page.locator("#tabs > .tab-nav button", has_text="Warmload").click()
        newest = page.locator(".warmload-load").first
        newest.get_by_text(checkpoints[0], exact=True).wait_for()
        choose(page, DROPDOWN, checkpoints[1])
        if warm.is_forge:
            wait_until(page, lambda: warm.option("sd_model_checkpoint").startswith(checkpoints[1]))
            warm.draw()
        newest.get_by_text(checkpoints[1], exact=True).wait_for()
        assert "Check the header" in newest.inner_text()
    assert warm.option("sd_model_checkpoint").startswith(checkpoints[1])


def test_a_bad_file_gets_a_pop_up_and_the_dropdown_goes_back(warm, checkpoints, bad_files):
    warm.select(checkpoints[0])
    with open_page(warm.url) as page:
        selection_is = f"name => document.querySelector('{DROPDOWN} input')?.value.startsWith(name)"
        page.wait_for_function(f"document.querySelector('{DROPDOWN} input')?.value")
        page.wait_for_timeout(3000)  # The page's own start-up sets the dropdown, in Neo from a preset.
        if page.evaluate(selection_is, checkpoints[1]):  # Choosing what it shows would send nothing.
            choose(page, DROPDOWN, checkpoints[0])
            page.wait_for_timeout(2000)
        choose(page, DROPDOWN, checkpoints[1])
        wait_until(page, lambda: warm.option("sd_model_checkpoint").startswith(checkpoints[1]))
        warm.draw()  # The dropdown ignores a choice until the switch before it has ended.
        page.wait_for_timeout(2000)
        choose(page, DROPDOWN, bad_files[0])
        assert bad_files[0] in page.locator(".toast-body").first.inner_text()
        page.wait_for_function(selection_is, arg=checkpoints[1])


def test_the_table_pins_and_switches_and_the_dropdown_has_marks(warm, checkpoints):
    warm.load(checkpoints[0])
    warm.post("/warmload/v1/evict", {"checkpoint": checkpoints[1]})
    with open_page(warm.url) as page:
        page.wait_for_timeout(3000)
        page.locator("#tabs > .tab-nav button", has_text="Warmload").click()
        page.locator("#warmload_search").fill(checkpoints[1])
        row = page.locator("#warmload_panel tbody tr").filter(has=page.get_by_text(checkpoints[1], exact=True))
        row.get_by_text("Pin", exact=True).click()
        try:
            row.locator(".warmload-warm").wait_for()
            page.locator(f"{DROPDOWN} input").click()
            assert checkpoints[1] in page.locator(f"{DROPDOWN} li[data-warmload-mark='warm, pinned']").inner_text()
            page.locator(f"{DROPDOWN} input").blur()
            row.get_by_text("Switch", exact=True).click()
            wait_until(page, lambda: warm.option("sd_model_checkpoint").startswith(checkpoints[1]))
            warm.draw()
            row.locator(".warmload-active").wait_for()
        finally:
            warm.post("/warmload/v1/unpin", {"checkpoint": checkpoints[1]})
    assert (warm.loads()[0]["checkpoint"], warm.loads()[0]["source"]) == (checkpoints[1], "ram")
