"""The one vocabulary for why a job waits. Backends may add words of their own."""

from typing import NamedTuple


class Reason(NamedTuple):
    meaning: str
    owner: str = ""  # what the job's owner can do
    operator: str = ""


def _quota(what: str, key: str) -> Reason:
    return Reason(
        f"The quota of {what} is used up, or held for a group with a smaller share.",
        "",
        f"Raise `quota.{key}`.",
    )


REASONS = {
    "pilot_on_its_way": Reason("A pilot that fits the job is queued or starting."),
    "pilot_ready": Reason(
        "A live pilot has room for the job, which waits for the negotiator.",
        "If this lasts, run `condor_q -better-analyze`: a concurrency limit or a group quota may apply.",
    ),
    "pilot_queued": Reason(
        "A pilot that fits the job has waited for capacity for longer than `spill_after`.",
        "A smaller request may be placed sooner.",
        "Check that some node can hold the shape, or add a backend to spill over to.",
    ),
    "trial": Reason(
        "The match turns on an attribute that no pilot has shown, so a trial pilot finds out.",
        "",
        "Declare the attribute in `pilot.attributes`.",
    ),
    "first_burst": Reason(
        "No pilot of the flavor has run a job yet, so only a few are started.",
        "",
        "Raise `scaling.first_burst`.",
    ),
    "ramp": Reason(
        "More pilots are started as those on their way get jobs.", "", "Raise `scaling.first_burst`."
    ),
    "short_jobs": Reason(
        "The jobs are so short that the pilots there are will soon have run them.",
        "",
        "Lower `scaling.work_per_pilot`.",
    ),
    "quota.pilots": _quota("pilots", "pilots"),
    "quota.cpus": _quota("CPUs", "cpus"),
    "quota.memory": _quota("memory", "memory"),
    "quota.gpus": _quota("GPUs", "gpus"),
    "quota.pilots_per_group": Reason(
        "The group has all the pilots that it may.", "", "Raise `quota.pilots_per_group`."
    ),
    "resource_quota": Reason(
        "The namespace's ResourceQuota is full.", "", "Ask the cluster's owner for more."
    ),
    "no_capacity": Reason("The backend is full or busy.", "", "Add a backend to spill over to."),
    "rejected": Reason("The backend refuses our launches.", "", "Run `provisioner check`."),
    "launch_failed": Reason("Launches get an error or no answer.", "", "Run `provisioner check`."),
    "backend_unread": Reason(
        "The backend cannot be read, so it gets no launches.", "", "Run `provisioner check`."
    ),
    "paused": Reason("The operator has paused the backend or the flavor.", "", "Remove `paused = true`."),
    "min_job_wait": Reason(
        "The backend serves only jobs that have waited longer.", "", "Lower `min_job_wait`."
    ),
    "pilots_failing": Reason(
        "Pilots keep failing, so only a probe is started now and then.",
        "",
        "Read a failed one with `provisioner explain --pilot NAME`.",
    ),
    "pilots_unclaimed": Reason(
        "Pilots that fit the job left without getting it, so only a probe is started now and then.",
        "Run `condor_q -better-analyze`: a concurrency limit or a group quota may apply.",
        "Check that the negotiator runs, and that the schedd can reach pilots through CCB.",
    ),
    "pilots_overrun": Reason(
        "Pilots for such jobs keep running out of memory or disk, so only a probe is started now and then.",
        "Raise RequestMemory or RequestDisk with `condor_qedit`.",
        "Read a failed one with `provisioner explain --pilot NAME`, and tell the job's owner.",
    ),
    "no_match": Reason(
        "The job's Requirements, or the pilot's, are not met.",
        "Change or drop the clause that is named.",
        "Add a flavor that meets it. If pilots do meet it, say so in `pilot.attributes`.",
    ),
    "too_large": Reason(
        "The job is larger than the largest shape.", "Request less.", "Raise the flavor's `max`."
    ),
    "too_long": Reason(
        "The job declares a longer run than a pilot lives.",
        "Declare a shorter duration.",
        "Raise `pilot.lifetime` or `pilot.retirement`.",
    ),
    "other_kind": Reason(
        "GPU jobs need a GPU flavor, and other jobs a flavor without GPUs.",
        "Check `request_gpus`.",
        "Add a flavor of the job's kind.",
    ),
    "unsizable": Reason("A request is not a number of zero or more.", "Correct it with `condor_qedit`."),
    "filtered": Reason(
        "A job filter leaves the job out.",
        "Set the attribute that the filter asks for.",
        "Widen `job_filter`.",
    ),
    "no_flavor": Reason("No backend offers any flavor.", "", "Run `provisioner check`."),
    "set_aside": Reason(
        "The job's expressions take too long to evaluate.", "Simplify its Requirements and requests."
    ),
    "not_evaluated": Reason("There are so many job classes that this one has not had its turn yet."),
    "not_flocking": Reason("The schedd does not offer the job to this pool at present."),
    "schedd_saturated": Reason(
        "The schedd will start no more jobs, whatever is provisioned.",
        "Use another access point.",
        "Look at its MAX_JOBS_RUNNING and CURB_MATCHMAKING.",
    ),
    "schedd_policy": Reason(
        "The schedd's START_VANILLA_UNIVERSE does not let the job start.",
        "See `condor_config_val -schedd START_VANILLA_UNIVERSE`.",
        "If it asks for a slot attribute that pilots should have, add that to `pilot.attributes`.",
    ),
    "running_limit": Reason(
        "The schedd limits the running jobs of the job's user or project.",
        "Ask the access point's administrator for a higher limit.",
        "See MaxJobsRunning in `condor_qusers -long`, on the access point.",
    ),
    "match_limit": Reason(
        "The schedd asks for only a few matches in each negotiation cycle, and pilots come at that rate.",
        "If jobs that get no pilot are ahead, hold them or lower their priority.",
        "Set MAX_CONCURRENT_UPLOADS_PER_USER = 0 on the schedd, or give the flavor large `shapes`.",
    ),
    "deferred": Reason("The job has asked to start later. A pilot is started in time for that."),
    "deferral_missed": Reason(
        "The time in which the job had to start has passed, so HTCondor no longer matches it.",
        "Change DeferralTime or DeferralWindow with `condor_qedit`. A cron job gets its next time by itself.",
    ),
    "cool_down": Reason("The job's last try failed, and the schedd waits before the next."),
    "schedd_unread": Reason(
        "The schedd cannot be read; this is its last known demand.", "", "Run `provisioner check`."
    ),
}


def describe(reason: str) -> Reason:
    return REASONS.get(reason, Reason("The backend has reached a limit of its own."))
