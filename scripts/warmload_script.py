"""Starts Warmload inside a web UI, which runs this at each start and each Reload UI."""

import importlib
import importlib.util
import sys
from pathlib import Path

from modules import script_callbacks

PACKAGE_INIT = Path(__file__).resolve().parents[1] / "lib" / "warmload" / "__init__.py"


def import_package() -> str:
    """Imports it by path, since `lib` may be another extension's name. Returns the name that it got."""
    installed = sys.modules.get("warmload")
    is_another_copy = installed is not None and Path(installed.__file__ or "").resolve() != PACKAGE_INIT
    name = "sd_webui_warmload" if is_another_copy else "warmload"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, PACKAGE_INIT)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return name


def register() -> None:
    hosts = importlib.import_module(f"{import_package()}.hosts")
    try:
        adapter = hosts.find_adapter()
    except hosts.UnsupportedHostError as reason:
        print(f"Warmload is off, because {reason}. Checkpoints load as they do without it.")
        return
    adapter.install()
    script_callbacks.on_script_unloaded(adapter.uninstall)


register()
