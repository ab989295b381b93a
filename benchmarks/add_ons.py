"""Holds the wait for LoRAs and ControlNets to its bars. Both hosts run on this machine, with benchmarks/first_step.

python benchmarks/add_ons.py STOCK_URL WARMLOAD_URL [--slow FILE...] [--fast FILE...]

Each FILE is a LoRA or ControlNet in the hosts' folders that neither has used, such as a hard link. A mapped file cannot
leave the page cache, so the slow ones come in pairs of equal files, one for each host. Give more pairs of LoRAs than
the 5 that a host keeps. A wait lasts from the request to the first step, as the other extension sees it.
"""

import argparse
import base64
import io
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from bars import Bar, report
from warmload.cli.benchmark.baselines import PlainRead
from warmload.formats.weight_file import WeightFile
from warmload.system.identity import FileIdentity
from warmload.system.page_cache import bytes_in_page_cache, drop_from_page_cache
from web_ui import Selection, WebUi

FAST_BAR, FAST_CASES = 1.05, ("first use", "repeat")
_COLD_BAR = 1.25
_IDLE_BAR_SECONDS = 0.01
_TIMELINE_ERROR_BAR = 0.05


class Wait(NamedTuple):
    seconds: float
    pixels: str


def kind_of(path: Path) -> str:
    return WeightFile.read(FileIdentity.of(path)).contents.kind


def request_for(host: WebUi, kind: str, path: Path) -> dict[str, Any]:
    if kind == "LoRA":
        return {"prompt": f"a lighthouse <lora:{path.stem}:1>"}
    Image.linear_gradient("L").convert("RGB").save(hint := io.BytesIO(), "PNG")
    name = next(
        each for each in host.get("/controlnet/model_list")["model_list"] if each.partition(" [")[0] == path.stem
    )
    unit = {"enabled": True, "model": name, "image": base64.b64encode(hint.getvalue()).decode()}
    return {"alwayson_scripts": {"controlnet": {"args": [unit]}}}


def wait(host: WebUi, **request: Any) -> Wait:
    host.get("/first-step")
    began = time.time()
    pixels = host.draw(Selection(""), **request).pixels
    return Wait(host.get("/first-step") - began, pixels)


def wait_with(host: WebUi, kind: str, path: Path, *, is_cold: bool) -> Wait:
    drop_from_page_cache(path) if is_cold else PlainRead([path], 1, direct=False)()
    if is_cold and bytes_in_page_cache(path):
        sys.exit(f"{path.name} cannot be dropped from the page cache. Has a host used it before?")
    bytearray(b"1") * (2 * path.stat().st_size)  # A virtual machine is slow to give out RAM that was idle.
    return wait(host, **request_for(host, kind, path))


def in_turns(
    stock: WebUi, warm: WebUi, kind: str, pairs: list[tuple[Path, Path]], *, is_cold: bool
) -> dict[WebUi, list[float]]:
    waits: dict[WebUi, list[Wait]] = {stock: [], warm: []}
    for number, pair in enumerate(pairs):
        for host, path in list(zip((warm, stock), pair, strict=True))[:: -1 if number % 2 else 1]:
            warm.wait_until_quiet()
            waits[host].append(wait_with(host, kind, path, is_cold=is_cold))
        if waits[stock][-1].pixels != waits[warm][-1].pixels:
            sys.exit(f"{pair[0].name} gave another image than in stock.")
    return {host: [each.seconds for each in own] for host, own in waits.items()}


def cold(stock: WebUi, warm: WebUi, kind: str, paths: list[Path], errors: list[float]) -> Iterator[Bar]:
    plain = []
    for path in paths[:2]:
        drop_from_page_cache(path)
        began = time.perf_counter()
        PlainRead([path], 1, direct=False)()
        plain.append(time.perf_counter() - began)
    waits = in_turns(stock, warm, kind, list(zip(paths[::2], paths[1::2], strict=True)), is_cold=True)
    jobs = warm.get("/warmload/v1/jobs")[: len(paths) // 2][::-1]
    errors += [abs(job["seconds"] / outside - 1) for job, outside in zip(jobs, waits[warm], strict=True)]
    for_file = [sum(file["seconds"] for file in job["files"]) for job in jobs]
    yield Bar(f"Cold {kind}, the wait for its file", for_file, "plain read", plain, _COLD_BAR)
    yield Bar(f"Cold {kind}, the whole wait", waits[warm], "stock", waits[stock], None)
    if kind == "LoRA":
        drop_from_page_cache(paths[0])
        before = bytes_in_page_cache(paths[0]) or 0  # reForge may still have it mapped.
        wait(warm, **request_for(warm, kind, paths[0]))
        nbytes = (bytes_in_page_cache(paths[0]) or 0) - before
        (file,) = warm.get("/warmload/v1/jobs")[0]["files"]
        print(f"The first again: from {file['source']}. The system had {before} bytes, and has read {nbytes}.")
        if file["source"] != "ram" or nbytes > 0:
            sys.exit("It was read again.")


def fast(stock: WebUi, warm: WebUi, kind: str, paths: list[Path]) -> Iterator[Bar]:
    for case in FAST_CASES:
        waits = in_turns(stock, warm, kind, [(path, path) for path in paths], is_cold=False)
        yield Bar(f"Cached {kind}, {case}", waits[warm], "stock", waits[stock], FAST_BAR)


def added_to_idle_job(stock: WebUi, warm: WebUi, runs: int) -> float:
    waits = [(wait(stock).seconds, wait(warm).seconds) for _ in range(runs + 1)][1:]
    theirs, ours = map(statistics.median, zip(*waits, strict=True))
    print(f"Nothing to load: {ours * 1000:.1f} ms against stock's {theirs * 1000:.1f} ms (bar: 10 ms more).")
    return float(ours - theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stock")
    parser.add_argument("warmload")
    parser.add_argument("--slow", nargs="+", type=Path, default=[], metavar="FILE", help="on a hard disk")
    parser.add_argument("--fast", nargs="+", type=Path, default=[], metavar="FILE")
    parser.add_argument("--idle-runs", type=int, default=15)
    options = parser.parse_args()
    stock, warm = WebUi(options.stock), WebUi(options.warmload)
    for host in stock, warm:
        host.wait_for_first_model()
        wait(host)
    warm.wait_until_quiet()
    missed = int(bool(options.idle_runs) and added_to_idle_job(stock, warm, options.idle_runs) > _IDLE_BAR_SECONDS)
    errors: list[float] = []
    for kind, paths in groupby(options.slow, kind_of):
        missed |= report(cold(stock, warm, kind, list(paths), errors))
    for kind, paths in groupby(options.fast, kind_of):
        missed |= report(fast(stock, warm, kind, list(paths)))
    if errors:
        print(f"The timeline's total differs from the wait by at most {max(errors):.1%} (bar: 5%).")
    return missed | (max(errors, default=0) > _TIMELINE_ERROR_BAR)


if __name__ == "__main__":
    sys.exit(main())
