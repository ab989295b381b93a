"""The web UI runs every file in this folder. The work is in extension.py."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parent.parent / "extension.py"), run_name="warmload_extension")
