"""Remedies for clauses that condor_submit or the pilot writes, and that mean little to a job's owner."""

from collections.abc import Mapping

from provisioner import slot_names
from provisioner.pool.matching import Failure, JobAd, ResizableSlot

_CONTAINERS = frozenset(name.lower() for name in slot_names.CONTAINERS)
_SETTING = 'the setting containers = "auto"'


def explained(failure: Failure, job: JobAd, slot: ResizableSlot, template: Mapping[str, str]) -> str:
    """The failure's detail, with a remedy if one applies. `template` is the ad that the settings give."""
    hint = _hint(failure, job, slot, template)
    return f"{failure.detail} ({hint})" if hint else failure.detail


def _hint(failure: Failure, job: JobAd, slot: ResizableSlot, template: Mapping[str, str]) -> str | None:
    if slot_names.AS_USER.lower() in failure.reads:
        return "the pilot image is too old to run as a user; build it again"
    if slot_names.JOB_IMAGES in template.get("start", ""):
        if failure.of_pilot and "containertargetdir" in failure.clause.lower():
            return "a pilot inside the job's image cannot move its directory; remove container_target_dir"
        if failure.of_pilot and "containerservicenames" in failure.clause.lower():
            return "a pilot cannot publish a job's ports; remove container_service_names"
        if failure.reads & _CONTAINERS:
            return "a pilot inside the job's image has no Apptainer; drop this clause"
    off = all(template.get(name) == "false" for name in _CONTAINERS)
    lacking = [name for name in failure.reads & _CONTAINERS if slot.source(name) != "true"]
    if lacking and off:
        return f"container jobs need {_SETTING}, or `job_images`"
    if any(template.get(name) != "false" for name in lacking):
        return "Apptainer does not work on these nodes; the pilot's log says why"
    if "hasdocker" in failure.reads and slot.source("HasDocker") != "true":
        other = "use the container universe" + f", which needs {_SETTING}" * off
        return f"pilots have no Docker; {other}; or the operator allows the image in `job_images`"
    about_files = "filesystemdomain" in failure.reads or (
        failure.of_pilot and "shouldtransferfiles" in failure.clause.lower()
    )
    if about_files and (job.source("ShouldTransferFiles") or "").upper() == '"NO"':
        return "pilots do not share the job's files; set should_transfer_files = yes"
    return None
