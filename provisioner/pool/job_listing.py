"""Counts the jobs of a user or a cluster in one schedd, which groups them itself. Runs in a worker."""

from typing import NamedTuple

from provisioner.expressions import all_of, literal, references
from provisioner.model import JobClass
from provisioner.pool import ads
from provisioner.pool.classes import first_and_last, job_id
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Policy
from provisioner.pool.queue_reading import QueueQueries
from provisioner.pool.schedd import HELD, IDLE, SLOTLESS_UNIVERSES, JobQuery, one_of_jobs, query

MOST_GROUPS = 1000  # in one reply
MOST_USERS = 5  # namesakes in one schedd, whose idle jobs are read


class Selection(NamedTuple):
    """What is None selects all."""

    user: str | None = None  # a `User`, or only the part before its @
    cluster: int | None = None
    proc: int | None = None

    @property
    def constraint(self) -> str:
        """The schedd also applies it to the grouped ads, which lack these attributes."""
        tests = {"ClusterId": self.cluster, "ProcId": self.proc}
        parts = [f"{name} is undefined || {name} == {n}" for name, n in tests.items() if n is not None]
        if self.user is not None:
            name, at, _ = self.user.partition("@")
            same_domain = f"User == {literal(self.user)}" if at else None  # `==` ignores case
            same = all_of(same_domain, f"splitUserName(User)[0] =?= {literal(name)}")
            parts.append(f"User is undefined || {same}")
        return all_of(*parts)


class Alike(NamedTuple):
    """Jobs that ask for no pilot, in one state."""

    user: str
    status: int
    universe: int
    jobs: int
    first_job: str
    hold_reason: str = ""  # of the first; the others have the same code


class QueuePart(NamedTuple):
    classes: tuple[tuple[str, JobClass], ...]  # the idle jobs that ask for a pilot, each with its user
    others: tuple[Alike, ...]
    is_complete: bool


def list_jobs(schedd: Schedd, job_query: JobQuery, policy: Policy, selection: Selection) -> QueuePart | None:
    """None if it has no such job. That costs one query."""
    if not (groups := _grouped(schedd, selection.constraint)):
        return None
    idle = [each for each in groups if each.status == 1 and each.universe not in SLOTLESS_UNIVERSES]
    others, users = [each for each in groups if each not in idle], sorted({each.user for each in idle})
    if idle and (job_filter := job_query.job_filter):
        excluded = all_of(selection.constraint, IDLE, f"{all_of(job_filter)} =!= true")
        others += _grouped(schedd, excluded, *(name for _, name in references(job_filter)))
    queries, classes = QueueQueries(schedd, job_query, policy), []
    is_complete = len(groups) < MOST_GROUPS and len(users) <= MOST_USERS
    for user in users[:MOST_USERS]:
        constraint = all_of(selection._replace(user=user).constraint, IDLE, job_query.job_filter)
        found, has_all = queries.some_classes(constraint, MOST_GROUPS)
        classes += [(user, each) for each in found]
        is_complete &= has_all
    return QueuePart(tuple(classes), _with_hold_reasons(schedd, others), is_complete)


def _grouped(schedd: Schedd, constraint: str, *more: str) -> list[Alike]:
    names = ["User", "JobStatus", "JobUniverse", "HoldReasonCode", "HoldReasonSubCode", *more]
    found = []
    for ad in query(schedd, constraint, list({n.lower(): n for n in names}.values()), "GroupBy", MOST_GROUPS):
        lines = ads.lines(ad)
        status, universe, jobs = (
            int(ads.number(lines.get(n))) for n in ("jobstatus", "jobuniverse", "jobcount")
        )
        found.append(Alike(ads.string(ad, "User"), status, universe, jobs, first_and_last(lines)[0]))
    return found


def _with_hold_reasons(schedd: Schedd, groups: list[Alike]) -> tuple[Alike, ...]:
    """A reason often names its job's own files, so grouping by it would give a group for each job."""
    reasons = {}
    if firsts := [job_id(each.first_job) for each in groups if each.status == HELD]:
        constraint = all_of(
            f"JobStatus == {HELD}", one_of_jobs(f"{cluster}.{proc}" for cluster, proc in firsts)
        )
        for ad in query(schedd, constraint, ["ClusterId", "ProcId", "HoldReason"], "Default"):
            reasons[f"{ad['ClusterId']}.{ad['ProcId']}"] = ads.string(ad, "HoldReason").strip()[:1000]
    return tuple(each._replace(hold_reason=reasons.get(each.first_job, "")) for each in groups)
