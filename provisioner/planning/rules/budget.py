"""A pilot starts only if its backend's budget can pay for the longest life of it, and of all the others."""

import math
from collections.abc import Iterator

from provisioner.planning import budgets
from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.usage import HOUR

_PARTS = 10**9  # limits count in whole numbers


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    group, backend = wanted.group, wanted.group.backend
    if not (balance := situation.budgets.get(backend)):
        return
    if balance.spent is None:
        why = Why(Reason.BUDGET, f"backend {backend} has a budget, and the ledger has not been read")
        yield Limit(Scope(backend), 0, why, everywhere=True)
        return
    policy, per = situation.settings.policy(group.flavor_id), balance.budget.per
    per_hour = policy.price.per_hour(group.shape)
    stay = budgets.within_periods(budgets.longest_stay(policy), balance.budget, balance.period, situation.now)
    hours = [seconds / HOUR for seconds in stay]
    for name, limit in balance.budget.limits.items():
        about = f"the budget of backend {backend} ({name} = {limit:.10g} per {per})"
        unspent = limit - getattr(balance.spent, name), limit
        reserved = getattr(balance.reserved, name), getattr(balance.reserved_later, name)
        for period in range(2):  # this one, and any later one
            need, whole_need = (getattr(per_hour, name) * hours[each] for each in (period, 1))
            if name in balance.used_up:
                detail = f"{about} is spent"
            elif need > unspent[period]:
                detail = f"what is left of {about} cannot pay for a pilot, which may use {whole_need:.3g}"
            else:
                detail = f"what is left of {about} is reserved for the pilots that exist"
            amount = math.floor((unspent[period] - reserved[period]) * _PARTS)
            why = Why(Reason.BUDGET, detail)
            yield Limit(Scope(backend, name=(name, period)), amount, why, each=math.ceil(need * _PARTS))
