"""The log's formats: text for a terminal or a file, text for journald, and JSON."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any

from provisioner.text import printable

LONGEST_MESSAGE = 2000
_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}  # syslog's

log = logging.getLogger("provisioner")


def log_event(level: int, event: str, message: str, /, **fields: Any) -> None:
    """Logs an event. The text format leaves the fields out, so the message must be complete by itself."""
    log.log(level, "%s", message, extra={"fields": {"event": event, **fields}})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, journald: bool) -> None:
        super().__init__()
        self._as_json, self._journald = as_json, journald

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()[:LONGEST_MESSAGE]
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
        if self._as_json:
            entry = {"time": time, "level": record.levelname.lower(), "event": "message", "message": message}
            entry |= getattr(record, "fields", {}) | ({"traceback": trace} if trace else {})
            lines = [json.dumps(entry)]
        else:
            # An exception may quote untrusted text. It is indented, so it cannot look like a log entry.
            lines = [printable(message), *(f"    {printable(line)}" for line in trace.splitlines())]
            if not self._journald:
                lines[0] = f"{time} {record.levelname} {lines[0]}"
        prefix = f"<{_PRIORITIES.get(record.levelname, 6)}>" if self._journald else ""
        return "\n".join(prefix + line for line in lines)


def _goes_to_journald() -> bool:
    """The variable is inherited by processes whose output is redirected, so it must name our own stream."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def configure(log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format == "json", _goes_to_journald()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
