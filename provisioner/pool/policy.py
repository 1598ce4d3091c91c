"""Reads a schedd's own rules on which jobs it starts. Runs in a worker."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import classad2
import htcondor2

from provisioner.expressions import literal
from provisioner.model import RunningLimit
from provisioner.pool import ads, vanilla_start
from provisioner.pool.collector import Schedd
from provisioner.pool.daemon_config import DaemonConfig

# An older schedd stores and serves these settings too, but ignores them. So its version decides.
RUNNING_LIMITS_SINCE = (25, 4, 0)
MATCH_LIMIT_SINCE = (25, 11, 0)
MATCH_LIMIT = "MAX_CONCURRENT_UPLOADS_PER_USER"
_COUNTS = ["MaxJobsRunning", "NumRunning", "NumSuspended", "NumIdle", "NumHeld"]


@dataclass(frozen=True)
class Config:
    """From its configuration. The defaults limit nothing."""

    match_limit: int | None = None
    flock_by_default: bool = True
    start: tuple[str, ...] = ()  # the clauses of START_VANILLA_UNIVERSE that we can evaluate
    domains: tuple[str, str] = ("", "")  # see `Queue`


@dataclass(frozen=True)
class Records:
    """From its user and project records."""

    limits: Mapping[str, RunningLimit] = field(default_factory=dict)
    owners: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by user: what OWNER holds


@dataclass(frozen=True)
class Policy:
    config: Config = Config()
    records: Records = Records()


def user_limit(user: str) -> str:
    return f"user {user}"


def project_limit(project: str) -> str:
    return f"project {project.lower()}"


def has_records_to_read(schedd: Schedd, config: Config) -> bool:
    return schedd.version >= RUNNING_LIMITS_SINCE or vanilla_start.reads_owner(config.start)


def read_config(schedd: Schedd) -> Config:
    return parse_config(htcondor2.RemoteParam(classad2.ClassAd(schedd.ad)), schedd.version)


def parse_config(settings: Mapping[str, str], version: tuple[int, ...]) -> Config:
    config, most = DaemonConfig(settings, "SCHEDD"), None
    if version >= MATCH_LIMIT_SINCE and config.is_on("SCHEDD_ENABLE_PER_USER_MATCH_LIMITS"):
        most = config.number(MATCH_LIMIT)
    return Config(
        int(most) if most and 1 <= most < 2**31 else None,
        config.is_on("FLOCK_BY_DEFAULT"),
        vanilla_start.usable_clauses(config.text(vanilla_start.NAME)),
        (config.text("UID_DOMAIN"), config.text("ACCOUNTING_DOMAIN") or config.text("UID_DOMAIN")),
    )


def read_records(schedd: Schedd, config: Config) -> Records:
    """The cost does not grow with the queue. A schedd refuses this query from an anonymous reader."""
    daemon = htcondor2.Schedd(classad2.ClassAd(schedd.ad))
    enforced, of_owners = schedd.version >= RUNNING_LIMITS_SINCE, vanilla_start.reads_owner(config.start)
    limited = "MaxJobsRunning isnt undefined"
    users = daemon.queryUserAds("true" if of_owners else limited, ["User", *_COUNTS])
    projects = daemon.queryProjectAds(limited, ["Name", *_COUNTS]) if enforced else []
    return Records(parse_limits(users, projects) if enforced else {}, _owners(users) if of_owners else {})


def parse_limits(users: list[ads.ClassAd], projects: list[ads.ClassAd]) -> dict[str, RunningLimit]:
    limits = {}
    for records, attribute, key in ((users, "User", user_limit), (projects, "Name", project_limit)):
        for ad in records:
            lines = ads.lines(ad)
            if (name := ads.string(ad, attribute)) and re.fullmatch(r"\d+", lines.get("maxjobsrunning", "")):
                limits[key(name)] = RunningLimit(int(lines["maxjobsrunning"]), _running(lines))
    return limits


def _running(lines: Mapping[str, str]) -> int:
    return int(ads.number(lines.get("numrunning")) + ads.number(lines.get("numsuspended")))


def _owners(users: list[ads.ClassAd]) -> dict[str, dict[str, str]]:
    owners = {}
    for ad in users:
        name, lines = ads.string(ad, "User"), ads.lines(ad)
        counts = {f"jobs{state}": f"{ads.number(lines.get(f'num{state}')):.0f}" for state in ("idle", "held")}
        owners[name] = {"name": literal(name), "jobsrunning": str(_running(lines)), **counts}
    return owners
