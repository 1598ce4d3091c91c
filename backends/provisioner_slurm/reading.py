"""Reads pilots from the output of squeue and from the state folder."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import parse_qsl

from provisioner.backend import Cause, Ending, Pilot, State, read_exit_record, read_identity

SQUEUE = "squeue --me --all --noheader --states=all --format='job|%i|%T|%V|%S|%e|%N|%Z|%r'"
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
INSTALLING = "installing"  # in the file `exit`: the job ended before it came to the other image

_HELD = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
WAITING = ("PENDING", "REQUEUED", *_HELD)
# Slurm keeps a job with such a reason pending until somebody changes the job, the partition or the account.
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|(Assoc|QOS)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|MaxMemPerLimit"
    r"|JobHeld(Admin|User)|JobHoldMaxRequeue|DependencyNeverSatisfied|PartitionInactive"
    r"|Reservation(Deleted|Invalid)"
    # The allocation is spent. A limit on RunMinutes clears when other jobs end.
    r"|(Assoc|QOS)Grp(Wall|\w+(?<!Run)Minutes)(Limit)?"
    # squeue prints a description in place of the name, if the job has one.
    r"|.* permitted to use this partition.*|Reservation \S+ (was deleted|is invalid)|.*requeued.* held.*"
)
_CAUSES = {
    "COMPLETED": None,
    "FAILED": None,
    "OUT_OF_MEMORY": None,
    "BOOT_FAIL": None,
    "CANCELLED": Cause.SIGTERM,
    "DEADLINE": Cause.DEADLINE,
    "TIMEOUT": Cause.DEADLINE,
    "PREEMPTED": Cause.PREEMPTED,
    "NODE_FAIL": Cause.VANISHED,
}


class Folder(NamedTuple):
    """A pilot's folder, inside the service's. It is also the pilot's handle."""

    backend: str
    pilot: str


class Job(NamedTuple):
    id: str
    state: str
    submitted: str
    started: str
    ended: str
    node: str
    reason: str


@dataclass
class Record:
    """All that is known of one pilot: the one-line files in its folder, and its jobs."""

    files: dict[str, str] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)
    has_folder: bool = False

    @property
    def live_job(self) -> Job | None:
        live = [job for job in self.jobs if job.state not in _CAUSES and job not in self.requeued]
        return min(live, key=lambda job: job.state in WAITING, default=None)

    @property
    def requeued(self) -> list[Job]:
        """A site can requeue a job in spite of --no-requeue. The pilot has ended, and will not run again."""
        has_run = self.files.get("claim", "").startswith("started")
        return [job for job in self.jobs if has_run and job.state in WAITING]

    @property
    def half_made(self) -> bool:
        """There is no sign that sbatch accepted the job."""
        return not (self.jobs or self.files.get("id") or self.files.get("claim", "").startswith("started"))

    @property
    def half_withdrawn(self) -> bool:
        """Its job waits, and can start no container: scancel was lost, or sbatch was carried out late."""
        job = self.live_job
        return bool(job and job.state in WAITING) and (
            not self.has_folder or self.files.get("claim") == "withdrawn"
        )

    @property
    def is_on_this_cluster_or_ended(self) -> bool:
        """Two clusters may share the state folder, and squeue shows the jobs of only one."""
        return bool(self.jobs or self.files.get("exit"))


def parse_listing(text: str, root: str) -> dict[Folder, Record]:
    """`root` is the service's folder."""
    records: dict[Folder, Record] = defaultdict(Record)
    for line in text.split("\n"):
        if match := re.fullmatch(rf"({NAME})/({NAME})/", line):
            records[Folder(match[1], match[2])].has_folder = True
        elif match := re.fullmatch(rf"({NAME})/({NAME})/(\w+):(.*)", line):
            records[Folder(match[1], match[2])].files[match[3]] = match[4]
        elif match := re.fullmatch(
            rf"job\|(\d+)\|(\w+)\|(.*?)\|(.*?)\|(.*?)\|(.*?)\|{re.escape(root)}/({NAME})/({NAME})\|(.*)", line
        ):
            records[Folder(match[7], match[8])].jobs.append(Job(*match.group(1, 2, 3, 4, 5, 6, 9)))
    # Slurm remembers an ended job for some minutes after we have removed its folder.
    return {folder: record for folder, record in records.items() if record.has_folder or record.live_job}


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,12}", text) else None


