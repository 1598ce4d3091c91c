"""A session as its job ad shows it. The job's owner can edit that ad, so any value may have another type."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from provisioner.sessions.errors import Ended, SessionError
from provisioner.sessions.request import MARGIN

ATTRIBUTES = (
    *("ClusterId", "GlobalJobId", "JobStatus", "NumJobStarts", "TransferringInput", "TransferringOutput"),
    *("PilotSession", "PilotSessionFolder", "PilotSessionUnattended"),
    *("RequestCpus", "RequestMemory", "RequestGPUs", "ContainerImage"),
    *("AllowedExecuteDuration", "JobCurrentStartDate", "MachineAttrGLIDEIN_ToDie0"),
    *("ExitCode", "HoldReason", "LastHoldReason", "RemoveReason"),
)
_IDLE, _RUNNING, _REMOVED, _COMPLETED, _HELD, _SENDING = range(1, 7)
# By the exit code of job.sh.
_NORMAL_ENDS = {
    0: "has ended",
    10: "has ended, since its time is over",
    11: "has ended, since nobody was connected",
}
_FAILURES = {
    12: "its program failed. See session-error.log in its files",
    13: "other users' jobs on its machine could reach it. Tell the hub's administrator:"
    " the pilots need `as_user` or `separate_users`",
}
_NOT_FOUND = 127
_SERVERS = {"jupyter": "JupyterLab", "hub": "JupyterHub's single-user server"}


def parse_id(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,9})(\.0)?", text.strip(), re.ASCII)):
        raise SessionError(f"{text!r} is not a session's number; `provisioner session list` shows yours")
    return int(found[1])


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.0f}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(minutes)


@dataclass(frozen=True)
class Session:
    ad: Mapping[str, object]

    def number(self, name: str) -> int:
        value = self.ad.get(name)
        return int(value) if isinstance(value, int | float) else 0

    def text(self, name: str) -> str:
        value = self.ad.get(name)
        return value if isinstance(value, str) else ""

    @property
    def id(self) -> int:
        return self.number("ClusterId")

    @property
    def kind(self) -> str:
        return self.text("PilotSession")

    @property
    def has_script(self) -> bool:
        """Whether it runs job.sh. The Open OnDemand app's job does not, so only the schedd ends it."""
        return self.kind != "ondemand"

    @property
    def folder(self) -> str:
        return self.text("PilotSessionFolder")

    @property
    def state(self) -> str:
        """waiting, starting, running, ending or ended."""
        status = self.number("JobStatus")
        if self.ending:
            return "ended"
        if status == _IDLE:
            return "waiting"
        if status == _SENDING or self.number("TransferringOutput"):
            return "ending"
        return "starting" if self.number("TransferringInput") else "running"

    @property
    def time(self) -> int:
        """In all, with its extensions."""
        return self.number("AllowedExecuteDuration") - MARGIN * self.has_script

    def time_left(self, now: float) -> float:
        started = self.number("JobCurrentStartDate") if self.state != "waiting" else now
        return 0 if self.ending else max(0, started + self.time - now)

    @property
    def most_extension(self) -> float:
        """A slot that is no pilot has no known end."""
        dies = self.number("MachineAttrGLIDEIN_ToDie0") or float("inf")
        return max(0, dies - self.number("JobCurrentStartDate") - self.number("AllowedExecuteDuration"))

    @property
    def ending(self) -> Ended | None:
        status, code, name = self.number("JobStatus"), self.ad.get("ExitCode"), f"Session {self.id}"
        removal = self.text("RemoveReason") if status == _REMOVED else ""
        hold = self.text("HoldReason") or self.text("LastHoldReason")
        if status in (_COMPLETED, _REMOVED) and not self.has_script and not hold:
            return Ended(f"{name} has ended.", normally=True)
        if status == _COMPLETED and isinstance(code, int) and code in _NORMAL_ENDS:
            return Ended(f"{name} {_NORMAL_ENDS[code]}.", normally=True)
        if status == _COMPLETED:
            return Ended(f"{name} has ended, since {self._failure}.")
        if status in (_HELD, _REMOVED) and hold:
            return Ended(f"{name} has ended, since HTCondor held its job: {hold.rstrip('.')}.")
        if removal.startswith("via condor_rm"):
            return Ended(f"{name} was removed.", normally=True)
        if (status == _IDLE or "PeriodicRemove" in removal) and self.number("NumJobStarts"):
            return Ended(f"{name} has ended, since its machine was taken back or lost. Start a new one.")
        if "PeriodicRemove" in removal:
            return Ended(f"{name} was removed, since nobody was waiting for it any more.", normally=True)
        if status in (_HELD, _REMOVED):
            return Ended(f"{name} has ended: {removal or 'its job was held or removed'}.")
        return None

    @property
    def _failure(self) -> str:
        if (code := self.number("ExitCode")) == _NOT_FOUND and self.kind in _SERVERS:
            return f"{_SERVERS[self.kind]} is not installed there. Use an image that has it"
        if not code:
            return "its job was killed"
        return _FAILURES.get(code) or (
            f"its job failed with the exit code {code}. An image needs a shell, the usual commands,"
            " and no entrypoint or one that runs its arguments"
        )
