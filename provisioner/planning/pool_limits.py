"""Limits the demand to the jobs that the negotiator will let start.

It stops at a submitter's ceiling, at the quota of a group that takes no surplus, and at a concurrency limit.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from provisioner.accounting import Holding, Policy, parent_of
from provisioner.planning import share_tree
from provisioner.planning.demand import Demand
from provisioner.planning.holdings import Holdings
from provisioner.planning.share_tree import Bounds
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why

MOST_ROUNDS = 20  # in the search for the pool's size, on which dynamic quotas depend


class _Key(NamedTuple):
    kind: str  # "ceiling", "group" or "concurrency"
    name: str


class _Bound(NamedTuple):
    most: float
    used: float


class _Class(NamedTuple):
    """A job class that some limit applies to."""

    submitter: str
    jobs: int
    cpus: int  # of one job
    takes: Sequence[tuple[_Key, float]]  # what one job takes of each limit


def apply(situation: Situation, demands: Sequence[Demand], refused: Mapping[str, int]) -> list[Demand]:
    """The classes that our own limits `refused` in the last plan must not keep the room from the others."""
    pool, limited = situation.holdings, list(demands)
    classes = dict(_classes(pool.policy, demands))
    if not classes:
        return limited
    served = {
        i: refused[each.job_class.key] for i, each in enumerate(demands) if each.job_class.key in refused
    }
    bounds = _bounds(pool, classes, _pool_size(pool, demands, classes, served))
    whole = {key: most - used for key, (most, used) in bounds.items()}
    room = dict(whole)
    first = {i: each._replace(jobs=min(each.jobs, served.get(i, each.jobs))) for i, each in classes.items()}
    jobs = Counter(_share(pool, first, room))
    rest = {i: each._replace(jobs=each.jobs - jobs[i]) for i, each in classes.items() if i in served}
    jobs.update(_share(pool, rest, room))
    for index, each in classes.items():
        # With one job more than it has pilots for, a refused class finds out when it can get pilots again.
        if index in served and jobs[index] == served[index]:
            jobs[index] = max(jobs[index], _take(each, jobs[index] + 1, {k: whole[k] for k, _ in each.takes}))
        if jobs[index] < each.jobs:
            key, _ = min(each.takes, key=lambda take: _fitting(take[0], take[1], room))
            why = _why(pool, key, bounds[key])
            limited[index] = demands[index].capped(jobs[index], demands[index].first_group, why)
    return limited


def _classes(policy: Policy, demands: Sequence[Demand]) -> Iterator[tuple[int, _Class]]:
    of_submitter: dict[str, list[_Key]] = {}
    for index, demand in enumerate(demands):
        job_class = demand.job_class
        if (keys := of_submitter.get(job_class.submitter)) is None:
            keys = of_submitter[job_class.submitter] = list(_limits_on(policy, job_class.submitter))
        if (keys or job_class.concurrency_limits) and demand.left and demand.flavors:
            cpus = _cpus(demand)
            takes: list[tuple[_Key, float]] = [(key, cpus) for key in keys]
            for name, amount in job_class.concurrency_limits:
                if policy.concurrency_limit(name) < math.inf:
                    takes.append((_Key("concurrency", name), amount))
            if takes:
                yield (
                    index,
                    _Class(job_class.submitter, demand.left if demand.is_servable else 1, cpus, takes),
                )


def _cpus(demand: Demand) -> int:
    need = demand.fit(demand.flavors[0]).need
    return max(1, need.cpus) if need else 1


def _limits_on(policy: Policy, submitter: str) -> Iterator[_Key]:
    if policy.account(submitter).ceiling < math.inf:
        yield _Key("ceiling", submitter)
    if (group := policy.group_of(submitter)) and not policy.groups[group].regroup:
        yield from (_Key("group", name) for name in _with_ancestors(group) if not policy.groups[name].surplus)


def _with_ancestors(group: str) -> Iterator[str]:
    while group:
        yield group
        group = parent_of(group)


def _bounds(pool: Holdings, classes: Mapping[int, _Class], pool_cpus: float) -> dict[_Key, _Bound]:
    policy, by_group = pool.policy, Counter[str]()
    for submitter, holding in pool.claimed.items():
        by_group.update(dict.fromkeys(_with_ancestors(policy.group_of(submitter)), holding.all_cpus))
    quotas = share_tree.group_quotas(policy, pool_cpus)

    def bound(kind: str, name: str) -> _Bound:
        if kind == "ceiling":
            return _Bound(policy.account(name).ceiling, pool.claimed.get(name, Holding()).all_cpus)
        if kind == "group":
            return _Bound(math.floor(quotas[name] + 1e-6), by_group[name])
        return _Bound(policy.concurrency_limit(name), pool.accounting.limits_in_use.get(name, 0))

    return {key: bound(*key) for key in {key for each in classes.values() for key, _ in each.takes}}


def _pool_size(
    pool: Holdings, demands: Sequence[Demand], classes: Mapping[int, _Class], served: Mapping[int, int]
) -> float:
    """The largest that jobs could fill. A new pilot raises a dynamic quota only by a part of its size."""
    if not any(group.dynamic for group in pool.policy.groups.values()):
        return pool.pool_cpus
    ours = sum(each.all_cpus for each in pool.claimed.values()) - sum(
        e.all_cpus for e in pool.elsewhere.values()
    )
    others = ((i, each) for i, each in enumerate(demands) if i not in classes and each.is_servable)
    asked = sum(min(each.left, served.get(i, each.left)) * _cpus(each) for i, each in others)
    without_limits = pool.accounting.other_cpus + ours + asked
    size = max(pool.pool_cpus, without_limits + sum(each.jobs * each.cpus for each in classes.values()))
    for _ in range(MOST_ROUNDS):
        room, allowed = {key: most - used for key, (most, used) in _bounds(pool, classes, size).items()}, 0
        for each in classes.values():
            allowed += _take(each, each.jobs, room) * each.cpus
        if (smaller := max(pool.pool_cpus, without_limits + allowed)) >= size:
            return size
        size = smaller
    return size


def _share(pool: Holdings, classes: Mapping[int, _Class], room: dict[_Key, float]) -> dict[int, int]:
    """How many jobs of each class may start. It takes them from the room."""
    sharing: dict[_Key, dict[int, float]] = defaultdict(dict)
    for index, each in classes.items():
        for key, amount in each.takes:
            sharing[key][index] = amount
    fair = {index: float(each.jobs) for index, each in classes.items()}
    # The narrowest first, so that what a class cannot take is shared among the others.
    for key, amounts in sorted(sharing.items(), key=lambda item: len(item[1])):
        asked = {index: fair[index] * amount for index, amount in amounts.items()}
        if sum(asked.values()) > room[key]:
            for index, part in _parts(pool, key, classes, asked, max(0, room[key])):
                fair[index] = part / amounts[index]
    jobs = {index: _take(classes[index], math.floor(share + 1e-6), room) for index, share in fair.items()}
    # What rounding and other limits have left: first one job for each class, and then as many as fit.
    order = sorted(fair, key=lambda index: jobs[index] - fair[index])
    for most in (1, math.inf):
        for index in order:
            jobs[index] += _take(classes[index], int(min(most, classes[index].jobs - jobs[index])), room)
    return jobs


def _parts(
    pool: Holdings, key: _Key, classes: Mapping[int, _Class], wanted: Mapping[int, float], room: float
) -> Iterator[tuple[int, float]]:
    """Divides the room of one limit among the submitters, and then equally among each one's classes."""
    own: dict[str, dict[int, float]] = defaultdict(dict)
    for index, amount in wanted.items():
        own[classes[index].submitter][index] = amount
    # It is not known who holds a concurrency limit.
    held = {
        name: 0 if key.kind == "concurrency" else pool.claimed.get(name, Holding()).all_cpus for name in own
    }
    bounds = {name: Bounds(held[name], held[name] + sum(own[name].values())) for name in own}
    tree = share_tree.build(pool.policy, own, pool.pool_cpus + room, gpus=False)
    for name, share in share_tree.divide(tree, sum(held.values()) + room, bounds).items():
        left = share - held[name]
        for count, (index, asked) in enumerate(sorted(own[name].items(), key=lambda item: item[1])):
            part = min(asked, left / (len(own[name]) - count))
            left -= part
            yield index, part


