"""The whole settings file, and the settings that apply to one flavor."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from provisioner.config.backends import BackendSettings, FlavorSettings
from provisioner.config.costs import Price
from provisioner.config.database import DatabaseName, is_url
from provisioner.config.pilot import Address, HTCondorConfig, PilotSettings
from provisioner.config.revision import revision
from provisioner.config.values import (
    AnyCase,
    Count,
    Duration,
    FilePath,
    JobFilter,
    Name,
    Pattern,
    Table,
    Text,
)
from provisioner.expressions import all_of
from provisioner.model import FlavorId

AUTO_IDLE_TIMEOUT = 300
AUTO_FIRST_BURST = 20
UNIT = "pilot-provisioner"


def _listen(text: str) -> str:
    match = re.fullmatch(r"|\S+:(\d{1,5})", text := text.strip())
    if not match or int(match[1] or 0) > 65535:
        raise ValueError(f'{text!r} is not an address; write one such as "127.0.0.1:9410", or "" for none')
    return text


def _header(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text) or text.lower() in ("authorization", "x-proxy-secret"):
        raise ValueError(
            f'{text!r} cannot be the header that names a user; write one such as "X-Forwarded-User"'
        )
    return text


def _auto(value: object) -> object:
    if not isinstance(value, str) or value.strip().isdigit():
        return value
    if value.strip().lower() != "auto":
        raise ValueError(f'{value!r} is not a number of pilots; write one such as 20, or "auto"')
    return None


class ServiceSettings(Table):
    name: Name = "default"
    """Marks this provisioner's pilots. Two services that share a pool or a namespace need different names."""
    poll_interval: Annotated[Duration, Field(gt=0)] = 15
    listen: Annotated[str, AfterValidator(_listen)] = "127.0.0.1:9410"
    """Where the read-only HTTP routes are served; "" turns them off."""
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    leader_election: Name | None = None
    """The backend that holds a lease, so that only one of several replicas acts."""
    database: DatabaseName | None = None
    """The ledger: a path, or postgresql://... Default: ledger.db in $STATE_DIRECTORY, or else "memory"."""
    database_password_file: FilePath | None = None
    """The password for PostgreSQL."""
    user_header: Annotated[Text, AfterValidator(_header)] | None = None
    """The header in which a reverse proxy names the user. People then see only their own jobs, and totals."""
    operators: list[Text] = []
    """Those who see everything, by the name in that header."""
    proxy_secret_file: FilePath | None = None
    """A secret that the proxy sends as X-Proxy-Secret. Without it, the header is believed from loopback."""

    @model_validator(mode="after")
    def _password_has_a_use(self) -> Self:
        if self.database_password_file and not is_url(self.database or ""):
            raise ValueError(
                '`database_password_file` needs database = "postgresql://..."; add that, or remove it'
            )
        return self

    @model_validator(mode="after")
    def _has_header(self) -> Self:
        if (self.operators or self.proxy_secret_file) and not self.user_header:
            key = "operators" if self.operators else "proxy_secret_file"
            raise ValueError(f"`{key}` hides nothing without `user_header`; add that, or remove it")
        return self


class PoolSettings(Table):
    collectors: Annotated[list[Address], Field(min_length=1)]
    """Replicas of one pool's collector."""
    token_file: FilePath | None = None
    """An IDTOKEN with the READ scope. The host's HTCondor configuration applies too."""
    authentication: Annotated[Literal["required", "optional"], AnyCase] = "required"
    """With "optional", a daemon that does not accept our credentials is read anonymously."""
    job_filter: JobFilter | None = None
    """Serve only the jobs for which this is true."""
    schedds: Pattern = ".*"
    """Read the schedds whose whole name matches."""
    exclude_schedds: Pattern | None = None
    schedd_identities: Pattern = ".*"
    """Read the schedds whose identity, as the collector authenticated it, matches."""
    exclude_schedd_identities: Pattern | None = None
    timeout: Annotated[Duration, Field(gt=0)] = 20
    """The deadline of one query."""
    workers: Annotated[Count, Field(ge=2, le=64)] = 6
    """How many schedds are read at once."""
    htcondor_config: HTCondorConfig = {}
    """Raw HTCondor settings for our own queries."""


