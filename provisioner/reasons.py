"""Every reason why a job waits, with its kind, its meaning and its remedies.

A backend may give reasons of its own, so a reason is any string wherever it comes from a backend.
"""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """How much a reason should worry the operator."""

    COMING = "coming"  # a pilot is there or on its way
    PACED = "paced"  # the service waits on purpose, and continues by itself
    LIMITED = "limited"  # a quota or the backend's capacity is reached
    FAULT = "fault"  # something is broken
    UNSERVED = "unserved"  # no pilot would help the job as it is


class Reason(StrEnum):
    PILOT_ON_ITS_WAY = "pilot_on_its_way"
    PILOT_READY = "pilot_ready"
    PILOT_QUEUED = "pilot_queued"
    TRIAL = "trial"
    FIRST_BURST = "first_burst"
    RAMP = "ramp"
    SHORT_JOBS = "short_jobs"
    MIN_JOB_WAIT = "min_job_wait"
    NOT_EVALUATED = "not_evaluated"
    DEFERRED = "deferred"
    COOL_DOWN = "cool_down"
    RUNNING_LIMIT = "running_limit"
    MATCH_LIMIT = "match_limit"
    FAIR_SHARE = "fair_share"
    CONCURRENCY_LIMIT = "concurrency_limit"
    QUOTA_PILOTS = "quota.pilots"
    QUOTA_CPUS = "quota.cpus"
    QUOTA_MEMORY = "quota.memory"
    QUOTA_GPUS = "quota.gpus"
    QUOTA_PILOTS_PER_GROUP = "quota.pilots_per_group"
    QUOTA_PER_USER = "quota.per_user"
    BUDGET = "budget"
    RESOURCE_QUOTA = "resource_quota"
    NO_CAPACITY = "no_capacity"
    PAUSED = "paused"
    REJECTED = "rejected"
    REFUSED = "refused"
    BILLING = "billing"
    LAUNCH_FAILED = "launch_failed"
    BACKEND_UNREAD = "backend_unread"
    COLLECTOR_UNREAD = "collector_unread"
    SCHEDD_UNREAD = "schedd_unread"
    NO_FLAVOR = "no_flavor"
    PILOTS_FAILING = "pilots_failing"
    PILOTS_UNCLAIMED = "pilots_unclaimed"
    PILOTS_OVERRUN = "pilots_overrun"
    NO_MATCH = "no_match"
    TOO_LARGE = "too_large"
    TOO_LONG = "too_long"
    OTHER_KIND = "other_kind"
    UNSIZABLE = "unsizable"
    FILTERED = "filtered"
    SET_ASIDE = "set_aside"
    NOT_FLOCKING = "not_flocking"
    SCHEDD_SATURATED = "schedd_saturated"
    SCHEDD_POLICY = "schedd_policy"
    DEFERRAL_MISSED = "deferral_missed"
    IMAGE_NOT_ALLOWED = "image_not_allowed"
    IMAGE_FAILING = "image_failing"
    USER_NOT_ALLOWED = "user_not_allowed"
    NAME_SERVICE = "name_service"


class Why(NamedTuple):
    reason: str  # a `Reason`, or a backend's own
    detail: str = ""


class Wording(NamedTuple):
    kind: Kind
    meaning: str
    owner: str = ""  # what the job's owner can do
    operator: str = ""  # what the operator can do


def _quota(what: str, key: str) -> Wording:
    meaning = f"The quota of {what} is used up, or is kept for jobs that have a smaller share of it."
    return Wording(Kind.LIMITED, meaning, operator=f"Raise `quota.{key}`.")


_CHECK = "Run `provisioner check`."
_ANALYZE = "`condor_q -better-analyze`: a concurrency limit or a group quota may apply."

