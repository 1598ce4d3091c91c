"""What the status of a pod, or of a Job without one, says about its pilot."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from provisioner.backend import Cause, Ending, Pilot, State, read_exit_record
from provisioner_kubernetes import identity
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.pod_settings import tolerated
from provisioner_kubernetes.virtual import REASON_OF_MESSAGE, InterLink, is_virtual, runs_once, time_limit

_NORMAL_WAITING = (None, "", "ContainerCreating", "PodInitializing")  # any other reason is an error
_PREEMPTION = re.compile(r"Evicted|Preempting|OutOf.*|Node(Affinity|Lost|Shutdown|Ports)|Shutdown|Terminated")
# The kubelet's three messages for a pod that is over a limit of its own. A full node has another.
_OVER_OWN_DISK = re.compile(r"storage usage exceeds|exceeded its local ephemeral storage|Usage of EmptyDir")
_JOB_ENDS = ("Complete", "Failed", "FailureTarget")
_OUT_OF_TIME = ("DeadlineExceeded", "SlurmJobTimeout")
# The kubelet and containerd repeat the image's name, so that the registry's own words would be cut off.
_REPEATED = re.compile(
    r'(Back-off pulling image|failed to resolve reference) "[^"]*": (ErrImagePull: )?'
    r"|rpc error: code = \w+ desc = "
)
_UNSCHEDULED = re.compile(
    r"0/(\d+) nodes are available: (.+?)\.?(?: (?:no new claims to deallocate, )?preemption: (.*))?"
)
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
REPORT_DELAY = 900  # for a virtual kubelet to report that a job has reached its time limit
OVERDUE = "its Slurm job is past its time limit, unless Slurm has requeued it"
_TOKEN = re.compile(r"eyJ[\w-]{5,}\.[\w-]+\.[\w-]*")


class Ref(NamedTuple):
    name: str
    uid: str
    version: str = ""


class Handle(NamedTuple):
    pod: Ref | None
    job: Ref | None
    virtual: bool | None = None  # whether the pod was made for a virtual kubelet; None for a Job alone
    ignores_cordon: bool = False
    installing: bool = False  # it has an init container that installs HTCondor, which has not succeeded
    time_limit: int = 0  # of its Slurm job, while a virtual kubelet says that it runs
    job_at_rest: bool = False  # a Job alone that is suspended or finished, and so keeps no pod running
    runs_once: bool = False  # Slurm may not requeue its job. The pod would keep the first start


def without_tokens(text: str) -> str:
    return _TOKEN.sub("[token]", text)


def one_line(*parts: str | None) -> str:
    return " ".join(without_tokens(": ".join(filter(None, parts))).split())[:500]


def epoch(text: str | None) -> float | None:
    """Kubernetes writes "never" as null, as 1970 or as the year 1."""
    seconds = datetime.fromisoformat(text).timestamp() if text else 0
    return seconds if seconds > 0 else None


def from_pod(pod: Json, *, gone: bool = False, virtual: bool = False) -> Pilot:
    """On a `virtual` node, a bound pod is still waiting in the batch system behind it."""
    meta, status = pod["metadata"], pod.get("status") or {}
    conditions = _conditions(pod)
    statuses = status.get("containerStatuses") or ()
    state = _state(statuses, identity.CONTAINER)
    node = pod["spec"].get("nodeName", "")
    created = epoch(meta["creationTimestamp"]) or 0
    scheduled = conditions.get("PodScheduled", {})
    placed = (epoch(scheduled.get("lastTransitionTime")) or created) if node else None
    started = epoch((state.get("running") or state.get("terminated") or {}).get("startedAt"))
    if "running" in state or status.get("phase") == "Running":
        started = started or placed
    if virtual:
        placed = started
    # interLink reports no init container. Blaming the pilot image would let one bad job pause the flavor.
    installed = started or virtual or _installer_end(pod).get("exitCode") == 0
    installing = bool(_image(pod["spec"], "initContainers", identity.INSTALLER)) and not installed
    owners = (owner for owner in meta.get("ownerReferences") or () if owner["kind"] == "Job")
    ignores_cordon = tolerated(_CORDON, pod["spec"].get("tolerations") or ())
    drainable = _is_drainable(pod["spec"])
    limit = time_limit(pod) if epoch(state.get("running", {}).get("startedAt")) else 0
    job = next(map(_ref, owners), None)
    pilot = replace(
        identity.read(pod),
        state=State.STARTING if placed else State.QUEUED,
        created=created,
        placed=placed,
        started=started,
        node="" if virtual else node,  # avoiding a virtual node would exclude the whole site
        terminating="deletionTimestamp" in meta,
        handle=Handle(
            _ref(meta), job, is_virtual(pod), ignores_cordon, installing, limit, runs_once=runs_once(pod)
        ),
        image=_pilot_image(pod["spec"]),
        drainable=drainable,
        drain=(meta.get("annotations") or {}).get(identity.DRAIN, "")[:100] if drainable else "",
    )
    # Wait for the final phase, which brings the reason. With a sidecar, that phase may never come.
    only_sidecars_left = "terminated" in state and len(statuses) > 1
    over = gone or status.get("phase") in ("Succeeded", "Failed")
    if over or only_sidecars_left:
        ending = _ending(pod, state.get("terminated") or {}, pilot)
        # A pilot that is made for a user alone has an image that the operator chose.
        ours = installing or not (started or pilot.made_for.image)
        failed = ours and ending.cause is Cause.FAILED
        holds = not over and any("terminated" not in (item.get("state") or {}) for item in statuses)
        return replace(
            pilot, state=State.ENDED, ending=ending, pilot_image_failed=failed, holds_resources=holds
        )
    if started:
        return pilot
    if not node:
        return replace(pilot, detail=_why_unscheduled(scheduled.get("message") or ""))
    if virtual:
        return replace(pilot, detail=f"waiting in the batch system behind {node}")
    error = _start_error([*(status.get("initContainerStatuses") or ()), *statuses])
    if not error:
        return pilot
    ours = installing or ("Image" in error.partition(":")[0] and not pilot.made_for.image)
    return replace(pilot, stuck=True, detail=error, pilot_image_failed=ours)


def _why_unscheduled(message: str) -> str:
    """The scheduler has the same words for a full node as for one that lacks the resource.

    Only its remark on preemption tells them apart, and for resources only since Kubernetes 1.34.
    """
    if not (found := _UNSCHEDULED.fullmatch(message)):
        return one_line(message)
    nodes, causes, preemption = found.groups("")
    if f": {nodes} Preemption is not helpful" in preemption:
        return one_line(f"no node could take it, even if it were empty ({causes})")
    is_full = "Insufficient" in causes or "Too many pods" in causes
    return one_line(f"no node {'has room for' if is_full else 'takes'} it now ({causes})")


def with_earlier(pilot: Pilot, earlier: Pilot) -> Pilot:
    """Keeps what the earlier status of the same pod said, and the new one does not."""
    if earlier.ending and pilot.terminating:  # it had ended before it was deleted
        return replace(pilot, ending=earlier.ending)
    if earlier.started and not pilot.started and isinstance(pilot.handle, Handle) and pilot.handle.virtual:
        return replace(pilot, placed=earlier.placed, started=earlier.started)  # HPK drops it at the end
    # Before Kubernetes 1.32, the message of a back-off does not have the registry's error.
    if pilot.detail.startswith("ImagePullBackOff: Back-off") and earlier.detail.startswith("ErrImagePull"):
        return replace(pilot, detail=earlier.detail)
    return pilot


def with_limits(pilot: Pilot, queue_timeout: float, now: float) -> Pilot:
    """A virtual kubelet may never notice that a Slurm job was cancelled, was killed or has lost its node."""
    handle = pilot.handle
    if pilot.ending or not (isinstance(handle, Handle) and handle.virtual):
        return pilot
    if pilot.started is None and now > pilot.created + queue_timeout:
        return replace(pilot, stuck=True, detail="its Slurm job has not started within `queue_timeout`")
    if pilot.started and handle.time_limit and now > pilot.started + handle.time_limit + REPORT_DELAY:
        if not handle.runs_once:  # an older version made the pod
            return replace(pilot, detail=OVERDUE)
        detail = "its Slurm job is past its time limit, and the virtual kubelet has reported no end"
        ending = Ending(Cause.VANISHED, pilot.started + handle.time_limit, detail)
        return replace(pilot, state=State.ENDED, ending=ending)
    return pilot


def from_job(job: Json) -> Pilot:
    """The Job represents the pilot only while it has no pod."""
    meta, conditions = job["metadata"], _conditions(job)
    spec = job.get("spec", {}).get("template", {}).get("spec", {})
    ends = [conditions[kind] for kind in _JOB_ENDS if conditions.get(kind, {}).get("status") == "True"]
    pilot = replace(
        identity.read(job),
        created=epoch(meta["creationTimestamp"]) or 0,
        detail="its Job has made no pod yet",
        terminating="deletionTimestamp" in meta,
        handle=Handle(None, _ref(meta), job_at_rest=bool(ends or job.get("spec", {}).get("suspend"))),
        image=_pilot_image(spec),
        drainable=_is_drainable(spec),
    )
    if not ends:
        return pilot
    cause = Cause.PREEMPTED if ends[0].get("reason") == "PodFailurePolicy" else Cause.VANISHED
    at = epoch(ends[0].get("lastTransitionTime")) or pilot.created
    ending = Ending(cause, at, one_line("its pod is gone", ends[0].get("message")))
    return replace(pilot, state=State.ENDED, detail="", ending=ending)


def _pilot_image(spec: Json) -> str:
    return _image(spec, "initContainers", identity.INSTALLER) or _image(
        spec, "containers", identity.CONTAINER
    )


def _image(spec: Json, kind: str, name: str) -> str:
    return next((each.get("image", "") for each in spec.get(kind) or () if each["name"] == name), "")


def _state(statuses: Iterable[Json], name: str) -> Json:
    return next((item.get("state") or {} for item in statuses if item["name"] == name), {})


def _installer_end(pod: Json) -> Json:
    statuses = (pod.get("status") or {}).get("initContainerStatuses") or ()
    return _state(statuses, identity.INSTALLER).get("terminated") or {}


def _is_drainable(spec: Json) -> bool:
    return any(volume["name"] == identity.DRAIN_VOLUME for volume in spec.get("volumes") or ())


def _ref(meta: Json) -> Ref:
    return Ref(meta["name"], meta["uid"], meta.get("resourceVersion", ""))


def _conditions(item: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in (item.get("status") or {}).get("conditions") or ()}


def _start_error(statuses: list[Json]) -> str:
    for item in statuses:
        waiting = (item.get("state") or {}).get("waiting") or {}
        if waiting.get("reason") not in _NORMAL_WAITING:
            return one_line(waiting["reason"], _REPEATED.sub("", waiting.get("message") or ""))
    return ""


def _ending(pod: Json, terminated: Json, pilot: Pilot) -> Ending:
    status, conditions = pod.get("status") or {}, _conditions(pod)
    if slurms := REASON_OF_MESSAGE.get(terminated.get("message") or ""):
        status, terminated = status | {"reason": slurms}, terminated | {"reason": slurms}
    changes = (epoch(condition.get("lastTransitionTime")) or 0 for condition in conditions.values())
    at = epoch(terminated.get("finishedAt")) or max([pilot.created, *changes])
    record = read_exit_record(terminated.get("message") or "", at)
    ending = record or Ending(Cause.FAILED, at)
    if status.get("reason") == "Evicted" and (full := out_of_disk(ending, status.get("message") or "")):
        return full
    # On cgroup v1 the pilot can outlive a job that the kernel killed, and still gets this reason.
    if terminated.get("reason") == "OOMKilled" and ending.cause is Cause.FAILED:
        detail = "out of memory: the pod was OOMKilled. Raise the job's request_memory, or `memory_headroom`"
        return replace(ending, detail=detail, overrun="memory")
    if record and record.cause != Cause.SIGTERM:
        return replace(record, detail=one_line(record.detail))

    # Kubernetes knows who sent the signal.
    reason = status.get("reason") or terminated.get("reason") or ""
    disruption = conditions.get("DisruptionTarget", {})
    if reason in _OUT_OF_TIME:
        cause, detail = Cause.DEADLINE, one_line(reason, status.get("message"))
    elif disruption.get("status") == "True":
        cause, detail = Cause.PREEMPTED, one_line(disruption.get("reason"), disruption.get("message"))
    elif _PREEMPTION.fullmatch(reason):
        cause, detail = Cause.PREEMPTED, one_line(reason, status.get("message"))
    elif record:
        return record
    elif pilot.terminating or not (terminated or status.get("phase") in ("Succeeded", "Failed")):
        cause, detail = Cause.SIGTERM if pilot.started else Cause.WITHDRAWN, "its pod was deleted"
    else:
        cause, detail = _cause_without_record(pod, terminated)
    return replace(record or Ending(cause, at), cause=cause, detail=detail)


def out_of_disk(ending: Ending, eviction: str) -> Ending | None:
    """The ending, if the kubelet's message says that it evicted the pod for the pod's own disk use."""
    if not _OVER_OWN_DISK.search(eviction):
        return None
    detail = f"out of disk: {one_line(eviction)} Raise the job's request_disk, or `disk_headroom`"
    return replace(ending, cause=Cause.FAILED, detail=detail, overrun="disk")


def _cause_without_record(pod: Json, terminated: Json) -> tuple[Cause, str]:
    status, code = pod["status"], terminated.get("exitCode")
    if (installer := _installer_end(pod)).get("exitCode") and not status.get("reason"):
        return Cause.FAILED, _installer_failure(installer)
    annotations = pod["metadata"].get("annotations") or {}
    # interLink gives code 0 to a cancelled job. It gives neither time if it took the code from the container.
    unseen = epoch(terminated.get("finishedAt")) and not epoch(terminated.get("startedAt"))
    if code == 0 and unseen and InterLink.flags_annotation in annotations:
        return Cause.STUCK, "its Slurm job ended and was never seen to run; the site may have cancelled it"
    if code == 0 and identity.NO_RECORD in annotations:
        return Cause.IDLE, ""
    if status.get("reason") or code is None:
        return Cause.FAILED, one_line(
            status.get("reason"), status.get("message")
        ) or "it failed before it ran"
    if terminated.get("reason") == "ContainerStatusUnknown":
        return Cause.VANISHED, "its node lost track of the container"
    log_tail = without_tokens(terminated.get("message") or "")[-300:]
    return Cause.FAILED, one_line(f"exit code {code} and no exit record", log_tail)


def _installer_failure(terminated: Json) -> str:
    said = without_tokens(terminated.get("message") or terminated.get("reason") or "")[-300:]
    if terminated.get("reason") == "StartError" and "no such file" in said:
        return "the pilot image is too old for `job_images` and `base_image`; build it again, and set `image`"
    return one_line(f"the pilot image could not install HTCondor, exit code {terminated['exitCode']}", said)
