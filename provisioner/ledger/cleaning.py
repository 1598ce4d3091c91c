"""Job owners write some of what is recorded. No value may make a database refuse its batch."""

import math
from typing import Any

LONGEST_NAME = 200  # characters; three names must fit in one entry of a PostgreSQL index
LONGEST_TEXT = 4000
LARGEST_NUMBER = 10**11
_PROSE = frozenset({"detail", "image", "why"})


def clean_name(text: str, longest: int = LONGEST_NAME) -> str:
    return text[:longest].replace("\0", "\ufffd").encode(errors="replace").decode()


def clean(fields: dict[str, Any]) -> dict[str, Any]:
    """The same fields, each with a value that can be stored."""
    for name, value in fields.items():
        if isinstance(value, str):
            if name == "log":
                fields[name] = clean_name(value[-LONGEST_TEXT:], LONGEST_TEXT)
            elif len(value) > LONGEST_NAME or not (value.isascii() and value.isprintable()):
                fields[name] = clean_name(value, LONGEST_TEXT if name in _PROSE else LONGEST_NAME)
        elif value is not None and not 0 <= value <= LARGEST_NUMBER:
            fields[name] = LARGEST_NUMBER if 0 < value < math.inf else 0
    return fields
