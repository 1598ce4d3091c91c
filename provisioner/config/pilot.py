"""The [pilot] table, which a backend or a flavor may override."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from provisioner.config.values import AnyCase, Duration, Expression, Table, Text, parse_duration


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
    return str(value).strip() if isinstance(value, str | int | float) else value


def _address(text: str) -> str:
    if not re.fullmatch(r"[\w.:\[\]<>?&=%+-]+", text, re.ASCII):
        raise ValueError(f'{text!r} is not an address; write "host" or "host:port", one to a list item')
    return text


def _repository(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f'{name!r} is not a CVMFS repository; write one such as "oasis.opensciencegrid.org"')
    return name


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
    profile: Annotated[Literal["native"], AnyCase] = "native"
    """Which kind of image that is."""
    idle_timeout: Annotated[
        float | None, BeforeValidator(_idle_timeout), WithJsonSchema({"type": "string"})
    ] = None
    """A pilot with no job for this long ends. "auto" is 5 minutes, or three negotiation cycles if longer."""
    lifetime: Annotated[Duration, Field(ge=1)] = 24 * 3600
    """A pilot takes no new job after this."""
    retirement: Duration = 24 * 3600
    """How much longer its running jobs may go on."""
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
    attributes: dict[Annotated[str, AfterValidator(_identifier)], bool | int | float | str] = {}
    """Advertised by the pilot, and used in matching."""
    cvmfs_repositories: list[Annotated[Text, AfterValidator(_repository)]] = []
    """Repositories to look for under /cvmfs, beside those that are mounted already."""
    htcondor_config: HTCondorConfig = {}
    """Raw HTCondor settings for the pilot."""
    collectors: Annotated[list[Address], Field(min_length=1)] | None = None
    """The collectors as pilots reach them. Default: the pool's."""
    ccb: list[Address] | None = None
    """CCB brokers. Default: the collectors."""

    def overridden_by(self, other: "PilotSettings") -> "PilotSettings":
        """Keys that `other` sets win. Tables are merged key by key."""
        changes = {}
        for key in other.model_fields_set:
            value = getattr(other, key)
            changes[key] = {**getattr(self, key), **value} if isinstance(value, dict) else value
        return self.model_copy(update=changes)
