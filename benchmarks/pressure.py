"""Has another process take the RAM that a web UI alone would leave, while Warmload's cache is full. Linux only.

python benchmarks/pressure.py COMMAND URL RUNNING PINNED COLD [MORE...] --models FOLDER (--limit GB | --room GB)

COMMAND is as in days.py. Both processes share one memory cgroup. Each case first runs without a cache, which gives the
host's own peak and the right image. MORE checkpoints fill the cache where those three do not.
"""

import argparse
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launching import Launcher, add_limit_arguments, check_limit, find_files, fresh_launcher, host_use
from warmload.common.units import KIB, MIB, format_bytes
from warmload.system.page_cache import drop_from_page_cache
from web_ui import HostError, Selection

_CASES = ("idle", "sampling", "warm-load", "cold-load")
_NOISE_BYTES = 64 * MIB
_HOLD_SECONDS = 3
_POLL_SECONDS = 0.1


@dataclass
class Squeeze:
    levels: list[tuple[float, int]] = field(default_factory=list)  # Of the cache, by seconds since the taking began.
    taking_seconds: float | None = None
    pixels: str = ""

    def describe(self) -> str:
        start, lowest = self.levels[0][1], min(level for _, level in self.levels)
        if lowest > start - _NOISE_BYTES:
            return "The cache did not give way."
        first = next(moment for moment, level in self.levels if level <= start - _NOISE_BYTES)
        last = next(moment for moment, level in self.levels if level < lowest + _NOISE_BYTES)
        return f"The cache gave up {format_bytes(start - lowest)}, from {first:.1f} s until {last:.1f} s."


