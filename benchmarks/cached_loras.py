"""Holds cached LoRAs to their bar with one web UI at a time, for a host of which two copies do not fit in RAM.

python benchmarks/cached_loras.py --stock COMMAND URL --warmload COMMAND URL LORA...

Each COMMAND is as for days.py, and also links benchmarks/first_step into the extensions. The LORAs are on fast storage
in the hosts' folder. Give more than the 5 that a host keeps.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from add_ons import FAST_BAR, FAST_CASES, Wait, wait, wait_with
from bars import Bar, report
from launching import fresh_launcher


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for side in "stock", "warmload":
        parser.add_argument(f"--{side}", nargs=2, required=True, metavar=("COMMAND", "URL"))
    parser.add_argument("loras", nargs="+", type=Path, metavar="LORA")
    parser.add_argument("--starts", type=int, default=2, help="of each side")
    options = parser.parse_args()
    waits: dict[tuple[str, str], list[Wait]] = defaultdict(list)
    for number in range(options.starts):
        for side in ("stock", "warmload")[:: -1 if number % 2 else 1]:
            command, url = getattr(options, side)
            with fresh_launcher(command, url, None, [], with_warmload=side == "warmload") as launcher:
                host = launcher.start()
                host.wait_for_first_model()
                wait(host)
                for case in FAST_CASES:
                    for path in options.loras:
                        host.wait_until_quiet()
                        waits[side, case].append(wait_with(host, "LoRA", path, is_cold=False))
    bars = []
    for case in FAST_CASES:
        (ours, images), (theirs, expected) = (zip(*waits[side, case], strict=True) for side in ("warmload", "stock"))
        if images != expected:
            sys.exit("A LoRA gave another image than in stock.")
        bars.append(Bar(f"Cached LoRA, {case}", list(ours), "stock", list(theirs), FAST_BAR))
    return report(bars)


if __name__ == "__main__":
    sys.exit(main())
