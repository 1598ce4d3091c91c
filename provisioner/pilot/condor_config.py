"""From a slot's attributes and a pilot's order to HTCondor configuration and the watcher's limits."""

import math
import re
from collections.abc import Mapping

from provisioner.expressions import one_line
from provisioner.pilot.slot import Order

# The startd reads these from settings of the same name.
_POLICY = ("START", "WithinResourceLimits")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_OCTAL = {"\\\\": "\\134", '\\"': "\\042", "$": "\\044"}


def value(expression: str) -> str:
    """A ClassAd expression as the value of a setting, where `$` starts a macro and strings have no escapes."""
    return _QUOTED.sub(_string, one_line(expression)).replace("$", "$(DOLLAR)")


def _string(found: re.Match[str]) -> str:
    text = found[0]
    if text[0] == "'" or not re.search(r"[$\\]", text):
        return text
    # The text inside eval() is parsed as a modern ClassAd, escapes and all.
    body = re.sub(r"\\.|\$", lambda part: _OCTAL.get(part[0], part[0]), text[1:-1])
    return f'eval("\\"{body}\\"")'


def slot_settings(attributes: Mapping[str, str], order: Order) -> dict[str, str]:
    """Settings that give the slot its size and its attributes."""
    advertised = [name for name in attributes if name not in _POLICY]
    return {
        "NUM_CPUS": str(order.shape.cpus),
        "MEMORY": str(order.shape.memory_mib),
        "DISK": str(order.shape.disk_mib * 1024),
        "MachineMaxVacateTime": str(_vacate_time(order)),
        **{name: value(attributes[name]) for name in _POLICY},
        # The prefix keeps an attribute such as Log or Rank from changing the setting of that name.
        **{f"SLOT1_{name}": value(attributes[name]) for name in advertised},
        "SLOT1_STARTD_ATTRS": " ".join(["$(SLOT1_STARTD_ATTRS)", *advertised]),
    }


def text(*tables: Mapping[str, str]) -> str:
    return "".join(f"{name} = {setting}\n" for table in tables for name, setting in table.items())


def limits(order: Order) -> dict[str, str]:
    """The environment that tells a pilot when to end, in whole seconds."""
    seconds = {
        "IDLE_TIMEOUT": order.idle_timeout,
        "WAIT": min(order.wait, order.settings.lifetime),
        "LIFETIME": order.settings.lifetime,
        "RETIREMENT": order.settings.retirement,
        "CONNECT_TIMEOUT": order.settings.connect_timeout,
        "VACATE_TIME": _vacate_time(order),
    }
    return {f"PILOT_{name}": str(math.ceil(limit)) for name, limit in seconds.items()}


def deadline(order: Order) -> int:
    """The backstop leaves a pilot the time to end by itself, and to say so."""
    return math.ceil(order.settings.lifetime + order.settings.retirement + order.settings.grace_period) + 120


def _vacate_time(order: Order) -> int:
    """The rest of the grace period is for killing a job, and for telling its schedd."""
    grace = int(order.settings.grace_period)
    return max(1, grace // 3, grace - 20)
