"""Adds what a snapshot shows to the evidence."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from provisioner.config.settings import Settings
from provisioner.model import FlavorId, Group, JobClass, SlotAd, Snapshot
from provisioner.planning import backoff, pace, states, timing
from provisioner.planning.evidence import Evidence, Overruns, Scope, Wait
from provisioner.planning.results import Plan

MEMORY = 86400  # evidence older than this is forgotten
MOST_ADS = 100  # of a flavor: bounds the cost of fitting when a job reads an attribute that differs by pilot
K = TypeVar("K", bound=Scope)


def learn(snapshot: Snapshot, settings: Settings, before: Evidence, last_plan: Plan) -> Evidence:
    """Needs no fits, so that fitting can use the slot ads that it learns."""
    before = _without_outdated(snapshot, settings, before)
    evidence = states.follow(snapshot, settings, before)
    evidence = replace(
        evidence,
        at=snapshot.now,
        surplus=last_plan.surplus,
        ads=_ads(snapshot.now, evidence),
        waits=_waits(snapshot, before),
        work=pace.learn(snapshot.now, before, evidence),
    )
    proven, launched = set(evidence.proven), dict(evidence.launched)
    for group in evidence.groups:
        # Not at the claim itself: large pilots would then take a scarce cluster just ahead of a leap.
        if any(live.has_lasted(snapshot.now) or live.jobs_ended for live in evidence.current(group)):
            proven.add(group.flavor_id)
    for pilot in (*evidence.just_ended, *(members[-1].pilot for members in evidence.groups.values())):
        if pilot.ending and pilot.ending.jobs_run and evidence.is_current(pilot):
            proven.add(pilot.group.flavor_id)
        if pilot.created > launched.get(pilot.group, 0):
            launched[pilot.group] = pilot.created
            launched[pilot.group.flavor_id] = max(pilot.created, launched.get(pilot.group.flavor_id, 0))
    return backoff.learn(snapshot, replace(evidence, proven=frozenset(proven), launched=launched))


def _without_outdated(snapshot: Snapshot, settings: Settings, before: Evidence) -> Evidence:
    """New settings make new pilots, so a mended image is tried at once, and a changed one proves itself."""
    flavors = (flavor.id for observation in snapshot.backends.values() for flavor in observation.flavors)
    revisions = {flavor: settings.policy(flavor).revision for flavor in flavors}
    same = {flavor for flavor, revision in revisions.items() if before.revisions.get(flavor) == revision}
    horizon = snapshot.now - MEMORY

    def recent(times: Mapping[K, float]) -> dict[K, float]:
        return {scope: at for scope, at in times.items() if at > horizon and _flavor_of(scope) in same}

    return replace(
        before,
        revisions=revisions,
        proven=before.proven & same,
        ads={flavor: ads for flavor, ads in before.ads.items() if flavor in same},
        strikes={
            name: strike
            for name, strike in before.strikes.items()
            if strike.pilot.group.flavor_id in same and strike.at > horizon
        },
        successes=recent(before.successes),
        launched=recent(before.launched),
    )


def _flavor_of(scope: Scope) -> FlavorId:
    if isinstance(scope, FlavorId):
        return scope
    if isinstance(scope, Overruns):
        return scope.group.flavor_id
    return scope.flavor_id if isinstance(scope, Group) else _flavor_of(scope[0])


def _ads(now: float, evidence: Evidence) -> dict[FlavorId, dict[str, tuple[SlotAd, float]]]:
    ads = defaultdict(dict, {flavor: dict(known) for flavor, known in evidence.ads.items()})
    for group in evidence.groups:
        if shown := {live.slot.ad.id: (live.slot.ad, now) for live in evidence.current(group) if live.slot}:
            ads[group.flavor_id].update(shown)
    kept = {}
    for flavor, known in ads.items():
        latest = sorted(known.values(), key=lambda item: (-item[1], item[0].id))[:MOST_ADS]
        kept[flavor] = {ad.id: (ad, seen) for ad, seen in latest if now - seen < MEMORY}
    return kept


def _waits(snapshot: Snapshot, before: Evidence) -> dict[str, Wait]:
    """Only jobs that could have started count as having waited."""
    classes: dict[str, list[tuple[JobClass, int, float]]] = defaultdict(list)
    for queue in snapshot.queues:
        if queue.ok and queue.headroom != 0:
            for job_class in queue.classes:
                jobs, opened = timing.matchable(job_class, snapshot.now)
                limits = (queue.running_limits.get(name) for name in job_class.running_limits)
                if jobs and not job_class.blocked and all(limit.room for limit in limits if limit):
                    classes[job_class.key].append((job_class, jobs, opened))
    waits = {}
    for key, alike in classes.items():
        jobs, opened = sum(jobs for _, jobs, _ in alike), min(opened for _, _, opened in alike)
        first_jobs = frozenset(each.first_job for each, _, _ in alike)
        last = before.waits.get(key, Wait(snapshot.now, jobs, first_jobs, snapshot.now))
        moved = jobs < last.jobs or not last.first_jobs <= first_jobs
        waits[key] = Wait(last.since, jobs, first_jobs, snapshot.now if moved else last.moved, opened)
    return waits
