"""Reads text files: UTF-8, or UTF-16 with a byte order mark, and with any line endings."""

import re
from pathlib import Path
from typing import Literal

import webencodings

LARGEST_FILE = 2**20


class Unreadable(Exception):
    """The message says what is wrong with the file and what to do. It never quotes the file."""


def decode(data: bytes, errors: Literal["strict", "replace"] = "strict") -> str:
    """The text, with Unix line endings."""
    text, _ = webencodings.decode(data, "utf-8", errors=errors)
    return re.sub(r"\r+\n|\r", "\n", text)


def read_text(
    path: Path, largest: int = LARGEST_FILE, errors: Literal["strict", "replace"] = "strict"
) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}; check the path and its permissions") from None
    if len(data) > largest:
        raise Unreadable(f"is larger than the limit of {largest // 2**20} MiB; is it the right file?")
    try:
        return decode(data, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"is not UTF-8 on line {line}; save it as UTF-8") from None
