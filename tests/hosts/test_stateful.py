"""Random steps in each stand-in web UI, against a simple model: which version each file has, and which is running."""

import os
import random
from contextlib import suppress

import pytest
from support import any_host, faults
from support.any_host import KINDS, content, draw, stock_image, switch
from support.waiting import wait_until

from warmload.manager.catalog import arrivals
from warmload.manager.errors import RefusedError

NAMES = [f"{name}.safetensors" for name in "abcd"]
VERSIONS = [(1, 768), (2, 768), (3, 768), (2, 1024), (3, 1024)]  # A seed and an architecture.
LORAS = [None, 0.5]
BUDGETS = ["0", "0.0005", "0.0015", "0.003", "1"]
STEPS = 40


class Session:
    def __init__(self, kind, folder, seed, monkeypatch):
        self.kind, self.folder, self.rng, self.monkeypatch = kind, folder, random.Random(seed), monkeypatch
        self.images = {(version, lora): stock_image(kind, *version, lora) for version in VERSIONS for lora in LORAS}
        self.files = {}  # None for one that is cut short.
        self.selected, self.allowed = NAMES[0], set()
        self.clock = 10**9
        for name, version in zip(NAMES, VERSIONS, strict=False):
            self.write(name, version)

    def write(self, name, version):
        (new := self.folder / "new").write_bytes(
            content(self.kind, *version) if version else content(self.kind, 1)[:-9]
        )
        self.clock -= 10  # Older, which the hosts' own hash cache misses.
        os.utime(new, (self.clock, self.clock))
        os.replace(new, self.folder / name)
        self.files[name] = version
        if name == self.selected and version:  # A1111 follows the file. The forks go on with what they have.
            self.allowed.add(version)

    def change_a_file(self):
        self.write(self.rng.choice(NAMES), self.rng.choice([*VERSIONS, None]))

    def switch(self, may_fail=False):
        name = self.rng.choice([name for name in NAMES if name != self.selected])
        outcome = switch(self.host, name)
        if self.host.shared.opts.sd_model_checkpoint.startswith(name):
            self.selected, self.allowed = name, {self.files[name]}
        if self.files[name] and not may_fail:
            assert outcome == self.images[self.files[name], None]

    def switch_with_a_fault(self):
        error = self.rng.choice([faults.read_error, *map(faults.raising, faults.MEMORY_ERRORS.values())])
        stage = self.rng.choice([stage for stage in faults.STAGES if stage not in ("header", "last tensor")])
        with faults.injecting(self.monkeypatch, stage, error, times=self.rng.choice([1, 1, 2, 9])):
            self.switch(may_fail=True)

    def act(self):
        with suppress(RefusedError):
            getattr(self.manager, self.rng.choice(["preload", "pin", "unpin", "evict"]))(self.rng.choice(NAMES))

    def change_the_budget(self):
        self.host.set(warmload_ram_budget=self.rng.choice(BUDGETS))

    def check(self):
        lora = self.rng.choice(LORAS)
        outcome = draw(self.host, lora)
        assert self.host.shared.opts.sd_model_checkpoint.startswith(self.selected)
        if isinstance(outcome, Exception):
            assert self.files[self.selected] is None, outcome
        else:
            assert outcome in [self.images[version, lora] for version in self.allowed if version]
        if self.rng.random() < 0.5:  # Otherwise the next step meets a read in the background.
            wait_until(lambda: not self.service.prefetcher.jobs())
        cache = self.service.store
        with cache._lock:  # A read that is under way keeps its room until it ends.
            assert sum(entry.nbytes for entry in cache._entries if not entry.users) <= cache.budget_bytes
        assert cache.budget_bytes <= float(self.host.shared.opts.warmload_ram_budget) * 10**9

    def run(self):
        with any_host.start(self.kind, self.folder, self.selected) as self.host:
            self.service, self.manager = self.host.adapter.service, self.host.adapter.host.manager
            steps = [self.switch, self.switch, self.switch_with_a_fault, self.act, self.act]
            for step in self.rng.choices([*steps, self.change_a_file, self.change_the_budget], k=STEPS):
                step()
                self.check()
            return {load.source for load in self.service.log.reports}


@pytest.mark.parametrize("seed", range(int(os.environ.get("WARMLOAD_TEST_SEEDS", "2"))))
@pytest.mark.parametrize("kind", KINDS)
def test_every_image_is_the_selected_files_and_the_budget_holds(kind, seed, tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(arrivals, "SETTLE_SECONDS", 0)
    assert "disk" in Session(kind, tmp_path, seed, monkeypatch).run()
