"""Writes a pilot's HTCondor configuration, and the limits that its watcher script enforces."""

import math
import re
import zlib
from collections.abc import Mapping
from functools import lru_cache

from provisioner.expressions import one_line
from provisioner.pilot.slot import PilotSpec, SlotAttributes, merge

# The startd reads these from settings of the same name.
_POLICY = ("START", "WithinResourceLimits")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_OCTAL = {"\\\\": "\\134", '\\"': "\\042", "$": "\\044"}


@lru_cache(maxsize=1024)  # most are the same for every pilot
def value(expression: str) -> str:
    """A ClassAd expression as a setting, where `$` starts a macro and strings have no escapes."""
    return _QUOTED.sub(_string, one_line(expression)).replace("$", "$(DOLLAR)")


def _string(found: re.Match[str]) -> str:
    text = found[0]
    if text[0] == "'" or not re.search(r"[$\\]", text):
        return text
    # The text inside eval() is parsed as a modern ClassAd, escapes and all.
    body = re.sub(r"\\.|\$", lambda part: _OCTAL.get(part[0], part[0]), text[1:-1])
    return f'eval("\\"{body}\\"")'


def addresses(spec: PilotSpec) -> dict[str, str]:
    brokers = spec.settings.ccb or []
    if ports := spec.settings.ccb_port_range:
        port = ports[0] + zlib.crc32(spec.pilot.name.encode()) % (ports[1] - ports[0] + 1)
        brokers = [re.sub(r"(:\d+)?(\?.*)?$", f":{port}", broker, count=1) for broker in brokers]
    return {"COLLECTOR_HOST": ", ".join(spec.settings.collectors or ()), "CCB_ADDRESS": ", ".join(brokers)}


def environment(
    slot: SlotAttributes, spec: PilotSpec, config: Mapping[str, str], vacate_time: int
) -> dict[str, str]:
    """The variables that the scripts of images/pilot read. `config` has the profile's own settings."""
    seconds = {
        "IDLE_TIMEOUT": spec.idle_timeout,
        "WAIT": min(spec.wait, spec.settings.lifetime),
        "LIFETIME": spec.settings.lifetime,
        "RETIREMENT": spec.settings.retirement,
        "CONNECT_TIMEOUT": spec.settings.connect_timeout,
        "VACATE_TIME": vacate_time,
    }
    ours = {**_slot_settings(slot, spec), "MachineMaxVacateTime": str(vacate_time), **config}
    lines = (*ours.items(), *spec.settings.htcondor_config.items())
    env = {
        "PILOT_CONFIG": "".join(f"{name} = {setting}\n" for name, setting in lines),
        "PILOT_GPUS": str(spec.shape.gpus),
        "PILOT_CONTAINERS": spec.settings.containers,
        **{f"PILOT_{name}": str(math.ceil(limit)) for name, limit in seconds.items()},
    }
    if not spec.shape.gpus:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # else NVIDIA's runtime may show it every GPU of the node
    return env


def _slot_settings(slot: SlotAttributes, spec: PilotSpec) -> dict[str, str]:
    attributes = merge(slot.configured, spec.attributes())
    advertised = [name for name in attributes if name not in _POLICY]
    return {
        "NUM_CPUS": str(spec.shape.cpus),
        "MEMORY": str(spec.shape.memory_mib),
        "DISK": str(spec.shape.disk_mib * 1024),
        # Changes are sent at once. This is how soon a restarted collector learns of an idle pilot.
        "UPDATE_INTERVAL": str(min(max(5, int(spec.idle_timeout / 3)), 300)),
        **{name: value(attributes[name]) for name in _POLICY},
        # The prefix keeps an attribute such as Log or Rank from changing the setting of that name.
        **{f"SLOT1_{name}": value(attributes[name]) for name in advertised},
        "SLOT1_STARTD_ATTRS": " ".join(["$(SLOT1_STARTD_ATTRS)", *advertised]),
    }


def deadline(spec: PilotSpec) -> int:
    return math.ceil(spec.settings.longest_run)
