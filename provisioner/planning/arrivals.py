"""How many jobs are likely to be submitted for a pilot group before a new pilot could start.

Each plan passes the counts on to the next. A restart loses them, so idle pilots then leave sooner.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from provisioner.model import Subgroup
from provisioner.planning.demand import Demand
from provisioner.planning.results import Arrivals
from provisioner.planning.situation import Situation

PERIODS = 8  # that are remembered
LIKELY_IN = 3  # a number of jobs is likely if it arrived in so many of them. One large submission is not


def update(
    situation: Situation, demands: Iterable[Demand], before: Mapping[Subgroup, Arrivals]
) -> dict[Subgroup, Arrivals]:
    """A job may start before a cycle sees it. So arrivals are the starts plus the growth of the queue."""
    evidence, now = situation.evidence, situation.now
    idle: Counter[Subgroup] = Counter()
    for demand in demands:
        if first := demand.first_group:
            idle[Subgroup(first, demand.fit(demand.flavors[0]).made_for)] += demand.job_class.count
    found = {}
    # Between the jobs of a slow stream, a group has no pilot.
    recent = (pilots for pilots, last in before.items() if last.jobs or any(last.past))
    for pilots in dict.fromkeys((*evidence.pilots.by_subgroup, *recent)):
        period = evidence.run_times.of(pilots.group).start_up + situation.settings.service.poll_interval
        since, last_period, last_idle, jobs, past = before.get(pilots) or (now, period, 0, 0, ())
        # Periods end at their own times, so that the counts do not depend on how often cycles run.
        if periods := int((now - since) // last_period):
            past = (*past, max(0, jobs), *[0] * min(periods - 1, PERIODS))[-PERIODS:]
            since, jobs = since + periods * last_period, 0
        jobs += evidence.pilots.jobs_just_started.get(pilots, 0) + idle[pilots] - last_idle
        found[pilots] = Arrivals(since, period, idle[pilots], jobs, past)
    return found


def likely(arrivals: Arrivals) -> int:
    return sorted(arrivals.past)[-LIKELY_IN] if len(arrivals.past) >= LIKELY_IN else 0
