"""The package's logger, and the handler that prints its records on the console."""

import logging
import re
import sys

logger = logging.getLogger("warmload")
hub_logger = logger.getChild("hub")

# With those that reorder a line, and the halves of a name that is not Unicode.
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text without line breaks and control codes, which file names and metadata may hold."""
    return _CONTROL_CODES.sub(" ", text)


class ConsoleHandler(logging.Handler):
    """Prints a record as one line, even where the console's encoding lacks a file name's characters."""

    def emit(self, record: logging.LogRecord) -> None:
        # A download may precede a command's JSON, which must have the standard output to itself.
        stream = sys.stderr if record.name == hub_logger.name else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            line = f"Warmload: {printable(record.getMessage())}"
            print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except Exception:
            self.handleError(record)


# The program may have set the logger up already, or another copy of this package may have.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
if not logger.handlers:
    logger.addHandler(ConsoleHandler())
    logger.propagate = False  # A web UI's root handler would print each line again.
