"""Sequences of requests to a web UI, and a file that remembers what stock drew for each."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from .webui import Picture


class Step(NamedTuple):
    options: dict
    request: dict

    def run(self, host):
        host.set(**self.options)
        return host.draw(**self.request)


class Recording:
    """Needs the host only for a sequence that the file lacks, and without a file always."""

    def __init__(self, host, path):
        self._host, self._path = host, path and Path(path)
        self._known = json.loads(self._path.read_text()) if self._path and self._path.exists() else {}

    def pictures(self, steps):
        key = hashlib.sha256(json.dumps(steps, sort_keys=True).encode()).hexdigest()
        if key not in self._known:
            if self._host is None:
                pytest.fail("Stock's images of these requests are not recorded. Give --stock URL.", pytrace=False)
            self._known[key] = [step.run(self._host) for step in steps]
            if self._path:
                self._path.write_text(json.dumps(self._known, indent=1))
        return [Picture(*picture) for picture in self._known[key]]
