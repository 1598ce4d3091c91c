"""The slot ad that pilots of every profile advertise."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from provisioner import sizes, slot_names
from provisioner.config.pilot import PilotSettings
from provisioner.config.settings import Settings
from provisioner.expressions import about_target, all_of, literal
from provisioner.model import Account, Flavor, Pilot, Shape, SlotTemplate
from provisioner.pilot import made_for
from provisioner.pilot.duration import job_duration

_CPUS = "(TARGET.RequestCpus ?: 1)"
_GPUS = "(TARGET.RequestGPUs ?: 0)"
# HTCondor's own rule, except that a slot without GPUs refuses GPU jobs whether or not it has looked for any.
_WITHIN_LIMITS = (
    f"MY.Cpus > 0 && {_CPUS} <= MY.Cpus && MY.Memory > 0 && TARGET.RequestMemory <= MY.Memory"
    f" && MY.Disk > 0 && TARGET.RequestDisk <= MY.Disk && {_GPUS} <= (MY.GPUs ?: 0)"
)
_BUILT_IN = {
    "Requirements": "START && (WithinResourceLimits)",
    "Arch": '"X86_64"',
    "OpSys": '"LINUX"',
    "HasFileTransfer": "true",
    "HasPerFileEncryption": "true",
    "HasJobDeferral": "true",
    "HasJobTransferPlugins": "true",
    "HasSelfCheckpointTransfers": "true",
    "PartitionableSlot": "true",
}
# HTCondor no longer advertises these, but many submit files and condor_submit's `cuda_version` ask for them.
_CUDA_NAMES = {
    f"CUDA{name}": f"MY.GPUs_{name}"
    for name in ("DeviceName", "Capability", "GlobalMemoryMb", "DriverVersion", "MaxSupportedVersion")
}


@dataclass(frozen=True)
class SlotAttributes:
    configured: Mapping[str, str]  # becomes the pilot's configuration
    built_in: Mapping[str, str]  # the image always advertises these
    assumed: Mapping[str, str]  # the image usually advertises these, but an image or a node may differ

    def template(self) -> SlotTemplate:
        attributes = merge(self.assumed, self.built_in, self.configured)
        certain = {name.lower() for name in (*self.built_in, *self.configured)}
        assumed = frozenset(name for name in self.assumed if name.lower() not in certain)
        return SlotTemplate(attributes, assumed)


@dataclass(frozen=True)
class PilotSpec:
    """One pilot, with the settings and limits that it is started with."""

    settings: PilotSettings
    pilot: Pilot
    idle_timeout: float
    reserve_above: Shape | None
    wait: float
    account: Account | None = None

    @property
    def shape(self) -> Shape:
        return self.pilot.group.shape

    def attributes(self) -> dict[str, str]:
        """The attributes in which this pilot's ad differs from the template."""
        attributes = {slot_names.NAME: literal(self.pilot.name), **made_for.attributes(self.pilot.made_for)}
        if bound := self.reserve_above:
            requests = (_CPUS, "TARGET.RequestMemory", "TARGET.RequestDisk", _GPUS)
            bounds = (bound.cpus, bound.memory_mib, bound.disk_mib * 1024, bound.gpus)
            above = (f"{request} > {least}" for request, least in zip(requests, bounds, strict=True) if least)
            attributes[slot_names.OWN_SHAPE] = " && ".join(above) or "true"
            # False on a dynamic slot, against which a request that depends on the slot may come out smaller.
            first, again = (sizes.reserved_for(self.idle_timeout, after_a_job=each) for each in (False, True))
            attributes[slot_names.RESERVED] = (
                "MY.PartitionableSlot =?= true && (MY.NumDynamicSlots ?: 0) == 0 && time() < ifThenElse("
                f"(MY.JobStarts ?: 0) == 0, MY.{slot_names.START_TIME} + {first},"
                f" (MY.NumDynamicSlotsTime ?: 0) + {again})"
            )
        return attributes


def merge(*tables: Mapping[str, str]) -> dict[str, str]:
    """Later tables win. As in ClassAds, the case of a name does not matter; its first spelling is kept."""
    spelling: dict[str, str] = {}
    return {spelling.setdefault(name.lower(), name): text for table in tables for name, text in table.items()}


def slot_attributes(
    settings: Settings,
    flavor: Flavor,
    *,
    assumed: Mapping[str, str],
    configured: Mapping[str, str] | None = None,
    start: Iterable[str] = (),
) -> SlotAttributes:
    """A flavor's slot attributes. The keyword arguments are what its profile adds."""
    policy = settings.policy(flavor.id)
    pilot = policy.pilot
    declared = {name: literal(value) for name, value in pilot.attributes.items()}
    domain = {name.upper(): text for name, text in pilot.htcondor_config.items()}.get("FILESYSTEM_DOMAIN")
    shares_files = domain is not None or "filesystemdomain" in map(str.lower, (*declared, *flavor.attributes))
    clauses = all_of(
        f"time() < MY.{slot_names.RETIRES}",
        f"{_GPUS} > 0" if flavor.max.gpus else None,
        about_target(policy.job_filter) if pilot.start_includes_job_filter else None,
        pilot.start,
        *start,
        None if shares_files else '(TARGET.ShouldTransferFiles == "NO") =!= true',
        '(TARGET.SingularityImage ?: "") =?= "" || MY.HAS_SINGULARITY =?= true',
        f"MY.{slot_names.JOB_DURATION} <= MY.{slot_names.DIES} - time()",
        f"!MY.{slot_names.RESERVED} || MY.{slot_names.OWN_SHAPE}",
    )
    containers = {
        "off": dict.fromkeys(slot_names.CONTAINERS, "false"),
        "auto": {},
        "required": dict.fromkeys(slot_names.CONTAINERS, "true"),
    }[pilot.containers]
    ours = {
        slot_names.SERVICE: literal(settings.service.name),
        slot_names.BACKEND: literal(flavor.backend),
        slot_names.FLAVOR: literal(flavor.name),
        slot_names.JOB_DURATION: job_duration(pilot.job_duration),
        slot_names.RESERVED: "false",
        slot_names.OWN_SHAPE: "true",
        "WithinResourceLimits": _WITHIN_LIMITS,
        "START": clauses,
    }
    common = {"IS_GLIDEIN": "true", "HasDocker": "false", **containers}
    if flavor.max.gpus and pilot.profile == "native":
        common |= _CUDA_NAMES
    built_in = dict(_BUILT_IN)
    if domain is None:
        common["FileSystemDomain"] = '"pilot.invalid"'  # it shares files with no access point
    elif domain and "$" not in domain:  # only a real pilot can show the value of a macro
        built_in["FileSystemDomain"] = literal(domain)
    return SlotAttributes(
        merge(common, configured or {}, flavor.attributes, declared, ours), built_in, assumed
    )
