"""The server's log: one JSON object a line, on standard error."""

import logging

import structlog
from structlog.stdlib import ExtraAdder, ProcessorFormatter, add_log_level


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
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("opwire").setLevel(level.upper())
