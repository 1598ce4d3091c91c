"""Turns a grant of the planner into a launch for a backend."""

import base64
import re
from dataclasses import dataclass, replace

from provisioner import pilot as pilots
from provisioner import sizes
from provisioner.config.settings import Settings
from provisioner.model import Account, Flavor, Group, Launch, MadeFor, Pilot, Shape
from provisioner.planning.results import Grant
from provisioner.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class DetailedLaunch(Launch):
    """Repeats as numbers what its program holds as HTCondor configuration, for pilots that are simulated."""

    idle_timeout: float
    lifetime: float
    retirement: float
    reserve_above: Shape | None
    wait: float


def new_name(service: str, runtime: Runtime) -> str:
    """A DNS label that no other pilot has had."""
    return f"{_prefix(service)}-{base64.b32encode(runtime.random_bytes(10)).decode().lower()[:12]}"


def name_pattern(service: str) -> str:
    """Finds such a name in the name of a slot. Python and HTCondor read it alike."""
    return f"(?<=[@.]){_prefix(service)}-[a-z2-7]{{12}}(?![a-z0-9])"


def _prefix(service: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", service.lower())[:30].strip("-")


def make_launch(
    grant: Grant, name: str, flavor: Flavor, settings: Settings, period: float | None, now: float
) -> Launch:
    pilot = replace(grant.pilot, name=name, created=now)
    policy = settings.policy(flavor.id)
    idle_timeout = policy.idle_timeout(period)
    reserve_above = sizes.rung_below(pilot.group.shape) if grant.reserve else None
    program = pilots.program(
        settings,
        flavor,
        pilot,
        idle_timeout=idle_timeout,
        reserve_above=reserve_above,
        wait=grant.wait,
        account=grant.account,
    )
    return DetailedLaunch(
        pilot,
        program,
        grant.avoid_nodes,
        grant.suspect_nodes,
        idle_timeout=idle_timeout,
        lifetime=policy.pilot.lifetime,
        retirement=policy.pilot.retirement,
        reserve_above=reserve_above,
        wait=grant.wait,
    )


def example_launch(flavor: Flavor, settings: Settings, need: Shape | None = None, image: str = "") -> Launch:
    """The launch for a job of some size. Raises ValueError if the flavor has no shape that holds it."""
    need = need or Shape()
    need = need._replace(gpus=need.gpus or min(1, flavor.max.gpus))
    shapes = [shape for shape in flavor.shapes or [flavor.max] if shape.holds(need)]
    if need.gpus and not flavor.gpus:
        raise ValueError(f"{flavor.id} has no GPU")
    if not shapes:
        raise ValueError(f"{flavor.id} has no shape that large; its largest is {flavor.max}")
    shape = min(shapes) if flavor.shapes else sizes.round_up(need, flavor.max)
    policy, account, user = settings.policy(flavor.id), None, ""
    if policy.flavor.as_user and settings.users:
        uid = settings.users.min_uid
        account, user = Account("user", uid, uid, home="/home/user"), f"user@{settings.users.domain}"
    pilot = Pilot("", Group(*flavor.id, shape), revision=policy.revision, made_for=MadeFor(image, user))
    name = new_name(settings.service.name, Runtime())
    return make_launch(
        Grant(pilot, reserve=not flavor.shapes, account=account), name, flavor, settings, None, 0
    )
