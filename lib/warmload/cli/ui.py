"""Serve the panel without a web UI, with a dropdown that loads onto the device."""

import argparse
import signal
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ..common.console import logger
from ..common.state import STATE_FOLDER
from ..common.typed import existing_or_parsed
from ..manager.catalog.samples import write_samples
from ..manager.settings import DEFAULT_LIMIT_GB, RAM_BUDGET, STAGING_FOLDER, STAGING_LIMIT, parse_staging
from ..store.budget import AUTOMATIC, parse_budget
from .options import (
    CommandError,
    add_device_argument,
    add_dtype_argument,
    models_folder,
    state_folder_for,
    usable_device,
)

_LOOPBACK = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=existing_or_parsed, metavar="DIR", help="default: small generated samples")
    parser.add_argument("--port", type=int, default=7865, metavar="N", help="default: 7865; 0 takes a free one")
    parser.add_argument(
        "--state",
        type=existing_or_parsed,
        metavar="DIR",
        help="for pins, history and settings (default: in your profile)",
    )
    parser.add_argument("--budget", metavar="GB", help=f"RAM for warm models (default: as in the page, or {AUTOMATIC})")
    parser.add_argument("--staging", metavar="DIR", help="a fast folder for copies of models on slow drives")
    parser.add_argument("--staging-limit", metavar="GB", help=f"default: as in the page, or {DEFAULT_LIMIT_GB}")
    add_device_argument(parser)
    add_dtype_argument(parser)


def run(options: argparse.Namespace) -> None:
    folder, state = models_folder(options.models), options.state
    given = {RAM_BUDGET: options.budget, STAGING_FOLDER: options.staging, STAGING_LIMIT: options.staging_limit}
    settings = {key: value for key, value in given.items() if value is not None}
    try:
        parse_budget(options.budget or AUTOMATIC)
        parse_staging(options.staging, options.staging_limit or DEFAULT_LIMIT_GB, [folder.absolute()] if folder else [])
    except ValueError as error:
        raise CommandError(str(error)) from error
    device = usable_device(options.device)
    with ExitStack() as stack:
        # Being terminated should clean up as Ctrl+C does.
        earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, earlier_handler)
        listener = stack.enter_context(_listen(options.port))
        if folder is None:
            scratch = tempfile.TemporaryDirectory(prefix="warmload-samples-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(scratch), "models")
            folder.mkdir()
            write_samples(folder)
            state = state or folder.parent / STATE_FOLDER

        from ..hosts.standalone.host import StandaloneHost  # Gradio takes seconds to import.
        from ..hosts.standalone.web import make_app, serve

        host = StandaloneHost(folder, device, options.dtype, state or state_folder_for(folder), settings)
        host.manager.start()
        stack.callback(host.manager.stop)
        app = make_app(host, has_samples=options.models is None)
        logger.info("Open http://%s:%d in a browser. Ctrl+C stops it.", _LOOPBACK, listener.getsockname()[1])
        serve(app, listener)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise CommandError(f"Port {port} cannot be used ({error}). Choose another with --port.") from error
