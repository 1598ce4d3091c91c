"""Reads small text files as people really save them."""

import codecs
import re
from pathlib import Path

LARGEST_FILE = 2**20


class Unreadable(Exception):
    """The text says what is wrong with the file and what to do, and quotes none of it."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}; check the path and its rights") from None
    if len(data) > LARGEST_FILE:
        raise Unreadable("is larger than the limit of 1 MiB; is it the right file?")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"is not UTF-8 on line {line}; save it as UTF-8") from None
    return re.sub(r"\r+\n|\r", "\n", text)
