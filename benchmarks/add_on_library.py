"""Holds a web UI with 10,000 LoRAs to its bars: its start beside stock's, and its table beside one of 1,000.

python benchmarks/add_on_library.py --stock COMMAND URL --warmload COMMAND URL LORA

Each COMMAND is as for days.py, and also gives the web UI "$LORAS" as its --lora-dir. The files are hard links to LORA.
Each start is a first one, with nothing remembered.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from bars import Bar, report
from launching import fresh_launcher

FEW, MANY = 1000, 10_000
_PAGE_MILLISECONDS = 600_000
_REST_MILLISECONDS = 5000


def open_table(browser: Browser, url: str) -> float:
    page = browser.new_page()
    page.set_default_timeout(_PAGE_MILLISECONDS)
    page.route(lambda address: not address.startswith(url), lambda route: route.abort())
    page.goto(url)
    page.locator("#tabs > .tab-nav button", has_text="Warmload").click()
    (button := page.locator("#warmload_panel").get_by_role("button", name="LoRAs")).wait_for()
    # The web UI draws a card for each LoRA some seconds after the page has loaded, which stops the browser for a while.
    page.locator("#txt2img_lora_cards .card").last.wait_for(state="attached")
    page.wait_for_timeout(_REST_MILLISECONDS)
    button.hover()
    began = time.perf_counter()
    button.click()
    page.locator('#warmload_panel table[aria-label="LoRAs"] tbody tr').last.get_by_text("fp16").wait_for()
    seconds = time.perf_counter() - began
    page.close()
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for side in "stock", "warmload":
        parser.add_argument(f"--{side}", nargs=2, required=True, metavar=("COMMAND", "URL"))
    parser.add_argument("lora", type=Path, help="in fp16")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    starts, tables = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.lora.parent) as scratch, sync_playwright() as driver:
        for count in FEW, MANY:
            for index in range(count):
                (folder := Path(scratch, str(count), f"style-{index % 20}")).mkdir(parents=True, exist_ok=True)
                os.link(options.lora, folder / f"lora-{index}.safetensors")
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        for side, count in [("warmload", FEW), ("stock", MANY), ("warmload", MANY)] * options.runs:
            command, url = getattr(options, side)
            os.environ["LORAS"] = str(Path(scratch, str(count)))
            with fresh_launcher(command, url, None, [], with_warmload=side == "warmload") as launcher:
                began = time.perf_counter()
                host = launcher.start()
                starts[side, count].append(time.perf_counter() - began)
                if side == "warmload":
                    tables[count].append(open_table(browser, url))
                steps = host.get("/internal/profile-startup")["records"]
                own = sum(seconds for step, seconds in steps.items() if "warmload" in step or step.endswith("/web.py"))
                print(f"{side}, {count}: {starts[side, count][-1]:.1f} s, of which {own:.1f} s are ours.", flush=True)
    start = Bar(f"Start with {MANY} LoRAs", starts["warmload", MANY], "stock", starts["stock", MANY], 1.05)
    return report([start, Bar(f"Open the table of {MANY}", tables[MANY], f"{FEW} LoRAs", tables[FEW], 3.0)])


if __name__ == "__main__":
    sys.exit(main())
