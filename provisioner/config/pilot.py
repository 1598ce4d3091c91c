"""The [pilot] table, which a backend or a flavor may override."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from provisioner.config.values import (
    AnyCase,
    Duration,
    Expression,
    Name,
    Pattern,
    Table,
    Text,
    parse_duration,
)

_SHAPE_KEYS = "the flavor's `max` or `shapes`"
# Names that would make a pilot differ from what jobs are matched against, and what to use instead.
_OWN_ATTRIBUTES = {
    "start|requirements|withinresourcelimits": "the key `start`",
    "(total(slot)?)?(cpus|memory|disk|gpus)|partitionableslot": _SHAPE_KEYS,
    "glidein_to(retire|die)": "the keys `lifetime` and `retirement`",
    "pilot(name|service|backend|flavor|reserved|ownshape|starttime|jobduration|jobimages|user|runsasuser)"
    "|name|my(type|address)?|target|true|false|undefined|error|is|isnt|parent|startd_attrs": "another name",
}
_OWN_SETTINGS = {
    "start|withinresourcelimits": "the key `start`",
    "num_cpus|memory|disk|num_slots(_type_.*)?|slot_type_[0-9]+(_partitionable)?": _SHAPE_KEYS,
    "startd_noclaim_shutdown": "the key `idle_timeout`",
    "collector_host|condor_host": "the key `collectors`",
    "slot1_startd_attrs": "STARTD_ATTRS",
}
OsgPool = Literal["ospool", "itb-ospool", "prod-path-facility", "dev-path-facility"]
OSG_NAMES = ("GLIDEIN_Site", "GLIDEIN_ResourceName")
_OSG_WORD = r"[A-Za-z0-9][A-Za-z0-9_. -]*"  # the image writes these into shell scripts


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} cannot name an attribute; use letters, digits and '_'")
    return name


def _knob(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.]*", name):
        raise ValueError(f"{name!r} cannot name an HTCondor setting; use letters, digits, '_' and '.'")
    return name


def _knob_value(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[\r\n\0]", value.strip()):
        raise ValueError("an HTCondor setting cannot span lines; write it on one")
    if isinstance(value, str) and value.strip().endswith("\\"):
        raise ValueError("an HTCondor setting cannot end in a backslash; remove it")
    return str(value).strip() if isinstance(value, str | int | float) else value


def _address(text: str) -> str:
    if not re.fullmatch(r"[\w.:\[\]<>?&=%+-]+", text, re.ASCII):
        raise ValueError(f'{text!r} is not an address; write "host" or "host:port", one to a list item')
    return text


def _repository(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f'{name!r} is not a CVMFS repository; write one such as "oasis.opensciencegrid.org"')
    return name


def _port_range(ports: list[int]) -> list[int]:
    if len(ports) != 2 or not 0 < ports[0] <= ports[1] < 65536:
        raise ValueError(
            f"{ports} is not a range of ports; write the lowest and highest, such as [9700, 9899]"
        )
    return ports


def _attribute_value(value: Any) -> Any:
    if not isinstance(value, bool | int | float | str):
        raise ValueError("an attribute is a string, a number, true or false; write a list as one string")
    if isinstance(value, str) and ("\0" in value or len(value) > 4096):
        raise ValueError("an attribute holds at most 4096 characters, and no NUL; shorten it")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError("this number is too large for HTCondor; write it as a string")
    return value


def _idle_timeout(value: Any) -> float | None:
    return None if str(value).strip().lower() == "auto" else max(1, parse_duration(value))


Address = Annotated[Text, AfterValidator(_address)]
HTCondorConfig = dict[
    Annotated[str, AfterValidator(_knob)],
    Annotated[str, BeforeValidator(_knob_value), WithJsonSchema({"type": ["string", "number", "boolean"]})],
]


class PilotSettings(Table):
    image: Text | None = None
    """The pilot's container image. Required, here or for every backend."""
    profile: Annotated[Literal["native", "osg", "prp"], AnyCase] = "native"
    """The kind of image."""
    idle_timeout: Annotated[
        float | None, BeforeValidator(_idle_timeout), WithJsonSchema({"type": "string"})
    ] = None
    """A pilot with no job for this long ends. "auto" is 5 minutes, or three negotiation cycles if longer."""
    lifetime: Annotated[Duration, Field(ge=1)] = 24 * 3600
    """A pilot takes no new job after this."""
    retirement: Duration = 24 * 3600
    """How long running jobs may continue after the lifetime."""
    connect_timeout: Annotated[Duration, Field(ge=1)] = 300
    """A pilot that cannot reach the collector for this long ends."""
    grace_period: Annotated[Duration, Field(ge=5)] = 30
    """The time between SIGTERM and SIGKILL, in which jobs go back to the queue."""
    start: Expression = "true"
    """The pilot's own requirement on jobs, as in HTCondor's START."""
    start_includes_job_filter: bool = True
    """Whether pilots also refuse the jobs that the job filters leave out."""
    job_duration: Expression | None = None
    """A job's run time in seconds, from its attributes. Replaces the built-in rule."""
    containers: Annotated[Literal["off", "auto", "required"], AnyCase] = "off"
    """Whether jobs may run in Apptainer containers."""
    separate_users: bool = False
    """Whether the pilot starts as root, and runs each job under an account of its own."""
    base_image: Text | None = None
    """The pilot runs inside this image, and `image` only supplies HTCondor."""
    job_images: list[Pattern] = []
    """A job whose image's full name matches one of these patterns gets a pilot inside that image."""
    attributes: dict[
        Annotated[str, AfterValidator(_identifier)],
        Annotated[bool | int | float | str, BeforeValidator(_attribute_value)],
    ] = {}
    """Advertised by the pilot, and used in matching."""
    cvmfs_repositories: list[Annotated[Text, AfterValidator(_repository)]] = []
    """Repositories to look for under /cvmfs, in addition to those that are mounted already."""
    htcondor_config: HTCondorConfig = {}
    """Raw HTCondor settings for the pilot."""
    collectors: Annotated[list[Address], Field(min_length=1)] | None = None
    """The collectors as pilots reach them. Default: the pool's."""
    ccb: list[Address] | None = None
    """CCB brokers. Default: the collectors."""
    ccb_port_range: Annotated[list[int], AfterValidator(_port_range)] | None = None
    """The lowest and highest port on which each broker listens. Each pilot uses one of them."""
    osg_pool: Annotated[OsgPool, AnyCase] | None = None
    """One of the pools that OSG's image knows. Without it, pilots join `collectors`."""
    osg_project: Annotated[Text, Field(pattern=f"^{_OSG_WORD}$")] | None = None
    """Run only the jobs with this ProjectName."""
    osg_remote_syslog: bool = True
    """Whether pilots in an `osg_pool` send their logs to OSG. Other pilots never do."""
    cvmfsexec: bool = False
    """Whether OSG's image mounts `cvmfs_repositories` itself."""
    prp_app_name: Name | None = None
    """Advertised as K8SProvisionerName. Default: the service's name."""
    prp_domain: Name = "optiputer.net"
    """Advertised as K8SDomain."""
    prp_match_namespace: bool = False
    """Run only the jobs whose RequestK8SNamespace matches the backend's namespace."""

    @property
    def longest_run(self) -> float:
        """When the backend kills a pilot. By then the pilot has had time to end and write its record."""
        return self.lifetime + self.retirement + self.grace_period + 120

    def attribute(self, name: str) -> bool | int | float | str | None:
        return {key.lower(): value for key, value in self.attributes.items()}.get(name.lower())

    def problems(self) -> Iterator[str]:
        """What is wrong with a flavor's final settings, each as "key: fault; remedy"."""
        for key, own in (("attributes", _OWN_ATTRIBUTES), ("htcondor_config", _OWN_SETTINGS)):
            for name in getattr(self, key):
                for pattern, instead in own.items():
                    if re.fullmatch(rf"(startd\.)?({pattern})", name, re.IGNORECASE):
                        yield f"{key}: the provisioner sets {name} itself; use {instead}"
        needs = {"osg_": ("osg", "prp"), "cvmfsexec": ("osg", "prp"), "prp_": ("prp",)}
        for key in self.model_dump(exclude_defaults=True):
            for prefix, profiles in needs.items():
                if key.startswith(prefix) and self.profile not in profiles:
                    yield (
                        f'{key}: the profile "{self.profile}" does not support this key;'
                        f' set profile = "{profiles[0]}", or set the key only for flavors with that profile'
                    )
        if self.base_image and self.containers != "off":
            yield 'containers: a `base_image` has no Apptainer; set containers = "off", or use `job_images`'
        if self.profile != "native":
            yield from self._stock_problems()

    def _stock_problems(self) -> Iterator[str]:
        image = f'the image of profile "{self.profile}"'
        if self.separate_users:
            yield f'separate_users: {image} runs all jobs as one user; remove it, or use profile = "native"'
        for key in ("base_image", "job_images"):
            if getattr(self, key):
                yield f'{key}: {image} cannot run inside another; remove it, or use profile = "native"'
        for key in ("lifetime", "retirement"):
            if getattr(self, key) % 3600 or not getattr(self, key):
                yield f'{key}: {image} takes whole hours, at least one; write one such as "24h"'
        if (self.idle_timeout or 0) % 60:
            yield f'idle_timeout: {image} takes whole minutes; write one such as "20m", or "auto"'
        for name in OSG_NAMES:
            value = self.attribute(name)
            if not (isinstance(value, str) and re.fullmatch(_OSG_WORD, value)):
                yield f"attributes: {image} needs {name}; use letters, digits, spaces, '_', '.' and '-'"
        if self.cvmfsexec and not self.cvmfs_repositories:
            yield "cvmfsexec: has nothing to mount; list the repositories in `cvmfs_repositories`"
        if self.osg_pool and (self.ccb_port_range or self.ccb != self.collectors):
            yield "osg_pool: that pool has CCB brokers of its own; remove `ccb` and `ccb_port_range`"
        if not self.osg_pool and any(".ospool.osg-htc.org" in c.lower() for c in self.collectors or ()):
            yield 'osg_pool: the collectors are those of the OSPool; to join it, set osg_pool = "ospool"'

    def overridden_by(self, other: "PilotSettings") -> "PilotSettings":
        """The keys that `other` sets replace ours. Tables are merged key by key."""
        changes = {}
        for key in other.model_fields_set:
            value = getattr(other, key)
            changes[key] = {**getattr(self, key), **value} if isinstance(value, dict) else value
        return self.model_copy(update=changes)
