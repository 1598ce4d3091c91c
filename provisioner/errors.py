"""Errors of calls to other systems, and their text."""

import logging

log = logging.getLogger(__name__)


class CallError(Exception):
    """A call to HTCondor or to a backend failed. The text is for the operator."""


def error_text(error: Exception) -> str:
    if isinstance(error, CallError):
        return str(error)
    log.debug("unexpected error", exc_info=error)
    return f"{type(error).__name__}: {error}"
