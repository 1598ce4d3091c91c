"""The rules that limit new pilots. Each is one module with a function `limits(situation, wanted)`."""

from importlib import import_module

# When several rules stop a pilot, the first of them gives the reason.
NAMES = (
    "paused",
    "unread_backend",
    "budget",
    "unread_collector",
    "launch_errors",
    "users",
    "made_for",
    "probes",
    "idle_pilots",
    "trials",
    "queued_pilots",
    "short_jobs",
    "first_burst",
    "ramp",
    "quotas",
)

RULES = tuple(import_module(f"{__name__}.{name}").limits for name in NAMES)
