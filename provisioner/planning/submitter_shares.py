"""Each submitter's demand, holding and share in the whole pool, for the report."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from provisioner.accounting import Holding
from provisioner.planning import holdings, share_tree
from provisioner.planning.demand import Demand
from provisioner.planning.results import Plan
from provisioner.planning.share_tree import Bounds
from provisioner.planning.situation import Situation


class Standing(NamedTuple):
    """In CPUs, or in GPUs."""

    demand: int  # of the idle jobs that could start now, if they had a pilot
    held: int  # claims in the whole pool, and the pilots that were started for them and have no claim
    share: float  # of what all hold together, with the pilots that the plan grants


def demand(demands: Iterable[Demand]) -> dict[str, Holding]:
    """By submitter."""
    needs = ((each, each.fit(each.flavors[0]).need) for each in demands if each.left and each.is_servable)
    return dict(
        holdings.total(
            (each.job_class.submitter, Holding.of(need.cpus * each.left, need.gpus * each.left))
            for each, need in needs
            if need
        )
    )


def standings(situation: Situation, plan: Plan, *, gpus: bool) -> dict[str, Standing]:
    """Of all who have demand or hold something. What they hold outside of our pilots is not divided."""
    pool = situation.holdings

    def amounts(held: Mapping[str, Holding]) -> dict[str, int]:
        return {name: n for name, each in held.items() if name and (n := holdings.amount(each, gpus=gpus))}

    asked, held = amounts(plan.demand), amounts(pool.in_pool)
    if not (asked or held):
        return {}
    claimed, elsewhere = amounts(pool.claimed), amounts(pool.elsewhere)
    new = holdings.total((pool.started_for(p), holdings.of_group(p.group)) for p, *_ in plan.grants)
    granted, bounds = amounts(new), {}
    for name in asked | held | granted:
        most = max(held.get(name, 0) + granted.get(name, 0), claimed.get(name, 0) + asked.get(name, 0))
        bounds[name] = Bounds(elsewhere.get(name, 0), most)
    cpus = pool.pool_cpus + sum(each.all_cpus for each in new.values())
    tree = share_tree.build(pool.policy, bounds, cpus, gpus=gpus)
    shares = share_tree.divide(tree, sum(held.values()) + sum(granted.values()), bounds)
    return {name: Standing(asked.get(name, 0), held.get(name, 0), share) for name, share in shares.items()}
