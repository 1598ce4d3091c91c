"""Turns the jobs that have no pilot into requests for pilots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from provisioner.model import Fit, FlavorId, Group, Purpose, Shape, Subgroup, Verdict
from provisioner.planning.demand import Demand
from provisioner.planning.limits import Load, PilotRequest, Wanted
from provisioner.planning.packing import pack
from provisioner.planning.results import Pause
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


def eligible(situation: Situation, demand: Demand, flavor: FlavorId) -> tuple[int, Why | None]:
    """How many of its jobs may have a new pilot of this flavor, and why some are too new for that."""
    if demand.fit(flavor).learned and not situation.may_retry_match(flavor):
        return 0, None
    jobs, why = demand.left, None
    wait = situation.settings.policy(flavor).min_job_wait
    if wait and not situation.is_interactive(demand.job_class):
        # The jobs that have a pilot are taken to be the oldest.
        old_enough = demand.job_class.waited.get(wait, 0) - sum(each.number for each in demand.assigned)
        if old_enough < jobs:
            jobs, why = old_enough, Why(Reason.MIN_JOB_WAIT, f"{wait:g} s")
    slow = demand.slow.get(flavor)
    return max(0, jobs - (slow.number if slow else 0)), why


def for_jobs(situation: Situation, group: Group, loads: Iterable[Load]) -> list[PilotRequest]:
    """Each of the `loads` holds all the eligible jobs of its class."""
    fixed_shape = bool(situation.flavors[group.flavor_id].shapes)
    together: dict[object, tuple[Purpose, Pause | None, dict[int, Load]]] = {}
    has_retry = False
    for load in loads:
        if load.fit.learned:  # one trial tests all the learned `no` verdicts of the flavor
            if has_retry:
                continue
            load, has_retry = load._replace(jobs=1), True
        purpose, pause = _purpose(situation, group, load.demand.job_class.key, load.fit)
        # Classes share only pilots of a fixed shape. Any other pilot is as large as one job.
        is_shared = fixed_shape and purpose is Purpose.DEMAND
        fit, interactive = load.fit, situation.is_interactive(load.demand.job_class)
        key = (fit.gpu_models, fit.made_for, fit.account, interactive) if is_shared else load.position
        together.setdefault(key, (purpose, pause, {}))[2][load.position] = load
    requests: list[PilotRequest] = []
    for purpose, pause, some in together.values():
        for pilots, packed in _packed(group.shape, some):
            wait = max(_wait_for_deferred(situation, load.demand, group) for load in packed)
            kind = packed[0].fit.made_for, situation.is_interactive(packed[0].demand.job_class)
            requests.append(PilotRequest(len(requests), pilots, purpose, pause, packed, wait, *kind))
    return requests


def for_spares(situation: Situation, missing: Mapping[Subgroup, tuple[int, float]]) -> list[Wanted]:
    """`missing` has the number of pilots, and how long they are to wait."""
    requests: dict[Group, list[PilotRequest]] = defaultdict(list)
    for (group, made_for), (pilots, wait) in missing.items():
        pause = situation.pauses.on(group, "", None, made_for)
        purpose, number = Purpose.PROBE if pause else Purpose.SPARE, len(requests[group])
        requests[group].append(PilotRequest(number, pilots, purpose, pause, wait=wait, made_for=made_for))
    return [Wanted(group, some) for group, some in requests.items()]


def _purpose(situation: Situation, group: Group, job_class: str, fit: Fit) -> tuple[Purpose, Pause | None]:
    if fit.learned:
        return Purpose.TRIAL, None
    if pause := situation.pauses.on(group, job_class, fit):
        return Purpose.PROBE, pause
    return Purpose.TRIAL if fit.verdict is Verdict.UNKNOWN else Purpose.DEMAND, None


def _packed(shape: Shape, loads: Mapping[int, Load]) -> Iterator[tuple[int, list[Load]]]:
    needs = {position: (load.fit.need or Shape(1), load.jobs) for position, load in loads.items()}
    for pilots, content in pack(shape, needs):
        yield pilots, [Load(position, *loads[position][1:3], jobs) for position, jobs in content.items()]


def _wait_for_deferred(situation: Situation, demand: Demand, group: Group) -> float:
    """A pilot waits for the last deferred job that is due, since the jobs may take each other's pilots."""
    if not demand.early:
        return 0
    return (
        demand.early.opens - situation.now + max(situation.idle_timeout(group.flavor_id), demand.early.lead)
    )
