"""A GPU's properties as HTCondor advertises them, from the settings and from real slot ads."""

import re
from collections.abc import Sequence

from provisioner.expressions import literal
from provisioner.model import GpuModel, SlotAd
from provisioner.pool.ads import number

# Each card has its own, so a real ad's values are not used; a job that avoids one card gets any other.
SOME_DEVICE = dict.fromkeys(("id", "deviceuuid", "devicepcibusid"), '"unknown"')


def declared(model: GpuModel) -> dict[str, str]:
    values = {
        "devicename": model.name,
        "capability": model.capability,
        "globalmemorymb": model.memory_mib,
        "maxsupportedversion": model.runtime,
        # The same CUDA version in another form: 12040 is 12.40.
        "driverversion": model.runtime and float(f"{model.runtime // 1000}.{model.runtime % 100}"),
    }
    return {name: literal(value) for name, value in values.items() if value is not None}


def asked_of(ad: SlotAd) -> frozenset[str]:
    """The properties that a real ad would show if its GPU had them."""
    return frozenset(name.removeprefix("gpus_") for name in ad.asked)


def shown(ad: SlotAd, models: Sequence[GpuModel]) -> dict[str, str]:
    """The settings fill in only what the ad was not asked for: a MIG slice really lacks some properties."""
    model, asked = next(iter(models_of(ad, models)), GpuModel()), asked_of(ad)
    unasked = {name: text for name, text in declared(model).items() if name not in asked}
    return unasked | {name[5:]: text for name, text in ad.attributes.items() if name.startswith("gpus_")}


def models_of(ad: SlotAd, models: Sequence[GpuModel]) -> Sequence[GpuModel]:
    """The models that a real ad applies to: by name, or else by properties. It may be none."""
    if len(models) == 1:
        return models
    device = _device(ad.attributes.get("gpus_devicename"))
    capability, memory = (
        number(ad.attributes.get(f"gpus_{name}")) for name in ("capability", "globalmemorymb")
    )
    return [model for model in models if _device(model.name or model.id) == device] or [
        model
        for model in models
        if (model.capability == capability if capability else model.memory_mib)
        and abs((model.memory_mib or memory) - memory) <= memory / 5
    ]


def _device(name: str | None) -> str:
    """Node labels have dashes where the driver has spaces."""
    return re.sub(r"[^a-z0-9]", "", (name or "").lower().removesuffix("-shared"))
