"""Switches a running web UI round and round, with LoRAs and a cache that is too small, and watches it for leaks.

python benchmarks/soak.py URL PID CHECKPOINT... [--switches N] [--budget GB]
"""

import argparse
import hashlib
import json
import sys
import time
import urllib.request
from collections import Counter
from typing import Any, NamedTuple

import psutil

from warmload.common.units import MIB

_SETTLE_SECONDS = 3


class Level(NamedTuple):
    memory_mib: int  # Without the cache, whose budget follows what other programs take.
    threads: int
    handles: int


_SLACK = Level(256, 4, 4)  # The web server's pool of threads and its connections come and go.


def ask(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def level_of(url: str, process: psutil.Process) -> Level:
    time.sleep(_SETTLE_SECONDS)
    memory: Any = process.memory_full_info()
    handles = getattr(process, "num_handles" if sys.platform == "win32" else "num_fds")()
    cached = sum(model["ram_bytes"] for model in ask(f"{url}/warmload/v1/models"))
    return Level((memory.uss + getattr(memory, "swap", 0) - cached) // MIB, process.num_threads(), handles)


def draw(url: str, checkpoint: str, prompt: str) -> str:
    ask(f"{url}/sdapi/v1/options", {"sd_model_checkpoint": checkpoint})
    request = {"prompt": prompt, "seed": 1, "steps": 1, "width": 64, "height": 64, "sampler_name": "Euler"}
    return hashlib.sha256("".join(ask(f"{url}/sdapi/v1/txt2img", request)["images"]).encode()).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("pid", type=int, help="the web UI's process")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--switches", type=int, default=100)
    parser.add_argument("--budget", default="5", help="less than the checkpoints need together")
    options = parser.parse_args()
    url, process, began = options.url, psutil.Process(options.pid), time.time()
    ask(f"{url}/sdapi/v1/options", {"warmload_ram_budget": options.budget})
    prompts = [f"a lighthouse <lora:{lora['name']}:0.8>" for lora in ask(f"{url}/sdapi/v1/loras")[:2]]
    one_round = [(name, prompt) for prompt in ("a lighthouse", *prompts) for name in options.checkpoints]
    first: dict[tuple[str, str], str] = {}
    levels = []
    for done in range(1, options.switches + 1):
        turn = one_round[(done - 1) % len(one_round)]
        if first.setdefault(turn, image := draw(url, *turn)) != image:
            sys.exit(f"Switch {done}, to {turn}, gave another image.")
        if done % len(one_round) == 0:
            levels.append(level_of(url, process))
            print(f"After {done} switches: {levels[-1]}", flush=True)
    sources = Counter(load["source"] for load in ask(f"{url}/warmload/v1/loads") if load["started_at"] > began)
    growth = Level(*(max(values) - values[0] for values in zip(*levels, strict=True)))
    print(f"{len(set(first.values()))} different images of {len(first)}. Loads: {dict(sources)}. Growth: {growth}")
    is_level = all(grown <= slack for grown, slack in zip(growth, _SLACK, strict=True))
    return int(not is_level or len(set(first.values())) < len(first))


if __name__ == "__main__":
    sys.exit(main())
