"""Replays seeded days of use in a stock web UI and then in one with Warmload, each under a memory limit. Linux only.

python benchmarks/days.py DAY... --stock COMMAND URL --warmload COMMAND URL --models FOLDER --checkpoints NAME...
    (--limit GB | --room GB) --results FOLDER [--hdd] [--family SELECTIONS.json KEY...]

Each COMMAND runs a web UI in the foreground, with --api and --data-dir "$DATA_DIR". That folder starts empty.
A day begins when the API answers, with its files out of the page cache. The wait for weights is what selecting and the
next image, or a grid, take beyond the same images again.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path

from bars import Bar, report
from day_plans import DAYS, SDXL_BYTES, Pause, Step, models_in, plan
from day_replay import Job, Outcome, Replay
from launching import add_limit_arguments, check_limit, find_files, fresh_launcher, host_use
from warmload.cli.benchmark.baselines import PlainRead
from warmload.common.units import format_bytes
from warmload.system.page_cache import drop_from_page_cache, supports_direct_reads
from web_ui import IMAGE, Selection, read_selections

_SIDES = ("stock", "warmload")
_FAVOURITES_ON_HARD_DISK_BAR = 0.1
_ANY_DAY_BAR = 1.05


def remembered(results: Path, key: str, measure: Callable[[], float]) -> float:
    """So that a side which is run later gets the same limit."""
    file = results / "machine.json"
    known: dict[str, float] = json.loads(file.read_text()) if file.exists() else {}
    if key not in known:
        known[key] = measure()
        file.write_text(json.dumps(known, indent=1))
    return known[key]


def plain_read_speed(path: Path, *, hard_disk: bool) -> float:
    reads = [PlainRead([path], 1, direct=False)]
    if not hard_disk and supports_direct_reads(path):
        reads.append(PlainRead([path], 4, direct=True))
    seconds = []
    for read in reads * (1 if hard_disk else 2):
        drop_from_page_cache(path)
        began = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - began)
    return path.stat().st_size / min(seconds)


def with_lora(model: Selection, file: str | None) -> Selection:
    return replace(model, request={"prompt": f"{IMAGE['prompt']} <lora:{Path(file).stem}:1>"}) if file else model


class Day:
    def __init__(self, name: str, models: list[Selection], options: argparse.Namespace) -> None:
        self._name, self._models, self._options = name, models, options
        first = find_files(options.models, models[:1])
        self._scale = options.scale or round(sum(path.stat().st_size for path in first) / SDXL_BYTES, 2)
        self._steps = plan(name, len(models), options.switches, seed=options.seed, scale=self._scale)
        self._files = find_files(options.models, (models[number] for number in models_in(self._steps)))
        if options.loras and name != "family":
            loras = dict(zip(dict.fromkeys(models_in(self._steps)), cycle(options.loras)))
            self._files += find_files(options.models, map(Selection, loras.values()))
            self._models = [with_lora(model, loras.get(number)) for number, model in enumerate(models)]

    def measure(self) -> int:
        """Returns the exit status."""
        options, path = self._options, self._files[0].absolute()
        if options.room is None:
            limit = int(options.limit * 1e9)
        else:
            command, url = options.stock
            used = remembered(
                options.results,
                f"{command} with {path} and {self._models[0]}",  # A LoRA's backups take RAM too.
                lambda: host_use(command, url, self._models[0], with_warmload=False),
            )
            limit = int(used + options.room * 1e9)
        speed = remembered(options.results, f"reading {path}", lambda: plain_read_speed(path, hard_disk=options.hdd))
        outcomes = {side: outcome for side in _SIDES if (outcome := self._outcome(side, limit))}
        size = sum(file.stat().st_size for file in self._files)
        skipped = "" if options.stock_pauses else ", and skipped for stock, which does nothing in them"
        print(f"{self._name}: a limit of {format_bytes(limit)}. Pauses are {self._scale} of SDXL's{skipped}.")
        print(f"First reads: {format_bytes(size)} at {format_bytes(speed)}/s, so a wait of {size / speed:.1f} s.")
        for side, outcome in outcomes.items():
            print(f"{side}: {describe(outcome)}", flush=True)
        if any(outcome.failure or outcome.kills for outcome in outcomes.values()):
            return 1
        return self._compare(*outcomes.values()) if len(outcomes) == len(_SIDES) else 0

    def _outcome(self, side: str, limit: int) -> Outcome | None:
        options = self._options
        skips_pauses = side == "stock" and not options.stock_pauses
        steps: list[Step] = [step for step in self._steps if not (skips_pauses and isinstance(step, Pause))]
        command, url = getattr(options, side)
        files = [str(path.absolute()) for path in self._files]
        setup = repr((command, limit, options.reboot, files, self._models[: max(models_in(steps)) + 1], steps))
        file = options.results / f"{self._name}-{side}.json"
        if side not in options.run:
            if not file.exists() or (saved := json.loads(file.read_text())).pop("setup") != setup:
                print(f"{file} has no result for these settings.")
                return None
            return Outcome(jobs=[Job(**job) for job in saved.pop("jobs")], **saved)
        check_limit(limit)
        paused = sum(step.seconds for step in steps if isinstance(step, Pause))
        print(f"{self._name}, {side}, with {paused:.0f} s of pauses:", flush=True)
        with fresh_launcher(command, url, limit, self._files, with_warmload=side == "warmload") as launcher:
            replay = Replay(launcher, self._models)
            outcome = replay.run(steps, lambda: drop_from_page_cache(*self._files) if options.reboot else None)
        file.write_text(json.dumps({"setup": setup, **asdict(outcome)}, indent=1))
        return outcome

    def _compare(self, stock: Outcome, ours: Outcome) -> int:
        differing = sum(a.pixels != b.pixels for a, b in zip(stock.jobs, ours.jobs, strict=True))
        print(f"{differing} of {len(ours.jobs)} images DIFFER." if differing else "Every image equals stock's.")
        limit = _FAVOURITES_ON_HARD_DISK_BAR if self._name == "favourites" and self._options.hdd else _ANY_DAY_BAR
        busy = [[sum(job.seconds for job in outcome.jobs)] for outcome in (ours, stock)]
        bars = [
            Bar(f"{self._name}, wait for weights", [ours.wait()], "stock", [stock.wait()], limit),
            Bar(f"{self._name}, with the images", busy[0], "stock", busy[1], None),
        ]
        return report(bars) | bool(differing)


def describe(outcome: Outcome) -> str:
    peaks = f"peak RAM {format_bytes(outcome.peak_anonymous)}, {format_bytes(outcome.peak_total)} with the page cache"
    if outcome.failure or outcome.kills:
        return f"FAILED after {len(outcome.jobs)} images, {outcome.kills} killed; {peaks}. {outcome.failure or ''}"
    parts = [f"waited {outcome.wait():.1f} s, of which {outcome.wait(only_first=True):.1f} s for first loads"]
    if sources := [source for job in outcome.jobs for source in job.sources]:
        parts.append(f"{sources.count('ram')} of {len(sources)} switches warm")
    starts = " and ".join(f"{seconds:.1f} s" for seconds in outcome.start_seconds)
    return "; ".join([*parts, peaks, f"started in {starts}"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("days", nargs="+", choices=DAYS)
    for side in _SIDES:
        parser.add_argument(f"--{side}", nargs=2, required=True, metavar=("COMMAND", "URL"))
    add_limit_arguments(parser)
    parser.add_argument("--checkpoints", nargs="+", default=[], help="of one architecture, the favourites first")
    parser.add_argument("--loras", nargs="+", default=[], metavar="FILE", help="each checkpoint is used with one")
    parser.add_argument("--family", nargs="+", metavar=("SELECTIONS.json", "KEY"), help="the models of that day")
    parser.add_argument("--results", type=Path, required=True, metavar="FOLDER", help="gets each side's JSON")
    parser.add_argument("--run", nargs="*", choices=_SIDES, default=_SIDES, help="the rest is read from the results")
    parser.add_argument("--hdd", action="store_true", help="the models are on a hard disk")
    parser.add_argument("--switches", type=int, default=12)
    parser.add_argument("--scale", type=float, help="of the pauses; by default the first model's size over SDXL's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stock-pauses", action="store_true", help="let stock sit through the pauses too")
    parser.add_argument("--reboot", action="store_true", help="a restart also empties the page cache")
    options = parser.parse_args()
    file, *keys = options.family or [""]
    family = [selection for key in keys for selection in read_selections(Path(file), key)]
    days = []
    for name in options.days:
        models = family if name == "family" else [Selection(checkpoint) for checkpoint in options.checkpoints]
        if len(models) < DAYS[name][0]:
            parser.error(f"{name} needs {DAYS[name][0]} models in --{'family' if name == 'family' else 'checkpoints'}.")
        days.append(Day(name, models, options))
    options.results.mkdir(parents=True, exist_ok=True)
    return max(day.measure() for day in days)


if __name__ == "__main__":
    sys.exit(main())
