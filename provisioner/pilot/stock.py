"""The stock images' profiles: `osg`, and `prp` for those derived from it for the legacy provisioner.

Both source every script in /etc/osg/image-init.d. Our script there adds the slot's settings, and starts the
same watcher as the native image has.
"""

import functools
import math
from dataclasses import replace
from importlib.resources import files

from provisioner import slot_names
from provisioner.config.pilot import PilotSettings
from provisioner.config.settings import Settings
from provisioner.expressions import literal
from provisioner.model import Flavor, Program
from provisioner.pilot import condor_config
from provisioner.pilot.slot import PilotSpec, SlotAttributes, slot_attributes

HOOK = "/etc/osg/image-init.d/90-provisioner.sh"
_HOOK_TEXT = """\
# Sourced by the shell that becomes supervisord. 99 means that the pilot has ended normally.
bash /etc/pilot/stock.sh $$ || exit $(($? == 99 ? 0 : $?))
"""
_TOKEN_PATHS = {
    "osg": "/etc/condor/tokens-orig.d/flock.opensciencegrid.org",  # whatever the pool
    "prp": "/etc/condor/tokens.d/prp-wn.token",
}
# After SIGTERM, supervisord gives HTCondor 10 seconds, and the derived image's `su` gives it 2.
_VACATE_TIMES = {"osg": 5, "prp": 1}
_ASSUMED = {
    # From 25.12, the Requirements of an ordinary job are an error on a slot with no version.
    # The images are newer than this one, so a job that needs a newer one gets a trial pilot.
    "CondorVersion": '"$CondorVersion: 23.9.6 2024-08-08 $"',
    "HasFileTransferPluginMethods": '"https,http,dav,davs,data,ftp,file,s3,gs,osdf,stash,pelican"',
    "Has_MPI": "false",
}
# What OSG's START asks of a job. Its other clauses are about the node's health, which real ads show.
_START = (
    "TARGET.ProjectName isnt undefined",
    'TARGET.DESIRED_Sites is undefined || stringListMember(MY.GLIDEIN_Site, TARGET.DESIRED_Sites, ",")',
    'TARGET.UNDESIRED_Sites is undefined || !stringListMember(MY.GLIDEIN_Site, TARGET.UNDESIRED_Sites, ",")',
    'TARGET.JobDurationCategory =!= "Long" || MY.GLIDEIN_ToDie - time() > 144000',
    "TARGET.Want_MPI =!= true || MY.Has_MPI =?= true",
)
_POOL_START = {"ospool": "TARGET.ITB_Sites =!= true", "itb-ospool": "TARGET.ITB_Sites =?= true"}
_PRP_ENV = {
    "K8SProvisionerType": "K8S_PROVISIONER_TYPE",
    "K8SProvisionerName": "K8S_PROVISIONER_NAME",
    "K8SNamespace": "K8S_NAMESPACE",
    "K8SDomain": "K8S_DOMAIN",
    "FORCE_K8SNAMESPACE_MATCHING": "FORCE_K8SNAMESPACE_MATCHING",
}


def slot(settings: Settings, flavor: Flavor) -> SlotAttributes:
    policy = settings.policy(flavor.id)
    pilot = policy.pilot
    start, configured = [*_START, _POOL_START.get(pilot.osg_pool or "", "true")], {}
    assumed = dict(_ASSUMED)
    if pilot.osg_project:
        start.append(f"TARGET.ProjectName =?= {literal(pilot.osg_project)}")
    if pilot.profile == "prp":
        namespace = getattr(policy.backend, "namespace", None)
        values = (
            "PRPHTCondorProvisioner",
            pilot.prp_app_name or settings.service.name,
            namespace or flavor.backend,
            pilot.prp_domain,
            "yes" if pilot.prp_match_namespace else "no",
        )
        configured = dict(zip(_PRP_ENV, map(literal, values), strict=True))
        if not namespace:  # it comes from the credentials, so only a real pilot's ad can show it
            assumed["K8SNamespace"] = configured.pop("K8SNamespace")
        if pilot.prp_match_namespace:
            start.append("regexp(TARGET.RequestK8SNamespace, MY.K8SNamespace)")
    attributes = slot_attributes(settings, flavor, assumed=assumed, configured=configured, start=start)
    # These images test Apptainer in their own way, and we must not overrule a failure.
    expected = {name: "true" for name in slot_names.CONTAINERS if attributes.configured.get(name) == "true"}
    configured = {name: text for name, text in attributes.configured.items() if name not in expected}
    return replace(attributes, configured=configured, assumed={**attributes.assumed, **expected})


