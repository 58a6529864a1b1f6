"""Logs, which go to stderr."""

import functools
import logging
import sys
import traceback

import structlog

from longrein.runtime.terminal import printable


class _Log:
    """Longrein's logger, which hides keys and escapes control characters.

    It does that itself, and not in a processor, as a program that uses the Python API may set up structlog its own way.
    """

    def info(self, message: str, **fields: object) -> None:
        _logger.info(printable(message), **_printable_fields(fields))

    def warning(self, message: str, **fields: object) -> None:
        _logger.warning(printable(message), **_printable_fields(fields))

    def exception(self, message: str, **fields: object) -> None:
        """Log an error, with the traceback of the exception that is being handled."""
        _logger.error(printable(f"{message}\n{traceback.format_exc().rstrip()}"), **_printable_fields(fields))


def _printable_fields(fields: dict[str, object]) -> dict[str, object]:
    return {name: value if isinstance(value, int | float) else printable(str(value)) for name, value in fields.items()}


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


_logger: structlog.typing.FilteringBoundLogger = structlog.get_logger("longrein")
log = _Log()


@functools.lru_cache(1000)
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    log.warning(message)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop uvicorn's error about an unfinished reply, which the gateway leaves on purpose when a stream fails."""
    return record.msg != "ASGI callable returned without completing response."


def configure_logs() -> None:
    """Send the logs of this process to stderr, as plain lines with the time."""
    if logging.lastResort is not None:  # Libraries such as asyncio report errors through it.
        logging.lastResort.setFormatter(_PrintableFormatter())
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=False,
                pad_event_to=0,
                pad_level=False,
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        # Looked up for each line, because a live display replaces stderr while it is shown.
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
