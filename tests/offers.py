"""The service's verdict on a job ad, for one flavor with given settings."""

from pathlib import Path

from provisioner import pilot
from provisioner.backend import make_backend
from provisioner.config.loading import validate
from provisioner.pool.fitting import FlavorDescription, fit_all

OSG = {"profile": "osg", "attributes": {"GLIDEIN_Site": "Here", "GLIDEIN_ResourceName": "Here-1"}}


def fit_of(ad, real=(), **flavor):
    """`real` are the slot ads of its pilots so far."""
    document = {
        "pool": {"collectors": ["localhost"]},
        "pilot": {"image": "pilot"},
        "backends": {"b": {"type": "kubernetes", "flavors": {"f": flavor}}},
    }
    settings = validate(document, Path("provisioner.toml"))
    [offered] = make_backend(settings, "b").flavors()
    policy = settings.policy(offered.id)
    life = policy.pilot.lifetime, policy.pilot.retirement
    offer = FlavorDescription(
        offered, pilot.slot_template(settings, offered), policy.job_filter, *life, tuple(real)
    )
    [fits] = fit_all([(repr(ad), [offered.id])], [offer])
    return fits[offered.id]
