"""Reads the negotiator's interval and its policy, with the right READ. Runs in a worker."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import htcondor2

from provisioner.accounting import NEW_REAL_PRIORITY, Account, AccountingGroup, Policy, parent_of
from provisioner.pool import ads, collector
from provisioner.pool.access import PoolError, diagnosed
from provisioner.pool.daemon_config import DaemonConfig

WORST_PRIORITY = 1e20  # any higher one counts as this
_RECORD = ["Name", "Priority", "Floor", "Ceiling", "ConfigQuota", "SurplusPolicy"]
_NUMBERED = re.compile(r"(\D+)(\d*)")

Record = Mapping[str, object]  # of a submitter or an accounting group, with names in lower case


def period(collector_name: str) -> float | None:
    """The usual time between two negotiation cycles, or None if the pool does not show it."""
    history = [f"LastNegotiationCyclePeriod{index}" for index in range(3)]
    periods = []
    for ad in collector.query(collector_name, "Negotiator", collector.LOCATION + history):
        lines = ads.lines(ad)
        last = [ads.number(lines.get(name.lower())) for name in history]
        # The ad is minutes old, and shows only the cycles that submissions started early.
        try:
            interval = ads.number(htcondor2.RemoteParam(ad)["NEGOTIATOR_INTERVAL"])
        except (htcondor2.HTCondorException, KeyError, OSError):
            interval = 0
        # One long gap is an outage of the negotiator. Slow cycles make them all long.
        periods.append(max(interval, statistics.median(last)) if interval else max(last))
    return min(max(periods, default=0), 86400) or None


def read_policy(collector_name: str) -> tuple[Policy, str]:
    """And a warning, if any. Unlike the collector, a negotiator also knows submitters who have no usage."""
    error = PoolError("the collector lists no negotiator")
    found = collector.query(collector_name, "Negotiator", ["MyType", *collector.LOCATION])
    for ad in sorted(found, key=lambda ad: ads.string(ad, "Name")):
        try:
            records = list(numbered_records(htcondor2.Negotiator(ad).getPriorities()))
            return parse(records, DaemonConfig(htcondor2.RemoteParam(ad), "NEGOTIATOR"))
        except (htcondor2.HTCondorException, OSError) as cause:
            error = diagnosed(cause, ads.string(ad, "MyAddress"))
    raise error


def read_published_policy(collector_name: str) -> Policy:
    """From the collector, which has the groups, and the submitters who have used the pool lately."""
    found = collector.query(collector_name, "Accounting", _RECORD)
    if not (records := list(numbered_records(found))):
        raise PoolError("the collector has no accounting ads")
    return parse(records, None)[0]


def numbered_records(found: Iterable[ads.ClassAd]) -> Iterator[Record]:
    """The bindings give records 12 and 22 as one ad, with attributes such as Name1 and Name2."""
    wanted = {name.lower() for name in _RECORD}
    for ad in found:
        records: dict[str, dict[str, object]] = defaultdict(dict)
        for key in ad:
            if (parts := _NUMBERED.fullmatch(key.lower())) and parts[1] in wanted:
                records[parts[2]][parts[1]] = ads.string(ad, key) or ads.number(ads.source(ad, key), math.nan)
        yield from records.values()


def parse(records: Iterable[Record], config: DaemonConfig | None) -> tuple[Policy, str]:
    by_name = {name: each for each in records if isinstance(name := each.get("name"), str)}
    groups: dict[str, AccountingGroup] = {}
    for name in sorted((name for name in by_name if "@" not in name), key=str.lower):
        parent = parent_of(name.lower())
        if name != "<none>" and "surpluspolicy" in by_name[name] and (not parent or parent in groups):
            groups[name.lower()] = _group(name, by_name[name], config)
    policy = _settings(config or DaemonConfig({}, ""), groups)
    accounts = {name: _account(each, policy.account(name)) for name, each in by_name.items() if "@" in name}
    if config and not config.is_on("NEGOTIATOR_USE_SLOT_WEIGHTS"):
        priorities = {name: Account(each.priority) for name, each in accounts.items()}
        warning = "NEGOTIATOR_USE_SLOT_WEIGHTS is false, so floors, ceilings and group quotas are not used"
        return replace(policy, accounts=priorities, groups={}), warning
    return replace(policy, accounts=accounts), ""


def _settings(config: DaemonConfig, groups: Mapping[str, AccountingGroup]) -> Policy:
    names = (n for n in config.names if n.endswith("_LIMIT") or n.startswith("CONCURRENCY_LIMIT_DEFAULT"))
    return Policy(
        groups=groups,
        default_factor=_factor(config, "DEFAULT_PRIO_FACTOR") or Policy.default_factor,
        nice_factor=_factor(config, "NICE_USER_PRIO_FACTOR") or 1e10,
        remote_factor=_factor(config, "REMOTE_PRIO_FACTOR"),
        local_domain=config.text("ACCOUNTANT_LOCAL_DOMAIN"),
        oversubscribed=config.is_on("NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION"),
        limit_settings={name.lower(): most for name in names if (most := config.number(name)) is not None},
    )


def _factor(config: DaemonConfig, name: str) -> float | None:
    factor = config.number(name)
    return min(factor, WORST_PRIORITY) if factor and factor >= 1 else None


def _group(name: str, record: Record, config: DaemonConfig | None) -> AccountingGroup:
    quota = _at_least(0, record.get("configquota"), 0)
    # A record does not say whether its quota is a count or a fraction.
    dynamic = 0 < quota <= 1 and not (config and config.text(f"GROUP_QUOTA_{name}"))
    factor = _factor(config, f"GROUP_PRIO_FACTOR_{name}") if config else None
    surplus = record["surpluspolicy"]
    return AccountingGroup(name, quota, dynamic, surplus != "no", surplus == "regroup", factor)


def _account(record: Record, new: Account) -> Account:
    """A priority that cannot be right counts as a new submitter's. One of zero would take the whole pool."""
    priority = min(_at_least(NEW_REAL_PRIORITY, record.get("priority"), new.priority), WORST_PRIORITY)
    floor, ceiling = _at_least(0, record.get("floor"), 0), _at_least(0, record.get("ceiling"), math.inf)
    return Account(priority, min(floor, ceiling), ceiling)


def _at_least(least: float, value: object, default: float) -> float:
    return value if isinstance(value, float | int) and value >= least else default
