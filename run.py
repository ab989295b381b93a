"""Runs Warmload from this folder, and sets up what is missing first.

python run.py ui              any `warmload` command, with its arguments
python run.py test [ARGS]     the tests, with pytest's arguments
python run.py lint            ruff and the type checker
python run.py peers FILE...   the benchmark beside other loaders, or with --alone without them

A Python that already has the packages, such as a web UI's own, is used as it is. Any other is
left alone, and the packages go into .venv.
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TESTED_TORCH = "torch==2.13.0"
APP_MODULES = ("filelock", "gradio", "huggingface_hub", "numpy", "psutil", "safetensors", "torch", "tqdm")
TWO_WORKERS = ["-n", "2", "--dist", "worksteal"]  # Only for a whole run: the acceptance tests share their web UIs.
EXTRA_MODULES = {
    "test": ("accelerate", "httpx", "pytest", "watchdog", "xdist"),
    "lint": ("mypy", "playwright", "ruff"),
    "peers": ("fastsafetensors", "flashpack", "gguf", "matplotlib", "runai_model_streamer"),
}


def python_for(extra: str | None) -> str:
    if all(find_spec(name) for name in (*APP_MODULES, *EXTRA_MODULES.get(extra or "", ()))):
        return sys.executable
    python = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    stamp, project = VENV / f"installed-{extra or 'app'}", (ROOT / "pyproject.toml").read_bytes()
    if not any(found.read_bytes() == project for found in VENV.glob(f"installed-{extra or '*'}")):
        print(f"Setting up {VENV}. This takes a few minutes, once.", file=sys.stderr, flush=True)
        if not (python.exists() and any(VENV.glob("installed-*"))):  # Its Python may be running another command.
            venv.create(VENV, with_pip=True)
        requirement = f"{ROOT}[{extra}]" if extra else str(ROOT)
        install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.call([*install, TESTED_TORCH, "--editable", requirement], stdout=sys.stderr):
            sys.exit("The packages could not be installed. pip's message is above.")
        stamp.write_bytes(project)
    return str(python)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("Warmload needs Python 3.10 or newer.")
    if not arguments:
        sys.exit(__doc__)
    command, *rest = arguments
    extra = command if command in EXTRA_MODULES and "--alone" not in rest else None
    if extra == "peers" and sys.platform != "linux":
        sys.exit("The other loaders need Linux. With --alone, this runs anywhere.")
    python = python_for(extra)
    if command == "test":
        sharing_cores = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE"}  # Otherwise torch's idle threads spin.
        return subprocess.call([python, "-m", "pytest", *(rest or TWO_WORKERS)], cwd=ROOT, env=sharing_cores)
    if command == "lint":
        checks = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
        return max(subprocess.call([python, "-m", *check], cwd=ROOT) for check in checks)
    search_path = os.pathsep.join(filter(None, (str(ROOT / "lib"), os.environ.get("PYTHONPATH"))))
    program = [str(ROOT / "benchmarks" / "peers.py"), *rest] if command == "peers" else ["-m", "warmload", *arguments]
    app, environment = [python, *program], {**os.environ, "PYTHONPATH": search_path}
    if sys.platform != "win32":  # Becoming the app lets a signal reach it.
        os.execve(python, app, environment)
    return subprocess.call(app, env=environment)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