def pilot_of(folder: Folder, record: Record) -> Pilot:
    """The pilot, as far as the listing shows. If it has no live job, `ended` completes it."""
    stored = {"backend": folder.backend, **dict(parse_qsl(record.files.get("identity", "")))}
    claim, at, node, *_ = *record.files.get("claim", "").split(), "", "", ""
    started = _number(at) if claim == "started" else None
    job = record.live_job
    created = _number(stored.get("created") or (job.submitted if job else "")) or 0
    pilot = read_identity(folder.pilot, stored)
    pilot = replace(pilot, created=created, placed=started, started=started, node=node, handle=folder)
    pilot = replace(
        pilot,
        image=stored.get("image", ""),
        drainable=stored.get("drainable") == "True",
        drain=record.files.get("drain", ""),
    )
    if job is None:
        return pilot
    if job.state in WAITING:
        stuck = job.state in _HELD or bool(_NEVER_STARTS.fullmatch(job.reason))
        if record.half_withdrawn:
            return replace(pilot, terminating=True, detail=f"Slurm job {job.id}: to be cancelled")
        return replace(pilot, stuck=stuck, detail=f"Slurm job {job.id}: {job.reason}")
    placed = _number(job.started) or started or time.time()
    return replace(
        pilot,
        state=State.STARTING,
        placed=placed,
        started=started or (None if job.state == "CONFIGURING" else placed),
        node=job.node or node,
        detail=f"Slurm job {job.id}: {job.state}",
        terminating=job.state == "COMPLETING" or claim == "withdrawn",
    )


def ended(pilot: Pilot, record: Record, exit_line: str, output: str) -> Pilot:
    code, at_text, stage, *_ = *exit_line.split(" "), "", ""
    job = record.jobs[0] if record.jobs else None
    state, node = (job.state, job.node) if job else ("", "")
    cause = _CAUSES.get(state)
    at = _number(at_text) or (_number(job.ended) if job and state in _CAUSES else None) or time.time()
    at = max(at, pilot.started or 0)  # the node's clock and the controller's may differ
    ending = read_exit_record(output, at)
    # The pilot can outlive a job that the kernel killed, and still gets this state.
    if state == "OUT_OF_MEMORY" and (not ending or ending.cause in (Cause.FAILED, Cause.SIGTERM)):
        detail = (
            "out of memory: Slurm says OUT_OF_MEMORY. Raise the job's request_memory, or `memory_overhead`"
        )
        ending = replace(
            ending or Ending(Cause.FAILED, at), cause=Cause.FAILED, detail=detail, overrun="memory"
        )
    elif ending:
        # Slurm knows who sent the signal. It may send it to all processes at once, which can crash the pilot.
        was_taken = ending.cause is Cause.FAILED and state in ("PREEMPTED", "NODE_FAIL")
        if cause and (ending.cause is Cause.SIGTERM or was_taken):
            ending = replace(ending, cause=cause)
    elif record.files.get("claim") == "withdrawn" or (state == "CANCELLED" and not (pilot.started or node)):
        ending = Ending(Cause.WITHDRAWN, at)
    elif state == "CANCELLED" and not pilot.started:  # Slurm cancels a job that it cannot launch
        detail = (
            f"Slurm cancelled job {record.jobs[0].id} on {node} before it ran;"
            " the node's prolog or the account's login scripts may have failed"
        )
        ending = Ending(Cause.FAILED, at, detail)
    elif code == "143" and not cause:
        ending = Ending(Cause.SIGTERM, at, "told to stop while it started")
    elif cause or not (state or code):
        ending = Ending(
            cause or Cause.VANISHED, at, f"Slurm job {record.files.get('id', '')} {state or 'is gone'}"
        )
    elif pilot.started and not code and state in (*WAITING, "COMPLETED"):  # a second run does nothing
        ending = Ending(Cause.VANISHED, at, f"Slurm job {record.jobs[0].id} was killed and requeued")
    else:
        how = f"exit code {code}" if code else f"{state}; can the node write to `state_dir`?"
        last_line = output.strip().rpartition("\n")[2]
        ending = Ending(Cause.FAILED, at, f"{how}: {last_line}".rstrip(": ")[:500])
    ours = stage == INSTALLING and ending.cause is Cause.FAILED
    return replace(pilot, state=State.ENDED, ending=ending, node=pilot.node or node, pilot_image_failed=ours)
