"""Reads a file that holds a secret."""

import codecs
from pathlib import Path

from provisioner.backend import Rejected

LARGEST = 65536


def read_secret(path: Path) -> str:
    """The text of a secret file, as any common editor saves it. No error quotes it."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise Rejected(f"{path} cannot be read: {error.strerror}; check the path and rights") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = "\n".join(line.strip() for line in data.decode(encoding, "replace").splitlines()).strip()
    if not text or len(data) > LARGEST or "\0" in text:
        raise Rejected(f"{path} is empty, not text, or over 64 KiB; is it the right file?")
    return text
