"""Untrusted text, made safe for a terminal or a log."""


def printable(text: object) -> str:
    """Control characters, line breaks and direction marks are shown as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
