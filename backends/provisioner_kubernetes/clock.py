"""Corrects for the difference between our clock and the API server's. Otherwise new pods can look stuck."""

import time
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import lru_cache

from provisioner.backend import Pilot

TOLERANCE = 30
MAX_REPLY_TIME = 5  # the Date header of a slower reply is too inexact


@lru_cache(maxsize=1)  # hundreds of replies may come in one second
def _epoch(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()


class ClockSkew:
    def __init__(self) -> None:
        self.seconds = 0  # how far our clock is ahead; it changes only in large steps, to keep times stable

    def note(self, date: str, took: float) -> None:
        """`date` is a reply's Date header."""
        with suppress(ValueError, OverflowError):
            ahead = round(time.time() - _epoch(date))
            if took < MAX_REPLY_TIME and abs(ahead - self.seconds) > TOLERANCE:
                self.seconds = ahead if abs(ahead) > TOLERANCE else 0

    def corrected(self, pilots: list[Pilot]) -> list[Pilot]:
        """The pilots, with their times converted to our clock."""
        if not (by := self.seconds):
            return pilots
        return [
            replace(
                pilot,
                created=pilot.created + by,
                placed=pilot.placed and pilot.placed + by,
                started=pilot.started and pilot.started + by,
                ending=pilot.ending and replace(pilot.ending, at=pilot.ending.at + by),
            )
            for pilot in pilots
        ]

    def warnings(self) -> list[str]:
        side = "ahead of" if self.seconds > 0 else "behind"
        text = f"this host's clock is {abs(self.seconds)} s {side} the API server's; synchronize them"
        return [text] if self.seconds else []
