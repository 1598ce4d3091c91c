"""A pilot that runs as a user needs that user's account, no namesakes, and room in `per_user`."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.model import Resource
from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why

_UNITS = ("pilots", "CPUs", "MiB of memory", "GPUs")


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    flavor = wanted.group.flavor_id
    if not (settings := situation.settings.policy(flavor).flavor).as_user:
        return
    if cause := situation.namesakes.cause:
        yield Limit(Scope.of(flavor), 0, Why(Reason.USER_NOT_ALLOWED, cause), everywhere=True)
    by_user = defaultdict(set)
    for request in wanted.requests:
        if user := request.made_for.user:
            by_user[user].add(request.number)
            if not request.loads[0].fit.account:
                yield Limit(Scope.of(flavor), 0, Why(Reason.NAME_SERVICE, user), {request.number})
    used = _usage(situation, wanted)
    for resource, total in zip(Resource, settings.per_user.totals, strict=True):
        for user, numbers in by_user.items() if total is not None else ():
            why = Why(Reason.QUOTA_PER_USER, f"each user may have {total} {_UNITS[resource]} of {flavor}")
            amount = (total or 0) - used[user, resource]
            yield Limit(Scope.of(flavor, user), amount, why, numbers, resource=resource)


def _usage(situation: Situation, wanted: Wanted) -> dict[tuple[str, int], int]:
    """Of the flavor, by user and `Resource`."""
    pilots, used = situation.evidence.pilots, defaultdict[tuple[str, int], int](int)
    for (group, made_for), members in pilots.by_subgroup.items():
        if made_for.user:
            number = sum(pilots.flavor_of(each.pilot) == wanted.group.flavor_id for each in members)
            for resource, cost in enumerate(group.shape.cost):
                used[made_for.user, resource] += number * cost
    return used