WORDING: dict[str, Wording] = {
    Reason.PILOT_ON_ITS_WAY: Wording(Kind.COMING, "A pilot that fits the job is queued or starting."),
    Reason.PILOT_READY: Wording(
        Kind.COMING,
        "A running pilot has room for the job. The job waits for the negotiator.",
        owner=f"If this lasts, run {_ANALYZE}",
    ),
    Reason.TRIAL: Wording(
        Kind.PACED,
        "The job needs a machine attribute that no pilot has advertised yet. A trial pilot will check it.",
        operator="Declare the attribute in `pilot.attributes`.",
    ),
    Reason.FIRST_BURST: Wording(
        Kind.PACED,
        "No pilot of the flavor has run a job yet, so only a few are started.",
        operator="Raise `scaling.first_burst`.",
    ),
    Reason.RAMP: Wording(
        Kind.PACED,
        "More pilots are started when those on their way get jobs.",
        operator="Raise `scaling.first_burst`.",
    ),
    Reason.SHORT_JOBS: Wording(
        Kind.PACED,
        "The jobs are short. The current pilots will finish them soon.",
        operator="Lower `scaling.work_per_pilot`.",
    ),
    Reason.MIN_JOB_WAIT: Wording(
        Kind.PACED, "The backend serves only jobs that have waited longer.", operator="Lower `min_job_wait`."
    ),
    Reason.NOT_EVALUATED: Wording(
        Kind.PACED,
        "There are very many job classes, and the service has not evaluated this one yet.",
        operator="If this lasts, narrow `job_filter` or give the service more CPU.",
    ),
    Reason.DEFERRED: Wording(
        Kind.PACED, "The job has asked to start later. A pilot is started in time for that."
    ),
    Reason.COOL_DOWN: Wording(Kind.PACED, "The job's last try failed, and the schedd waits before the next."),
    Reason.RUNNING_LIMIT: Wording(
        Kind.LIMITED,
        "The schedd limits the running jobs of the job's user or project.",
        owner="Ask the access point's administrator for a higher limit.",
        operator="See MaxJobsRunning in `condor_qusers -long`, on the access point.",
    ),
    Reason.MATCH_LIMIT: Wording(
        Kind.LIMITED,
        "The schedd asks for only a few matches in each negotiation cycle. Pilots are started at that rate.",
        owner="If jobs that get no pilot are ahead in the queue, hold them or lower their priority.",
        operator="Set MAX_CONCURRENT_UPLOADS_PER_USER = 0 on the schedd, or give the flavor large `shapes`.",
    ),
    Reason.FAIR_SHARE: Wording(
        Kind.LIMITED,
        "The submitter has their share of a full quota, or has reached a ceiling or their group's quota.",
        owner="Wait until some of your jobs end, or ask the pool's administrator for a larger share.",
        operator="See `condor_userprio -allusers -quotas`. Raise the limit that the detail names.",
    ),
    Reason.CONCURRENCY_LIMIT: Wording(
        Kind.LIMITED,
        "A concurrency limit that the job names lets no more jobs start.",
        owner="Wait until other jobs with that limit end.",
        operator="Raise the negotiator's NAME_LIMIT setting.",
    ),
    Reason.QUOTA_PILOTS: _quota("pilots", "pilots"),
    Reason.QUOTA_CPUS: _quota("CPUs", "cpus"),
    Reason.QUOTA_MEMORY: _quota("memory", "memory"),
    Reason.QUOTA_GPUS: _quota("GPUs", "gpus"),
    Reason.QUOTA_PILOTS_PER_GROUP: Wording(
        Kind.LIMITED,
        "The flavor has as many pilots of this size as it may have.",
        operator="Raise `quota.pilots_per_group`.",
    ),
    Reason.QUOTA_PER_USER: Wording(
        Kind.LIMITED,
        "The job's user has all that one user may have of the flavor.",
        owner="Wait until some of your jobs end, or request less.",
        operator="Raise the flavor's `per_user`.",
    ),
    Reason.BUDGET: Wording(
        Kind.LIMITED,
        "The backend's budget cannot pay for another pilot.",
        owner="Wait until pilots end, or until the budget's next period. A smaller request costs less.",
        operator="Raise `budget`. A pilot with a shorter `lifetime` or `retirement` reserves less.",
    ),
    Reason.PILOT_QUEUED: Wording(
        Kind.LIMITED,
        "Pilots for the job have been queued for longer than `spill_after`. The backend is full, or has no"
        " node for them.",
        owner="If the backend is full, wait or request less. If no node could take it, tell the operator.",
        operator="Read the detail. Add a node that can hold the pilot, or a backend to spill over to.",
    ),
    Reason.RESOURCE_QUOTA: Wording(
        Kind.LIMITED, "The namespace's ResourceQuota is full.", operator="Ask the cluster's owner for more."
    ),
    Reason.NO_CAPACITY: Wording(
        Kind.LIMITED, "The backend is full or busy.", operator="Add a backend to spill over to."
    ),
    Reason.PAUSED: Wording(
        Kind.LIMITED,
        "The operator has paused the backend or the flavor, or is draining it.",
        operator="Remove `paused = true` or `drain = true`.",
    ),
    Reason.REJECTED: Wording(Kind.FAULT, "The backend refuses our launches.", operator=_CHECK),
    Reason.REFUSED: Wording(
        Kind.FAULT,
        "A backend refused a launch, and gave no reason of its own.",
        operator="Read the detail, and that backend's manual.",
    ),
    Reason.BILLING: Wording(
        Kind.FAULT,
        "The cloud account has no billing details.",
        operator="Add them to the account.",
    ),
    Reason.LAUNCH_FAILED: Wording(Kind.FAULT, "Launches get an error or no answer.", operator=_CHECK),
    Reason.BACKEND_UNREAD: Wording(
        Kind.FAULT, "The backend cannot be read, so it gets no launches.", operator=_CHECK
    ),
    Reason.COLLECTOR_UNREAD: Wording(
        Kind.FAULT,
        "No collector answers, so new pilots could not join the pool. Only one probe is started at a time.",
        operator=_CHECK,
    ),
    Reason.SCHEDD_UNREAD: Wording(
        Kind.FAULT, "The schedd cannot be read. These are the jobs that it had last.", operator=_CHECK
    ),
    Reason.NO_FLAVOR: Wording(Kind.FAULT, "No backend offers any flavor.", operator=_CHECK),
    Reason.PILOTS_FAILING: Wording(
        Kind.FAULT,
        "Pilots keep failing, so only one probe pilot is started from time to time.",
        operator="Read a failed one with `provisioner explain --pilot NAME`.",
    ),
    Reason.PILOTS_UNCLAIMED: Wording(
        Kind.FAULT,
        "The job does not start on pilots that fit it, so only a probe is started from time to time.",
        owner=f"Run {_ANALYZE}",
        operator="Check that the negotiator runs, and that the schedd can reach pilots through CCB.",
    ),
    Reason.PILOTS_OVERRUN: Wording(
        Kind.FAULT,
        "Such jobs use up their pilots' memory or disk, so only a probe is started from time to time.",
        owner="Raise RequestMemory or RequestDisk with `condor_qedit`.",
        operator="Read a failed one with `provisioner explain --pilot NAME`, and tell the job's owner.",
    ),
    Reason.NO_MATCH: Wording(
        Kind.UNSERVED,
        "The job's Requirements, or the pilot's, are not met.",
        owner="Change or drop the clause that is named.",
        operator="Add a flavor that meets it. If pilots do meet it, say so in `pilot.attributes`.",
    ),
    Reason.TOO_LARGE: Wording(
        Kind.UNSERVED,
        "The job is larger than the largest pilot.",
        owner="Request less.",
        operator="Raise the flavor's `max`.",
    ),
    Reason.TOO_LONG: Wording(
        Kind.UNSERVED,
        "The job declares a longer run than a pilot lives.",
        owner="Declare a shorter duration.",
        operator="Raise `pilot.lifetime` or `pilot.retirement`.",
    ),
    Reason.OTHER_KIND: Wording(
        Kind.UNSERVED,
        "GPU jobs need a GPU flavor, and other jobs a flavor without GPUs.",
        owner="Check `request_gpus`.",
        operator="Add a flavor of the job's kind.",
    ),
    Reason.UNSIZABLE: Wording(
        Kind.UNSERVED, "A request is not a number of zero or more.", owner="Correct it with `condor_qedit`."
    ),
    Reason.FILTERED: Wording(
        Kind.UNSERVED,
        "A job filter excludes the job.",
        owner="Set the attribute that the filter asks for.",
        operator="Widen `job_filter`.",
    ),
    Reason.SET_ASIDE: Wording(
        Kind.UNSERVED,
        "The job's expressions take too long to evaluate.",
        owner="Simplify its Requirements and requests.",
    ),
    Reason.NOT_FLOCKING: Wording(Kind.UNSERVED, "The schedd does not offer the job to this pool at present."),
    Reason.SCHEDD_SATURATED: Wording(
        Kind.UNSERVED,
        "The schedd will start no more jobs, even if more pilots come.",
        owner="Use another access point.",
        operator="Check its MAX_JOBS_RUNNING and CURB_MATCHMAKING.",
    ),
    Reason.SCHEDD_POLICY: Wording(
        Kind.UNSERVED,
        "The schedd's START_VANILLA_UNIVERSE does not let the job start.",
        owner="See `condor_config_val -schedd START_VANILLA_UNIVERSE`.",
        operator="If it asks for a slot attribute that pilots should have, add that to `pilot.attributes`.",
    ),
    Reason.DEFERRAL_MISSED: Wording(
        Kind.UNSERVED,
        "The time in which the job had to start has passed, so HTCondor no longer matches it.",
        owner="Change DeferralTime or DeferralWindow with `condor_qedit`. A cron job gets a new time itself.",
    ),
    Reason.IMAGE_NOT_ALLOWED: Wording(
        Kind.UNSERVED,
        "The job's container image is not one that pilots may run in.",
        owner="Name an allowed image, or ask the pool's administrator to allow this one.",
        operator="Add a pattern to `pilot.job_images` if you trust its authors with the pilots' token.",
    ),
    Reason.IMAGE_FAILING: Wording(
        Kind.UNSERVED,
        "The job's container image cannot be pulled or run. A probe pilot tries again from time to time.",
        owner="Check the image's name and tag, and that the pool may pull it.",
        operator="For a private registry, add its pull secret to the backend.",
    ),
    Reason.USER_NOT_ALLOWED: Wording(
        Kind.UNSERVED,
        "The job needs a pilot that runs as its user, and none may be started for this user.",
        owner="Submit from another access point, or let the job transfer its files.",
        operator="Check the table `[users]`. The detail names the cause.",
    ),
    Reason.NAME_SERVICE: Wording(
        Kind.FAULT,
        "The job needs a pilot that runs as its user, and that user's account has not been read yet.",
        operator="If this lasts, run `provisioner check`, and `id USER` on the service's host.",
    ),
}