def program(slot: SlotAttributes, spec: PilotSpec) -> Program:
    settings = spec.settings
    idle_minutes = math.ceil(max(spec.idle_timeout, min(spec.wait, settings.lifetime)) / 60)
    config = {
        **({} if settings.osg_pool else condor_config.addresses(spec)),
        "START": f"($(START)) && {condor_config.value(slot.configured['START'])}",
        # The derived image makes a static slot, and starts only jobs of exactly its size.
        "SLOT_TYPE_1": "100%",
        "SLOT_TYPE_1_PARTITIONABLE": "true",
        "PROVISIONING_START": "true",
        # The image's own idle limit leaves no exit record, so it must expire after the watcher's.
        "STARTD_NOCLAIM_SHUTDOWN": str(idle_minutes * 60 + 120),
    }
    env = {
        **condor_config.environment(slot, spec, config, _VACATE_TIMES[settings.profile]),
        **_pool(settings),
        "GLIDEIN_Site": str(settings.attribute("GLIDEIN_Site")),
        "GLIDEIN_ResourceName": str(settings.attribute("GLIDEIN_ResourceName")),
        "OSG_PROJECT_NAME": settings.osg_project or "",
        "ACCEPT_JOBS_FOR_HOURS": str(math.ceil(settings.lifetime / 3600)),
        "RETIREMENT_HOURS": str(math.ceil(settings.retirement / 3600)),
        "ACCEPT_IDLE_MINUTES": str(idle_minutes),
        "NUM_CPUS": str(spec.shape.cpus),
        "MEMORY": str(spec.shape.memory_mib),
    }
    if settings.cvmfsexec:
        env["CVMFSEXEC_REPOS"] = ",".join(settings.cvmfs_repositories)
    if settings.containers == "off":
        env["OSG_DEFAULT_CONTAINER_CVMFS"] = "1"  # else it downloads a job image that it cannot use
    else:
        env["SINGULARITY_DISABLE_PID_NAMESPACES"] = "true"  # a container's /proc is masked
    if settings.profile == "prp":
        env |= {
            variable: slot.configured[name].strip('"')
            for name, variable in _PRP_ENV.items()
            if name in slot.configured
        }
        env |= {
            "DISK": str(spec.shape.disk_mib * 1024),
            "NUM_GPUS": str(spec.shape.gpus),
            "PROVISIONER_APPTAINER": "no" if settings.containers == "off" else "yes",
        }
    return Program(
        image=settings.image or "",
        env=env,
        token_path=_TOKEN_PATHS[settings.profile],
        scratch_path="/pilot",
        deadline=condor_config.deadline(spec),
        grace=math.ceil(settings.grace_period),
        user=1000 if settings.profile == "osg" else None,  # the derived image starts as root
        command=("/usr/local/sbin/entrypoint.sh", "/usr/local/sbin/supervisord_startup.sh"),
        files=_files(),
        containers=settings.containers != "off" or settings.cvmfsexec,
        drain_path_env="PILOT_DRAIN_FILE",
    )


def _pool(settings: PilotSettings) -> dict[str, str]:
    """By default, these images join the OSPool, and send the token to OSG's log service."""
    if settings.osg_pool:
        return {
            "POOL": settings.osg_pool,
            "CONDOR_HOST": "",
            "ENABLE_REMOTE_SYSLOG": str(settings.osg_remote_syslog).lower(),
        }
    collectors = ",".join(settings.collectors or ())
    # The image reads POOL as a host name only if it has a dot, and as an OSG pool if it looks like one.
    return {"POOL": "pool.invalid", "CONDOR_HOST": collectors, "ENABLE_REMOTE_SYSLOG": "false"}


@functools.cache
def _files() -> dict[str, str]:
    scripts = files(__package__) / "scripts"
    return {
        HOOK: _HOOK_TEXT,
        **{
            f"/etc/pilot/{name}": (scripts / name).read_text()
            for name in ("stock.sh", "prepare.sh", "watch.sh")
        },
    }