class UserSettings(Table):
    schedds: Pattern
    """The schedds that are trusted to say whose a job is. Their whole name must match."""
    domain: Text
    """The part of a job's `User` after the @."""
    min_uid: Annotated[Count, Field(ge=1)] = 1000
    """Accounts with a lower uid get no pilot."""
    passwd_file: FilePath | None = None
    """The accounts, in the format of /etc/passwd. Default: this host's name service."""
    group_file: FilePath | None = None
    """The supplementary groups of the accounts in `passwd_file`, in the format of /etc/group."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_file and not self.passwd_file:
            raise ValueError("`group_file` belongs to a `passwd_file`; add that, or remove it")
        return self

    def trusts(self, schedd: str) -> bool:
        return bool(re.fullmatch(self.schedds, schedd))

    def is_domain(self, domain: str) -> bool:
        return domain.lower() == self.domain.lower()


class ScalingSettings(Table):
    first_burst: Annotated[
        Annotated[Count, Field(ge=1)] | None,
        BeforeValidator(_auto),
        WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "auto"}]}),
    ] = None
    """Unclaimed pilots that a flavor may have before any has run a job. "auto" is 20 to 350."""
    trial_pilots: Annotated[Count, Field(ge=1)] = 2
    """How many pilots of one flavor and shape may start at once to test an unknown match."""
    work_per_pilot: Annotated[float, Field(ge=0)] = 2
    """A pilot needs work for this many times its start-up and idle time. Lower: less waiting, more waste."""
    spill_after: Duration = 300
    """When a pilot has been queued this long, its jobs may also get pilots from the next flavor."""
    withdraw_after: Annotated[Count, Field(ge=1)] = 4
    """Cycles for which a queued pilot must be surplus before it is withdrawn."""
    first_pause: Annotated[Duration, Field(gt=0)] = 60
    """The first pause after failures. Each failed probe doubles it."""
    max_pause: Annotated[Duration, Field(gt=0)] = 3600
    """The longest pause. Also how long a bad node is avoided, and when a failed match is tested again."""
    max_failure_pause: Annotated[Duration, Field(gt=0)] = 120
    """The longest pause after pilots fail. It is short, so that a repaired image is soon in use again."""
    keep_failures: Count = 5
    """How many failed pilots of each flavor and shape stay on the backend, so that their logs can be read."""
    removals_per_cycle: Annotated[Count, Field(ge=1)] = 100
    """The most pilots that one cycle removes from each backend."""

    @property
    def careful_burst(self) -> int:
        """`first_burst`, where unneeded pilots stay until their idle limit."""
        return self.first_burst or AUTO_FIRST_BURST


@dataclass(frozen=True)
class FlavorPolicy:
    """The settings of a flavor, its backend and the whole service, taken together."""

    backend: BackendSettings[FlavorSettings]
    flavor: FlavorSettings
    pilot: PilotSettings  # with `collectors` and `ccb` filled in
    job_filter: str  # the pool's, the backend's and the flavor's
    revision: str  # changes with any setting that changes its pilots

    @cached_property
    def old_revision(self) -> str:
        """What version 0.1.0 stored with the pilots of these same settings."""
        return revision(self.pilot, self.job_filter, self.backend, self.flavor, with_paths=True)

    @property
    def paused(self) -> bool:
        return self.backend.paused or self.flavor.paused or self.drain

    @property
    def drain(self) -> bool:
        return self.backend.drain or self.flavor.drain

    @cached_property
    def price(self) -> Price:
        return self.backend.price.overridden_by(self.flavor.price)

    @property
    def min_job_wait(self) -> float:
        return max(self.backend.min_job_wait, self.flavor.min_job_wait)

    def idle_timeout(self, negotiation_period: float | None) -> float:
        return self.pilot.idle_timeout or max(AUTO_IDLE_TIMEOUT, 3 * (negotiation_period or 0))


class Settings(Table):
    service: ServiceSettings = ServiceSettings()
    pool: PoolSettings
    pilot: PilotSettings = PilotSettings()
    scaling: ScalingSettings = ScalingSettings()
    users: UserSettings | None = None
    backends: dict[Name, BackendSettings]  # type: ignore[type-arg]  # each has its own flavor model
    _unit: str = UNIT

    def model_post_init(self, context: Any, /) -> None:
        if (folder := (context or {}).get("base")) and folder.name.startswith(f"{UNIT}@"):
            self._unit = folder.name

    @property
    def unit(self) -> str:
        """The systemd unit that would run with these settings. An instance's are in /etc/UNIT@NAME."""
        return self._unit

    @cached_property
    def _policies(self) -> dict[FlavorId, FlavorPolicy]:
        return {}

    def policy(self, flavor: FlavorId) -> FlavorPolicy:
        """A flavor with no table of its own, such as a discovered one, has its backend's policy."""
        if flavor not in self._policies:
            self._policies[flavor] = self._resolve(flavor)
        return self._policies[flavor]

    def _resolve(self, flavor_id: FlavorId) -> FlavorPolicy:
        backend = self.backends[flavor_id.backend]
        flavor = backend.flavors.get(flavor_id.flavor) or FlavorSettings()
        pilot = self.pilot.overridden_by(backend.pilot).overridden_by(flavor.pilot)
        collectors = pilot.collectors or self.pool.collectors
        pilot = pilot.model_copy(
            update={"collectors": collectors, "ccb": collectors if pilot.ccb is None else pilot.ccb}
        )
        job_filter = all_of(self.pool.job_filter, backend.job_filter, flavor.job_filter)
        return FlavorPolicy(backend, flavor, pilot, job_filter, revision(pilot, job_filter, backend, flavor))
