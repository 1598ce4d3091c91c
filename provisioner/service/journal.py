"""The log: what changed since the last cycle, and one accounting line for each ended pilot."""

import logging
import sys
from collections import Counter

from provisioner.service.cycle import Cycle
from provisioner.service.report import warnings
from provisioner.text import printable

log = logging.getLogger(__name__)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def configure(log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("provisioner").setLevel(logging.INFO)


class Journal:
    def __init__(self) -> None:
        self._told: set[str] = set()

    def __call__(self, cycle: Cycle) -> None:
        lines = {f"{s.kind} {s.name} cannot be read: {s.error}" for s in cycle.sources if not s.ok}
        lines |= set(warnings(cycle))
        lines |= {f"jobs wait: {each.why.reason} {each.why.detail}" for each in cycle.plan.waiting}
        for line in sorted(lines - self._told):
            log.warning("%s", line)
        self._told = lines
        for (group, purpose), count in Counter(
            (g.pilot.group, g.pilot.purpose) for g in cycle.plan.grants
        ).items():
            log.info("launching %d for %s: %s", count, purpose, group)
        for pilot in cycle.evidence.just_ended:
            log.info("pilot %s ended: %s", pilot.name, pilot.ending)