# When every flavor says no to a job, the reason of the flavor that came closest to a match is shown.
CLOSEST_FIRST: tuple[str, ...] = (
    Reason.UNSIZABLE,
    Reason.USER_NOT_ALLOWED,
    Reason.IMAGE_NOT_ALLOWED,
    Reason.NO_MATCH,
    Reason.TOO_LONG,
    Reason.TOO_LARGE,
    Reason.FILTERED,
    Reason.OTHER_KIND,
    Reason.TRIAL,
    "",
)

# Why a pilot is asked to drain, by `DrainReason`.
DRAIN_REASONS = {
    "operator": "the operator ran `provisioner drain`",
    "setting": "the backend or the flavor has `drain = true`",
    "outdated": "it was made from older settings",
    "fair_share": "a submitter who has less than their share needs its quota",
    "cordoned": "its node is cordoned",
    "budget": "its backend's budget is spent",
    "unneeded": "it is idle, and no job is likely to need it",
    "spare": "it is a spare, and a pilot for one image or user needs its place",
    "untrusted_schedd": "it runs as a user, and a schedd that is not trusted has the same UID_DOMAIN",
}

_BACKENDS_OWN = Wording(
    Kind.LIMITED,
    "The backend has reached a limit of its own.",
    operator="The detail names the limit. See the backend's page in the documentation.",
)


def wording_of(reason: str) -> Wording:
    return WORDING.get(reason, _BACKENDS_OWN)