class Trial:
    def __init__(self, launcher: Launcher, limit: int, options: argparse.Namespace) -> None:
        self._host, self._group, self._limit, self._options = launcher.start(), launcher.group, limit, options
        self._running, self._pinned, self._cold, *self._more = map(Selection, options.checkpoints)
        self._host.wait_for_first_model()
        self._host.set(warmload_ram_budget="0")
        for selection in self._cold, self._pinned, self._running:
            self._host.select_and_draw(selection)
            self._host.wait_for_hash(selection)

    def alone(self, case: str) -> tuple[int, str]:
        """The host's peak and its image, while the budget is still 0."""
        self._host.wait_until_quiet()
        with self._group.watching() as peaks:
            pixels = self._work(case)
        self._host.select_and_draw(self._running)
        return peaks.anonymous, pixels

    def squeezed(self, case: str, own_peak: int, pixels: str) -> int:
        """Returns the exit status."""
        host, group = self._host, self._group
        nbytes = self._limit - own_peak - int(self._options.margin * 1e9)
        self._fill_cache(case)
        cached, began = self._cached(), time.time()
        print(f"{case}: the host alone needs {format_bytes(own_peak)}, and the cache holds {format_bytes(cached)}.")
        if cached <= self._options.margin * 1e9 or nbytes <= 0:
            raise HostError("The cache holds too little for a test. Raise the limit.")
        with group.watching() as peaks:
            squeeze = self._squeeze(case, nbytes)
        if group.kills() or squeeze.taking_seconds is None:
            raise HostError("The other process did not get its RAM.")
        sources = "".join(f" A load came from {load['source']}." for load in host.loads_since(began))
        print(f"  Taken: {format_bytes(nbytes)} in {squeeze.taking_seconds:.1f} s. {squeeze.describe()}{sources}")
        print(f"  Nothing was killed. Lowest headroom: {format_bytes(self._limit - peaks.anonymous)}.", flush=True)
        if case.endswith("load"):
            host.select_and_draw(self._running)
        back = self._seconds_until_pin_is_warm()
        image = "is the same" if squeeze.pixels == pixels else "DIFFERS"
        pin = "is NOT WARM again" if back is None else f"is warm after {back:.1f} s"
        print(f"  The image {image}. The pinned model {pin}.", flush=True)
        return int(squeeze.pixels != pixels or back is None)

    def _work(self, case: str) -> str:
        if case.endswith("load"):
            return self._host.select_and_draw(self._pinned if case == "warm-load" else self._cold).pixels
        return self._host.draw(self._running, steps=self._options.steps if case == "sampling" else 1).pixels

    def _fill_cache(self, case: str) -> None:
        self._host.set(warmload_ram_budget="Automatic")
        self._host.act("pin", self._pinned)
        if self._seconds_until_pin_is_warm() is None:
            raise HostError(f"{self._pinned.checkpoint} does not get warm. Raise the limit.")
        for selection in *self._more, self._running, *([] if case == "cold-load" else [self._cold]):
            with suppress(HostError):  # It is refused if it does not fit.
                self._host.act("preload", selection)
            self._host.wait_until_quiet()

    def _squeeze(self, case: str, nbytes: int) -> Squeeze:
        host, squeeze, pace = self._host, Squeeze(), self._options.pace * 1e9
        level = self._resident if case == "idle" else self._cached  # A request might wake an idle host.
        program = [sys.executable, "-S", str(Path(__file__).with_name("take_memory.py")), str(nbytes), str(pace)]
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(self._work, case) if case == "sampling" else None
            while work and not work.done() and not self._is_sampling():
                time.sleep(_POLL_SECONDS)
            if case == "cold-load":
                host.act("evict", self._cold)
                drop_from_page_cache(*host.files(self._cold))
            squeeze.levels.append((0, level()))
            with self._group.start(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as taker:
                assert taker.stdout
                began = time.monotonic()
                while taker.poll() is None:
                    time.sleep(_POLL_SECONDS)
                    squeeze.levels.append((now := time.monotonic() - began, level()))
                    if squeeze.taking_seconds is None and select.select([taker.stdout], [], [], 0)[0]:
                        squeeze.taking_seconds = float(taker.stdout.readline() or "inf")
                        if case == "sampling" and work and work.done():
                            print("  The image was finished before the RAM was taken. Raise --steps.")
                    if work is None and case != "idle" and self._is_tight(squeeze, pace):
                        work = pool.submit(self._work, case)
                    has_held = squeeze.taking_seconds is not None and now > squeeze.taking_seconds + _HOLD_SECONDS
                    if has_held and (work is None or work.done()):
                        squeeze.pixels = work.result() if work else self._work(case)
                        break
        return squeeze

    def _is_tight(self, squeeze: Squeeze, pace: float) -> bool:
        """A load is short, so it starts only once the pressure is felt."""
        gives_way = squeeze.levels[-1][1] <= squeeze.levels[0][1] - _NOISE_BYTES
        return gives_way or squeeze.taking_seconds is not None or self._limit - self._group.anonymous() < pace

    def _is_sampling(self) -> bool:
        state = self._host.get("/sdapi/v1/progress?skip_current_image=true")["state"]
        return bool(state["job_count"] and state["sampling_step"])

    def _cached(self) -> int:
        return sum(model["ram_bytes"] for model in self._host.models().values())

    def _resident(self) -> int:
        try:
            lines = Path(f"/proc/{self._host.process.pid}/status").read_text().splitlines()
        except OSError as error:
            raise HostError("The web UI has ended.") from error
        return sum(int(line.split()[1]) * KIB for line in lines if line.startswith(("RssAnon", "RssShmem")))

    def _seconds_until_pin_is_warm(self) -> float | None:
        began = time.monotonic()
        while not self._host.models()[self._pinned.checkpoint]["cached"]:
            if time.monotonic() > began + self._options.pin_seconds:
                return None
            time.sleep(0.5)
        return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command")
    parser.add_argument("url")
    parser.add_argument("checkpoints", nargs="+")
    add_limit_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--pace", type=float, default=1, help="in GB/s")
    parser.add_argument("--margin", type=float, default=0.3, help="GB that the other process leaves")
    parser.add_argument("--steps", type=int, default=20, help="enough for sampling to outlast the taking")
    parser.add_argument("--pin-seconds", type=float, default=120, help="how long the pinned model may take to return")
    options = parser.parse_args()
    if len(options.checkpoints) < 3:
        parser.error("Name three checkpoints or more.")
    selections = [Selection(name) for name in options.checkpoints]
    files = find_files(options.models, selections)
    if options.room is None:
        limit = int(options.limit * 1e9)
    else:
        limit = host_use(options.command, options.url, selections[0], with_warmload=True) + int(options.room * 1e9)
    check_limit(limit)
    print(f"The limit is {format_bytes(limit)}.", flush=True)
    with fresh_launcher(options.command, options.url, limit, files, with_warmload=True) as launcher:
        try:
            trial = Trial(launcher, limit, options)
            alone = {case: trial.alone(case) for case in options.cases}
            return max(trial.squeezed(case, *alone[case]) for case in options.cases)
        except HostError as error:
            sys.exit(f"FAILED, and {launcher.group.kills()} killed for lack of memory. {error}")


if __name__ == "__main__":
    sys.exit(main())
