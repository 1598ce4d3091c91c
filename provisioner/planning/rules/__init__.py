"""The rules that limit new pilots. Each is one module with a function `limits(situation, wanted)`."""

from provisioner.planning.rules import (
    launch_errors,
    paused,
    probes,
    quotas,
    ramp,
    short_jobs,
    trials,
    unread_backend,
    unread_collector,
)

# When several rules stop a pilot, the first of them gives the reason.
RULES = (
    paused.limits,
    unread_backend.limits,
    unread_collector.limits,
    launch_errors.limits,
    probes.limits,
    trials.limits,
    short_jobs.limits,
    ramp.limits,
    quotas.limits,
)
