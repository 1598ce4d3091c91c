"""Plain values from ClassAds, without evaluating anything. Runs in a worker."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from provisioner import expressions
from provisioner.pool.syntax import parses

ClassAd = Any
references = lru_cache(maxsize=4096)(expressions.references)


def lines(ad: ClassAd) -> dict[str, str]:
    """Every attribute's text, by lower-case name."""
    text = repr(ad)
    parts = text[2:-2].split("; ")
    # One call is many times faster, but is safe to split only if no value or name holds a separator.
    if len(parts) != len(ad) or "'" in text:
        return {name.lower(): source(ad, name) for name in ad}
    return dict(map(_name_and_text, parts))


@lru_cache(maxsize=1024)
def _name_and_text(line: str) -> tuple[str, str]:
    """Most lines are the same in thousands of ads, which then share these strings."""
    name, _, text = line.partition(" = ")
    return name.lower(), text


def source(ad: ClassAd, name: str) -> str:
    return repr(ad.lookup(name))


@lru_cache(maxsize=4096)
def parsable(text: str) -> str:
    """HTCondor prints some expressions, such as MY.'a b', in a form that it cannot read back."""
    return text if parses(text) else "undefined"


def number(text: str | None, default: float = 0) -> float:
    try:
        value = float(text or "")
    except ValueError:
        return default
    return value if math.isfinite(value) else default


def string(ad: ClassAd, name: str) -> str:
    try:
        value = ad.get(name)
    except UnicodeDecodeError:  # Latin-1, say; its text has the bytes escaped
        return source(ad, name).strip('"')
    return value if isinstance(value, str) else ""


def ad_text(attributes: Mapping[str, str]) -> str:
    parts = (f"{expressions.quoted(name)} = {text}" for name, text in sorted(attributes.items()))
    return f"[{'; '.join(parts)}]"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def reach(roots: Iterable[str], lookup: Callable[[str], str | None]) -> tuple[set[str], dict[str, str]]:
    """What expressions read, directly or not: attributes of their own ad, and those of the other ad.

    All names are in lower case. The second result maps each to its spelling.
    """
    own: set[str] = set()
    other: dict[str, str] = {}
    waiting = list(roots)
    while waiting:
        for scope, spelling in references(waiting.pop()):
            name = spelling.lower()
            text = None if scope == "target" else lookup(name)
            if text is None and scope != "my":
                other[name] = spelling
            elif text is not None and name not in own:
                own.add(name)
                waiting.append(text)
    return own, other
