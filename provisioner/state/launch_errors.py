"""The launches that failed since the last one that a backend accepted.

A restart loses them, which costs one more failed launch for each group.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from provisioner import backoff
from provisioner.config.settings import Settings
from provisioner.model import ANY_JOB, Group, MadeFor, Snapshot, Subgroup
from provisioner.reasons import Reason, Why

FORGET_AFTER = 600  # seconds from the end of the pause
MAX_RETRY_AFTER = 3600


class LaunchError(NamedTuple):
    why: Why
    at: float
    until: float  # no launch is tried before then
    failed_retries: int
    settings: object  # the backend's. New settings may have repaired the fault


@dataclass(frozen=True)
class LaunchErrors:
    # A whole backend's, a whole group's, or that of only the pilots for one image or user.
    latest: Mapping[Subgroup | str, LaunchError] = field(default_factory=dict)

    def of(self, group: Group, made_for: MadeFor = ANY_JOB) -> LaunchError | None:
        """The error that keeps such pilots waiting longest."""
        scopes = (Subgroup(group), Subgroup(group, made_for), group.backend)
        errors = [self.latest[scope] for scope in scopes if scope in self.latest]
        return max(errors, key=lambda error: error.until, default=None)

    def update(self, snapshot: Snapshot, settings: Settings) -> "LaunchErrors":
        latest = {
            scope: error
            for scope, error in self.latest.items()
            if snapshot.now < error.until + FORGET_AFTER
            and error.settings == settings.backends.get(scope if isinstance(scope, str) else scope.group[0])
        }
        for group, at, why, retry_after, whole_backend, made_for in snapshot.launch_results:
            scopes: list[Subgroup | str] = [Subgroup(group), group.backend, Subgroup(group, made_for)]
            if why and whole_backend:
                scopes = scopes[:2]
            elif why:  # a cluster may have a policy on images or on uids
                scopes = [Subgroup(group, made_for if why.reason == Reason.REJECTED else ANY_JOB)]
            for scope in scopes:
                last = latest.get(scope)
                # A result from within a pause is that of a launch sent before it. It is not a retry.
                is_retry = last is not None and at >= last.until
                if why:
                    retries = last.failed_retries + is_retry if last else 0
                    until = at + max(backoff.LAUNCHES.pause(retries), min(retry_after, MAX_RETRY_AFTER))
                    latest[scope] = LaunchError(why, at, until, retries, settings.backends.get(group.backend))
                elif is_retry:
                    del latest[scope]
        return LaunchErrors(latest)
