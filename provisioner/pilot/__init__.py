"""A pilot's configuration. One table gives both the ad that it advertises and the ad used for matching."""

from provisioner.config.settings import Settings
from provisioner.model import Account, Flavor, Pilot, Program, Shape, SlotTemplate
from provisioner.pilot import native, stock
from provisioner.pilot.slot import PilotSpec, SlotAttributes

__all__ = ["program", "slot_template"]


def slot_template(settings: Settings, flavor: Flavor, *, in_job_image: bool = False) -> SlotTemplate:
    """The slot ad of this flavor's pilots, without their name, size, times, image and user."""
    return _slot(settings, flavor, in_job_image).template()


def program(
    settings: Settings,
    flavor: Flavor,
    pilot: Pilot,
    *,
    idle_timeout: float,
    reserve_above: Shape | None,
    wait: float = 0,
    account: Account | None = None,
) -> Program:
    """How to run one pilot.

    While it is reserved (docs/matching.md), it takes only jobs that ask for more than `reserve_above` in each
    dimension that is not 0. Until its first job, it ignores its idle timeout for `wait` seconds.
    """
    spec = PilotSpec(settings.policy(flavor.id).pilot, pilot, idle_timeout, reserve_above, wait, account)
    build = native.program if spec.settings.profile == "native" else stock.program
    return build(_slot(settings, flavor, bool(pilot.made_for.image)), spec)


def _slot(settings: Settings, flavor: Flavor, in_job_image: bool) -> SlotAttributes:
    if settings.policy(flavor.id).pilot.profile == "native":
        return native.slot(settings, flavor, in_job_image=in_job_image)
    return stock.slot(settings, flavor)
