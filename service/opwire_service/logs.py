"""The server's log: one JSON object a line, on standard error."""

import logging
import re
import sys
import threading
from typing import Any

import structlog
from structlog.stdlib import ExtraAdder, ProcessorFormatter, add_log_level

log = logging.getLogger("opwire")

# Our own records hold neither, but a library's record or an exception may quote a request.
_SECRET = re.compile(r"""(/v1/contexts/[\w-]{6})[\w-]+|(bearer )[^\s"'\\]+""", re.IGNORECASE)


def configure_logs(level: str) -> None:
    """A record's `extra` values become fields. No record holds a token or a whole context id."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        ProcessorFormatter(
            foreign_pre_chain=[
                add_log_level,
                structlog.processors.TimeStamper("iso"),
                ExtraAdder(),
            ],
            processors=[
                ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                structlog.processors.JSONRenderer(),
                lambda _, __, line: _SECRET.sub(r"\1\2...", str(line)),
            ],
        )
    )
    # On the handler too, since the libraries' loggers have levels of their own.
    handler.setLevel(level.upper())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    log.setLevel(level.upper())
    # Python would print each of these as plain text.
    logging.captureWarnings(True)
    threading.excepthook = sys.unraisablehook = _log_uncaught


def _log_uncaught(caught: Any) -> None:
    log.error(
        "uncaught exception", exc_info=(caught.exc_type, caught.exc_value, caught.exc_traceback)
    )
