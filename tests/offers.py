"""The service's verdict on a job ad, for one flavor with given settings."""

from dataclasses import replace
from pathlib import Path

from provisioner.backend import make_backend
from provisioner.config.loading import validate
from provisioner.flavor_ads import FlavorAds
from provisioner.pool.fitting import fit_all
from provisioner.state import Evidence

OSG = {"profile": "osg", "attributes": {"GLIDEIN_Site": "Here", "GLIDEIN_ResourceName": "Here-1"}}


def fit_of(ad, real=(), **flavor):
    """`real` are the slot ads of its pilots so far."""
    document = {
        "pool": {"collectors": ["localhost"]},
        "pilot": {"image": "pilot"},
        "users": {"schedds": "ap", "domain": "lab"},
        "backends": {"b": {"type": "kubernetes", "flavors": {"f": flavor}}},
    }
    settings = validate(document, Path("provisioner.toml"))
    [offered] = make_backend(settings, "b").flavors()
    [offer] = FlavorAds(settings).descriptions([offered], Evidence())
    [fits] = fit_all([(repr(ad), [offered.id])], [replace(offer, ads=tuple(real))])
    return fits[offered.id]
