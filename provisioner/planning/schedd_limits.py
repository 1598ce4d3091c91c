"""Limits the demand of a queue to the jobs that its schedd will start."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from provisioner.config.settings import Settings
from provisioner.model import Place, Queue, Snapshot
from provisioner.planning import timing
from provisioner.planning.demand import Demand, demands_of, why_unserved
from provisioner.planning.evidence import Evidence
from provisioner.planning.results import Why

_WHOLE_SCHEDD = ""
_NOT_OFFERED = ("not_flocking", "schedd_policy")  # the schedd leaves such jobs out of a negotiation


def gather(snapshot: Snapshot, settings: Settings, evidence: Evidence) -> tuple[list[Demand], list[Demand]]:
    """The demand that earns pilots, and that of unread schedds, which only keeps queued ones."""
    read: list[Demand] = []
    unread: list[Demand] = []
    for queue, demands in demands_of(snapshot, settings):
        for demand in demands:
            if not demand.job_class.blocked:
                timing.apply(demand, snapshot, settings, evidence)
        if queue.ok:
            _apply_running_limits(queue, demands)
            _apply_match_limit(queue, demands, snapshot, settings, evidence)
        (read if queue.ok else unread).extend(demands)
    return read, unread


def _apply_running_limits(queue: Queue, demands: Sequence[Demand]) -> None:
    """Shares the jobs that may still start among the classes of each limit. Small ones are served whole."""
    room = {name: limit.room for name, limit in queue.running_limits.items()}
    if queue.headroom is not None:
        room[_WHOLE_SCHEDD] = queue.headroom
    limits = {
        demand: names
        for demand in sorted(demands, key=lambda demand: demand.left)
        if demand.is_servable
        and (names := [name for name in (*demand.job_class.running_limits, _WHOLE_SCHEDD) if name in room])
    }
    sharing = Counter(name for names in limits.values() for name in names)
    shares: Counter[Demand] = Counter()
    # The second round hands out what a class could not take because of another of its limits.
    for evenly in (True, False):
        for demand, names in limits.items():
            most = min(-(-room[name] // sharing[name]) if evenly else room[name] for name in names)
            share = min(demand.left - shares[demand], most)
            shares[demand] += share
            for name in names:
                room[name] -= share
                sharing[name] -= 1
    for demand, names in limits.items():
        if (name := min(names, key=room.__getitem__)) == _WHOLE_SCHEDD:
            demand.cap(shares[demand], None, Why("schedd_saturated", queue.schedd))
            continue
        limit = queue.running_limits[name]
        detail = f"{queue.schedd} runs at most {limit.most} jobs of {name}"
        demand.cap(shares[demand], demand.group, Why("running_limit", detail))


def _apply_match_limit(
    queue: Queue, demands: Sequence[Demand], snapshot: Snapshot, settings: Settings, evidence: Evidence
) -> None:
    """In each negotiation cycle, such a schedd asks for matches for only the first few jobs of a submitter.

    One match fills a pilot. So only the first jobs earn pilots: as many as will be matched soon after
    a pilot that is launched now has joined the pool.
    """
    if not (most := queue.match_limit):
        return
    by_submitter = defaultdict(list)
    for demand in demands:
        blocked = demand.job_class.blocked
        if demand.job_class.submitter and not (blocked and blocked[0] in _NOT_OFFERED):
            by_submitter[demand.job_class.submitter].append(demand)
    for submitter, some in by_submitter.items():
        if not (served := [demand for demand in some if demand.is_servable and demand.left]):
            continue
        cycles = max(_cycles(demand, snapshot, settings, evidence) for demand in served)
        detail = f"{queue.schedd} asks for {most} matches for {submitter} in a negotiation cycle"
        ahead, stuck, example = 0.0, 0, ""
        for stretch in _in_order(some):
            matches = {d: d.left / _jobs_per_pilot(d) for d in stretch if d.is_servable and d.left}
            total = sum(matches.values())
            part = min(1, max(0, (most - stuck) * cycles - ahead) / total) if total else 0
            behind = f", and {stuck} jobs that get no pilot are ahead, such as {example}" if stuck else ""
            for demand, wanted in matches.items():
                jobs = math.ceil(wanted * part) * _jobs_per_pilot(demand)
                demand.cap(jobs, demand.group, Why("match_limit", detail + behind))
            ahead += total
            for demand in stretch:
                if jobs := _stuck(demand):
                    stuck, example = stuck + jobs, example or demand.job_class.first_job


def _cycles(demand: Demand, snapshot: Snapshot, settings: Settings, evidence: Evidence) -> float:
    """The negotiation cycles whose matches need a pilot now."""
    assert demand.group
    period = snapshot.pool.period
    on_its_way = (settings.service.poll_interval + evidence.start_up(demand.group)) / period
    # Pilots may all join at once. The last must have its match a cycle before it would leave.
    stays = demand.options[0].policy.idle_timeout(snapshot.pool.negotiation_period) / period - 1
    # Jobs that have started since the queue was read still count as idle, against their pilots.
    since_read = max(0, snapshot.now - demand.read_at) // period
    return max(1, min(on_its_way + 1, stays)) + since_read


def _jobs_per_pilot(demand: Demand) -> int:
    option = demand.options[0]
    return max(1, option.group.shape.copies_of(option.fit.need)) if option.fit.need else 1


def _stuck(demand: Demand) -> int:
    """Jobs that the schedd asks a match for in every cycle, and that get none from us."""
    job_class = demand.job_class
    if job_class.blocked:
        return 0 if job_class.blocked[0] == "not_evaluated" else job_class.count
    if not demand.is_servable:
        refused = why_unserved(job_class.fits).reason in _NOT_OFFERED
        return 0 if refused else job_class.count
    return sum(jobs for jobs, _, why in demand.barred if why.reason in ("deferred", "deferral_missed"))


def _in_order(demands: Sequence[Demand]) -> Iterator[list[Demand]]:
    """Stretches of a submitter's queue, the first first. Within one, the jobs of its classes are mixed."""
    places = {demand: demand.job_class.places for demand in demands if demand.job_class.places}
    if len(places) < len(demands):
        yield list(demands)
        return
    stretch: list[Demand] = []
    end: Place = ()
    for demand, (first, last) in sorted(places.items(), key=lambda item: item[1]):
        if stretch and first > end:
            yield stretch
            stretch = []
        stretch.append(demand)
        end = max(end, last)
    yield stretch