def _fitting(key: _Key, amount: float, room: Mapping[_Key, float]) -> int:
    """The negotiator lets the last job exceed a group's quota."""
    jobs = min(max(0, room[key]) / amount, 1e18)
    return math.ceil(jobs) if key.kind == "group" else math.floor(jobs + 1e-6)


def _take(job_class: _Class, most: int, room: dict[_Key, float]) -> int:
    jobs = min(most, *(_fitting(key, amount, room) for key, amount in job_class.takes))
    for key, amount in job_class.takes:
        room[key] -= jobs * amount
    return jobs


def _why(pool: Holdings, key: _Key, bound: _Bound) -> Why:
    most, used = bound
    if key.kind == "concurrency":
        return Why(Reason.CONCURRENCY_LIMIT, f"the limit {key.name} is {most:g}, and {used:g} are in use")
    if key.kind == "ceiling":
        return Why(Reason.FAIR_SHARE, f"{key.name} holds {used:g} CPUs, and has a ceiling of {most:g}")
    group = pool.policy.groups[key.name]
    part = f" (a dynamic quota of {group.quota:g})" if group.dynamic else ""
    detail = f"group {group.name} holds {used:g} CPUs, may hold {most:g}{part}, and takes no surplus"
    return Why(Reason.FAIR_SHARE, detail)
