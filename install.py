"""The web UI runs this at every launch. It adds only what is missing, and changes no installed version."""

from importlib.util import find_spec

if find_spec("watchdog") is None:
    import launch

    launch.run_pip("install --no-deps watchdog", "watchdog for Warmload")
