"""How far our clock is from the API server's. Unheeded, an hour would make every new pod look stuck."""

import time
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import lru_cache

from provisioner.backend import Pilot

TOLERANCE = 30
PROMPT = 5  # a reply that took longer says too little about when it was dated


@lru_cache(maxsize=1)  # hundreds of replies may come in one second
def _epoch(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()


class Skew:
    def __init__(self) -> None:
        self.seconds = 0  # by which ours is ahead; it moves only in large steps, so that times stay put

    def note(self, date: str, took: float) -> None:
        """`date` is a reply's Date header."""
        with suppress(ValueError, OverflowError):
            ahead = round(time.time() - _epoch(date))
            if took < PROMPT and abs(ahead - self.seconds) > TOLERANCE:
                self.seconds = ahead if abs(ahead) > TOLERANCE else 0

    def corrected(self, pilots: list[Pilot]) -> list[Pilot]:
        """With their times on our clock."""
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
