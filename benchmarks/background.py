"""Times how much reading the next model ahead slows sampling, in a running web UI with Warmload on this machine.

python benchmarks/background.py URL FIRST SECOND [--steps N]

The two checkpoints take turns, so each is the likeliest after the other. Each image follows a warm switch, whose own
time is left out. The read costs the same at any --steps, so a short image shows it best.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from bars import Bar, report
from warmload.common.units import format_bytes
from warmload.system.page_cache import drop_from_page_cache
from web_ui import Selection, WebUi

_BAR = 1.03
_POLL_SECONDS = 0.5


class Turn(NamedTuple):
    seconds: float
    reading_share: float
    pixels: str


def turn(host: WebUi, selection: Selection, following: Selection, steps: int, *, reads_ahead: bool) -> Turn:
    """`following` is running at the start."""
    host.set(warmload_read_ahead=False, warmload_ram_budget="0")  # An evicted model would not be read ahead.
    host.set(warmload_ram_budget="Automatic")
    host.act("preload", selection)
    host.wait_until_quiet()
    drop_from_page_cache(*host.files(following))
    host.set(warmload_read_ahead=reads_ahead)
    began, reading = time.time(), []
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(host.select_and_draw, selection, steps=steps)
        while not wait([drawing], _POLL_SECONDS).done:  # On both sides, so that the asking costs them the same.
            reading.append(host.models()[following.checkpoint]["background"] == "reading")
    drawn, load, read = drawing.result(), host.load_since(began), host.models()[following.checkpoint]["ram_bytes"]
    if load["source"] != "ram":
        sys.exit(f"{selection.checkpoint} was not warm. Is there RAM for it?")
    if bool(read or any(reading)) != reads_ahead:
        sys.exit(f"{following.checkpoint} was {'not ' if reads_ahead else ''}read ahead during the image.")
    result = Turn(drawn.seconds - load["seconds"], statistics.mean(reading or [0]), drawn.pixels)
    print(f"  {selection.checkpoint}: {result.seconds:.2f} s, with {format_bytes(read)} read ahead", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("names", nargs=2, help="two checkpoints of one architecture")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--runs", type=int, default=6, help="of each side")
    options = parser.parse_args()
    host, pair = WebUi(options.url), [Selection(name) for name in options.names]
    host.wait_for_first_model()
    for selection in pair * 3:  # Teaches the habit.
        host.select_and_draw(selection)
        host.wait_for_hash(selection)
    turns: dict[bool, list[Turn]] = {True: [], False: []}
    images = set()
    try:
        for number in range(2 * options.runs):
            reads_ahead = number % 4 in (0, 3)  # Each side gets both models, and goes first as often.
            result = turn(host, pair[number % 2], pair[1 - number % 2], options.steps, reads_ahead=reads_ahead)
            turns[reads_ahead].append(result)
            images.add((number % 2, result.pixels))
    finally:
        host.set(warmload_read_ahead=True)
    if len(images) > len(pair):
        sys.exit("A checkpoint gave two different images.")
    print(f"The read lasted {statistics.median(each.reading_share for each in turns[True]):.0%} of the image.")
    busy, quiet = ([each.seconds for each in turns[side]] for side in (True, False))
    return report([Bar(f"{options.steps} steps, reading ahead", busy, "nothing in the background", quiet, _BAR)])


if __name__ == "__main__":
    sys.exit(main())
