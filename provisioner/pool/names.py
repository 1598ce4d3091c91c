"""The slot attributes that differ for every pilot: its names and its address.

Jobs read them to avoid the machine of their last try. One pilot's names say nothing about the next pilot,
so they are kept out of the ads that pilots share, and are compared on their own.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from provisioner import slot_names
from provisioner.expressions import literal
from provisioner.pool import ads

_ADDRESSES = ("myaddress", "startdipaddr")
_HOSTS = ("machine", slot_names.NAME.lower(), slot_names.LEGACY_NAME.lower())
ATTRIBUTES = frozenset({"name", *_HOSTS, *_ADDRESSES})
MOST_NAMES = 200  # tried for one job class

_REFERENCE = re.compile(rf"\b({'|'.join(sorted(ATTRIBUTES))})\b", re.IGNORECASE)
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')


def _values(name: str) -> dict[str, str]:
    """The attributes of the partitionable slot on a host, from the name of the host or of a slot on it."""
    startd = name.split("@", 1)[-1]
    return dict.fromkeys(ATTRIBUTES, startd.rpartition("@")[2]) | {"name": f"slot1@{startd}"}


_MADE_UP = {attribute: literal(value) for attribute, value in _values("new-pilot.invalid").items()}
# Only some images advertise the legacy name.
OF_NEW_PILOT = {name: text for name, text in _MADE_UP.items() if name != slot_names.LEGACY_NAME.lower()}


def of_pilot(lines: Mapping[str, str]) -> tuple[str, ...]:
    """All names by which a job may refer to a live pilot."""
    found = [lines[each].strip('"').lower() for each in (*_HOSTS, *_ADDRESSES) if each in lines]
    return tuple(dict.fromkeys(found))


def similar(attribute: str, text: str) -> str:
    """A value that another pilot could have: it has the pattern of a real one, but is not equal to it."""
    if not (string := _STRING.fullmatch(text)):
        return _MADE_UP[attribute]
    if attribute in _ADDRESSES:
        return f'"{string[1]}0"'
    slot, at, host = string[1].rpartition("@")
    first, dot, domain = host.partition(".")
    return ads.parsable(f'"{slot}{at}{first}0{dot}{domain}"')


def are_read_by(text: str) -> bool:
    """A quick test. It may be true for a text that does not read them."""
    return bool(_REFERENCE.search(text))


def are_only_compared(clause: str, source: Callable[[str], str | None]) -> bool:
    """Whether a clause, with the attributes of its own ad that it reads, has no test but equality."""
    own, _ = ads.reach([clause], source)
    texts = (_STRING.sub("", text) for text in (clause, *(source(name) or "" for name in own)))
    return not any(re.search(r"\w\(|[<>]", text) for text in texts)


def in_job(lines: Mapping[str, str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each word in a job's strings that may name a pilot, and the attributes that this pilot would have."""
    history_first = sorted(lines, key=lambda name: not name.startswith(("machineattr", "last")))
    strings = (string for name in history_first for string in _STRING.findall(lines[name]))
    words = dict.fromkeys(word for string in strings for word in re.findall(r"[^\s,|^$()\\]+", string))
    for values in map(_values, islice(words, MOST_NAMES)):
        yield values["machine"].lower(), values
