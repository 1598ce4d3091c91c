"""Gives every idle job its reason."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from provisioner.model import Fit, FlavorId, Group
from provisioner.planning.demand import Demand, Jobs
from provisioner.planning.results import Waiting
from provisioner.planning.situation import Situation
from provisioner.reasons import CLOSEST_FIRST, Reason, Why

_SCHEDD_POLICY = "MY.START_VANILLA_UNIVERSE"  # how a schedd's own rule shows in a job's Requirements
_EXPECTING = (Reason.PILOT_ON_ITS_WAY, Reason.TRIAL)  # a pilot is to join the pool
_PILOT_STATES: dict[str, str] = {Reason.PILOT_READY: "ready", Reason.PILOT_ON_ITS_WAY: "on its way"}


def of_demand(situation: Situation, demand: Demand) -> Iterator[Waiting]:
    """Unmaterialized jobs are last in line, and are left out."""
    job_class = demand.job_class
    for number, group, why, _ in demand.slow.values():
        demand = demand.with_assigned(number, group, why)
    if demand.left:
        group, why = demand.first_rejection or (None, why_unserved(job_class.fits))
        demand = demand.with_assigned(demand.left, group, why)
    totals: dict[tuple[Group | None, Why, str], int] = {}
    idle = job_class.count
    for number, group, why, example in (*demand.ineligible, *_assigned(demand)):
        if why.reason in _EXPECTING and not situation.snapshot.pool.ok:
            why = Why(Reason.COLLECTOR_UNREAD)
        totals[group, why, example] = totals.get((group, why, example), 0) + min(number, idle)
        idle -= min(number, idle)
    for (group, why, example), number in totals.items():
        if number:
            about = replace(job_class, first_job=example) if example else job_class
            yield Waiting(about, number, group, _with_last_failure(situation, job_class.key, group, why))


def _assigned(demand: Demand) -> Iterator[Jobs]:
    """A deferred job that has a pilot still waits for its time."""
    if not demand.early:
        yield from demand.assigned
        return
    early = demand.early.jobs
    for jobs in reversed(demand.assigned):
        if state := _PILOT_STATES.get(jobs.why.reason):
            deferred = min(jobs.number, early)
            early -= deferred
            if deferred:
                why = Why(Reason.DEFERRED, f"{demand.early.why.detail}; a pilot is {state}")
                yield Jobs(deferred, jobs.group, why)
            yield jobs._replace(number=jobs.number - deferred)
        else:
            yield jobs


def _with_last_failure(situation: Situation, job_class: str, group: Group | None, why: Why) -> Why:
    """Jobs whose last pilot failed are told so, before there is any pause."""
    failures = situation.pauses.recent.get((group, job_class)) if group and not why.detail else None
    if not failures:
        return why
    pilots = "the last pilot" if len(failures) == 1 else f"the last {len(failures)} pilots"
    return Why(why.reason, f"{pilots} for these jobs failed; {max(failures, key=lambda each: each.at)}")


def why_unserved(fits: Mapping[FlavorId, Fit]) -> Why:
    """For a class that no flavor serves."""
    if not fits:
        return Why(Reason.NO_FLAVOR)
    reason = min({fit.reason for fit in fits.values()}, key=CLOSEST_FIRST.index)
    if reason == Reason.NO_MATCH and any(_SCHEDD_POLICY in fit.detail for fit in fits.values()):
        return Why(Reason.SCHEDD_POLICY, "it is not true for this job and a pilot that fits it")
    by_detail = defaultdict(list)
    for flavor, fit in fits.items():
        if fit.reason == reason:
            by_detail[fit.detail].append(flavor)
    if reason == Reason.UNSIZABLE:
        return Why(reason, next(iter(by_detail)))
    parts = [
        f"{detail} on {'every flavor' if len(flavors) == len(fits) else ', '.join(map(str, flavors[:3]))}"
        for detail, flavors in list(by_detail.items())[:3]
    ]
    return Why(reason, "; ".join(parts))
