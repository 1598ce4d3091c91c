"""Limits the demand of a queue to the jobs that its schedd will start."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from provisioner.model import Place, Queue
from provisioner.planning.demand import Demand
from provisioner.planning.situation import Situation
from provisioner.planning.waiting import why_unserved
from provisioner.reasons import Reason, Why

_WHOLE_SCHEDD = ""
_NOT_OFFERED = (Reason.NOT_FLOCKING, Reason.SCHEDD_POLICY)  # the schedd leaves such jobs out of negotiation
_NOT_DUE = (Reason.DEFERRED, Reason.DEFERRAL_MISSED)


def apply(situation: Situation, queue: Queue, demands: Sequence[Demand]) -> list[Demand]:
    limited = dict(enumerate(demands))
    limited |= _running_limits(queue, limited)
    if queue.match_limit:
        by_submitter: dict[str, dict[int, Demand]] = defaultdict(dict)
        for index, demand in limited.items():
            blocked = demand.job_class.blocked
            if demand.job_class.submitter and not (blocked and blocked.reason in _NOT_OFFERED):
                by_submitter[demand.job_class.submitter][index] = demand
        for submitter, some in by_submitter.items():
            detail = f"{queue.schedd} asks for {queue.match_limit} matches for {submitter}"
            limited |= _match_limit(situation, queue.match_limit, f"{detail} in a negotiation cycle", some)
    return list(limited.values())


def _running_limits(queue: Queue, demands: Mapping[int, Demand]) -> Iterator[tuple[int, Demand]]:
    """Shares the jobs that may still start among the classes of each limit. Small ones are served whole."""
    room = {name: limit.room for name, limit in queue.running_limits.items()}
    if queue.headroom is not None:
        room[_WHOLE_SCHEDD] = queue.headroom
    limits = {
        index: names
        for index, demand in sorted(demands.items(), key=lambda item: item[1].left)
        if (names := [name for name in (*demand.job_class.running_limits, _WHOLE_SCHEDD) if name in room])
        and demand.is_servable
    }
    sharing = Counter(name for names in limits.values() for name in names)
    shares: Counter[int] = Counter()
    # The second round hands out what a class could not take because of another of its limits.
    for evenly in (True, False):
        for index, names in limits.items():
            most = min(math.ceil(room[name] / sharing[name]) if evenly else room[name] for name in names)
            share = min(demands[index].left - shares[index], most)
            shares[index] += share
            for name in names:
                room[name] -= share
                sharing[name] -= 1
    for index, names in limits.items():
        demand = demands[index]
        if (name := min(names, key=room.__getitem__)) == _WHOLE_SCHEDD:
            yield index, demand.capped(shares[index], None, Why(Reason.SCHEDD_SATURATED, queue.schedd))
        else:
            detail = f"{queue.schedd} runs at most {queue.running_limits[name].most} jobs of {name}"
            yield index, demand.capped(shares[index], demand.first_group, Why(Reason.RUNNING_LIMIT, detail))


def _match_limit(
    situation: Situation, most: int, detail: str, demands: Mapping[int, Demand]
) -> Iterator[tuple[int, Demand]]:
    """In each negotiation cycle, the schedd asks for matches for only the first few jobs of a submitter.

    One match fills a pilot. So only the first jobs get pilots: as many as will be matched soon after
    a pilot that is launched now has joined the pool.
    """
    served = {index: demand for index, demand in demands.items() if demand.is_servable and demand.left}
    cycles = max((_cycles(situation, demand) for demand in served.values()), default=0)
    ahead, unserved, example = 0.0, 0, ""
    for stretch in _in_order(demands):
        matches = {i: served[i].left / _jobs_per_pilot(served[i]) for i in stretch if i in served}
        total = sum(matches.values())
        part = min(1, max(0, (most - unserved) * cycles - ahead) / total) if total else 0
        behind = f", and {unserved} jobs that get no pilot are ahead, such as {example}" if unserved else ""
        for index, wanted in matches.items():
            demand = demands[index]
            jobs = math.ceil(wanted * part) * _jobs_per_pilot(demand)
            yield index, demand.capped(jobs, demand.first_group, Why(Reason.MATCH_LIMIT, detail + behind))
        ahead += total
        for index in stretch:
            if jobs := _never_matched(demands[index]):
                unserved, example = unserved + jobs, example or demands[index].job_class.first_job


def _cycles(situation: Situation, demand: Demand) -> float:
    """The negotiation cycles whose matches need a pilot now."""
    period, flavor = situation.snapshot.pool.period, demand.flavors[0]
    start_up = situation.evidence.run_times.of(demand.group(flavor)).start_up
    on_its_way = (situation.settings.service.poll_interval + start_up) / period
    # Pilots may all join at once. The last must have its match a cycle before it would leave.
    stays = situation.idle_timeout(flavor) / period - 1
    # Jobs that have started since the queue was read still count as idle, against their pilots.
    since_read = max(0, situation.now - demand.read_at) // period
    return max(1, min(on_its_way + 1, stays)) + since_read


def _jobs_per_pilot(demand: Demand) -> int:
    fit = demand.fit(demand.flavors[0])
    assert fit.shape and fit.need
    return max(1, fit.shape.copies_of(fit.need))


def _never_matched(demand: Demand) -> int:
    """Jobs that the schedd asks a match for in every cycle, and that get no pilot."""
    job_class = demand.job_class
    if job_class.blocked:
        return 0 if job_class.blocked.reason == Reason.NOT_EVALUATED else job_class.count
    if not demand.is_servable:
        return 0 if why_unserved(job_class.fits).reason in _NOT_OFFERED else job_class.count
    return sum(jobs.number for jobs in demand.ineligible if jobs.why.reason in _NOT_DUE)


def _in_order(demands: Mapping[int, Demand]) -> Iterator[list[int]]:
    """Stretches of a submitter's queue, from its head. Within one, the jobs of its classes are mixed."""
    places = {index: each.job_class.places for index, each in demands.items() if each.job_class.places}
    if len(places) < len(demands):
        yield list(demands)
        return
    stretch: list[int] = []
    end: Place = ()
    for index, (first, last) in sorted(places.items(), key=lambda item: item[1]):
        if stretch and first > end:
            yield stretch
            stretch = []
        stretch.append(index)
        end = max(end, last)
    yield stretch
