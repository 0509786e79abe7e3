"""One line for each record: JSON in a pod, text on a terminal."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from drainer.settings import LogSettings

# Set by the task that works on a drain, so that everything it logs names the pod and the trace.
context: ContextVar[dict[str, str] | None] = ContextVar("log_context", default=None)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **(context.get() or {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in (context.get() or {}).items())
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.getMessage() + fields)
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {text}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def configure(settings: LogSettings) -> None:
    text = settings.format == "text" or (settings.format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if text else JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("drainer", "webhooks"):
        logging.getLogger(package).setLevel(settings.level.upper())
