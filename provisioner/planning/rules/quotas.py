"""The operator's quotas, and the ceilings that a backend reports. Every pilot that has not ended counts."""

from collections.abc import Iterator

from provisioner.config.backends import Quota
from provisioner.model import Group, Resource
from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.failures import FAILURES_TO_PAUSE

_REASONS = (Reason.QUOTA_PILOTS, Reason.QUOTA_CPUS, Reason.QUOTA_MEMORY, Reason.QUOTA_GPUS)


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    """The widest first."""
    group, flavor = wanted.group, wanted.group.flavor_id
    policy = situation.settings.policy(flavor)
    yield from _of_quota(situation, Scope(group.backend), policy.backend.quota, f"backend {group.backend}")
    for number, ceiling in enumerate(situation.snapshot.backends[group.backend].ceilings):
        scope = Scope(group.backend, ceiling.flavors, name=number)
        for resource, total in zip(Resource, ceiling.totals, strict=True):
            if total is not None and scope.covers(group):
                yield _limit(situation, scope, resource, total, Why(ceiling.reason, ceiling.detail))
    yield from _of_quota(situation, Scope.of(flavor), policy.flavor.quota, f"flavor {flavor}")
    for number, quota in enumerate((policy.backend.quota, policy.flavor.quota)):
        if (total := quota.pilots_per_group) is not None:
            why = Why(Reason.QUOTA_PILOTS_PER_GROUP, f"at most {total} pilots of one size")
            yield _limit(situation, Scope.of(group, number), Resource.PILOTS, total, why)


def _of_quota(situation: Situation, scope: Scope, quota: Quota, owner: str) -> Iterator[Limit]:
    for resource, total in zip(Resource, quota.totals, strict=True):
        if total is not None:
            unit = " MiB" if resource is Resource.MEMORY else ""
            why = Why(_REASONS[resource], f"{owner} may have {total}{unit}")
            yield _limit(situation, scope, resource, total, why)


def _limit(situation: Situation, scope: Scope, resource: Resource, total: int, why: Why) -> Limit:
    if scope.shape:
        used = len(situation.pilots_of(Group(scope.backend, min(scope.flavors), scope.shape)))
    else:
        used = sum(usage[resource] for flavor, usage in situation.usage.items() if scope.covers(flavor))
    return Limit(
        scope,
        total - used,
        _cause(situation, scope, resource, used, why),
        resource=resource,
        quota=total,
        withdraws=True,
        everywhere=True,
    )


def _cause(situation: Situation, scope: Scope, resource: Resource, used: int, why: Why) -> Why:
    """If pilots that cannot start hold the quota, a larger quota would not help."""
    stuck = {g: some for g, some in situation.stuck.items() if scope.covers(g) and g.shape.cost[resource]}
    if not stuck:
        return why
    held = sum(group.shape.cost[resource] * len(some) for group, some in stuck.items())
    newest = max((some[-1] for some in stuck.values()), key=lambda each: each.pilot.created)
    problem = f"pilot {newest.pilot.name}: {newest.problem}"
    if 2 * held >= used or sum(map(len, stuck.values())) >= FAILURES_TO_PAUSE:
        return Why(Reason.PILOTS_FAILING, f"{problem}; such pilots use up {why.reason}")
    return Why(why.reason, "; ".join(filter(None, (why.detail, f"a part is held by {problem}"))))
