"""Looks up one job in a schedd, for `explain`. Runs in a worker."""

from provisioner.expressions import all_of
from provisioner.pool import ads
from provisioner.pool.classes import FACTORY
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Policy
from provisioner.pool.queue_reading import QueueQueries
from provisioner.pool.schedd import HELD, IDLE, Job, JobQuery, NotMaterialized, query

_RUNNING = (2, 6, 7)  # also while it transfers its output, or is suspended
_ABOUT_JOB = [
    *("JobStatus", "JobUniverse", "HoldReason", "LastRejMatchReason", "RemoteHost", "LastRemoteHost"),
    *("NumShadowStarts", "NumJobCompletions", "VacateReason", "LastShadowException", "User", "GlobalJobId"),
]


def find_job(
    schedd: Schedd, job_query: JobQuery, policy: Policy, cluster: int, proc: int
) -> Job | NotMaterialized | None:
    this = f"ClusterId == {cluster} && ProcId == {proc}"
    found = query(schedd, this, _ABOUT_JOB, "Default", 1)
    if not found:
        return _not_materialized(schedd, cluster, proc)
    ad, lines = found[0], ads.lines(found[0])
    status, universe, starts, completions = (
        int(ads.number(lines.get(name)))
        for name in ("jobstatus", "jobuniverse", "numshadowstarts", "numjobcompletions")
    )
    only = all_of(IDLE, job_query.job_filter, f"ClusterId is undefined || ProcId is undefined || ({this})")
    job_class = QueueQueries(schedd, job_query, policy).one_class(only)
    note = ads.string(ad, "HoldReason" if status == HELD else "LastRejMatchReason").strip()
    slot = ads.string(ad, "RemoteHost") or ads.string(ad, "LastRemoteHost")
    failed = max(0, starts - completions - (status in _RUNNING))
    why = ads.string(ad, "VacateReason")
    if why in ("", "Shadow Exception"):
        why = ads.string(ad, "LastShadowException") or why
    user, global_id = ads.string(ad, "User"), ads.string(ad, "GlobalJobId")
    return Job(
        status, universe, note, job_class, slot, failed, why.strip() if failed else "", user, global_id
    )


def _not_materialized(schedd: Schedd, cluster: int, proc: int) -> NotMaterialized | None:
    names = [f"JobMaterialize{name}" for name in ("NextProcId", "MaxIdle", "Limit", "Paused")]
    constraint = f"ClusterId == {cluster} && ProcId is undefined && {FACTORY} isnt undefined"
    projection = ["TotalSubmitProcs", *names, "JobMaterializePauseReason", "User"]
    for ad in query(schedd, constraint, projection, "IncludeClusterAd", 1):
        lines = ads.lines(ad)
        total, made, max_idle, limit, paused = (int(ads.number(lines.get(n.lower()))) for n in projection[:5])
        if made <= proc:
            why = (ads.string(ad, projection[5]).strip() or "no reason is given") if paused else ""
            most = limit if 0 < limit < total else None
            return NotMaterialized(made, total, why, max_idle or None, most, ads.string(ad, "User"))
    return None
