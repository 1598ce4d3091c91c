"""A pilot's configuration. One table gives both the ad that it advertises and the ad used for matching."""

from provisioner.config.settings import Settings
from provisioner.model import Flavor, Pilot, Program, Shape, SlotTemplate
from provisioner.pilot import native, stock
from provisioner.pilot.slot import PilotSpec, SlotAttributes

__all__ = ["program", "slot_template"]


def slot_template(settings: Settings, flavor: Flavor) -> SlotTemplate:
    """The slot ad of this flavor's pilots, without their name, size and times."""
    return _slot(settings, flavor).template()


def program(
    settings: Settings,
    flavor: Flavor,
    pilot: Pilot,
    *,
    idle_timeout: float,
    reserve_above: Shape | None,
    wait: float = 0,
) -> Program:
    """How to run one pilot.

    While it is reserved (docs/matching.md), it takes only jobs that ask for more than `reserve_above` in each
    dimension that is not 0. Until its first job, it ignores its idle timeout for `wait` seconds.
    """
    spec = PilotSpec(settings.policy(flavor.id).pilot, pilot, idle_timeout, reserve_above, wait)
    build = native.program if spec.settings.profile == "native" else stock.program
    return build(_slot(settings, flavor), spec)


def _slot(settings: Settings, flavor: Flavor) -> SlotAttributes:
    is_native = settings.policy(flavor.id).pilot.profile == "native"
    return (native.slot if is_native else stock.slot)(settings, flavor)
