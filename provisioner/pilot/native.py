"""The profile of the image in images/pilot."""

import math

from provisioner.config.settings import Settings
from provisioner.model import Flavor, Program
from provisioner.pilot import condor_config
from provisioner.pilot.slot import PilotSpec, SlotAttributes, slot_attributes

_ASSUMED = {
    "CondorVersion": '"$CondorVersion: 23.9.6 2024-08-08 $"',
    "HasFileTransferPluginMethods": '"box,https,gdrive,dav,davs,http,onedrive,data,ftp,file,s3,gs"',
    "OpSysAndVer": '"Debian13"',
    "OpSysMajorVer": "13",
    "OpSysName": '"Debian"',
    "OpSysShortName": '"Debian"',
}


def slot(settings: Settings, flavor: Flavor) -> SlotAttributes:
    return slot_attributes(settings, flavor, assumed=_ASSUMED)


def program(slot: SlotAttributes, spec: PilotSpec) -> Program:
    settings = spec.settings
    grace = math.ceil(settings.grace_period)
    config = {**condor_config.addresses(spec), "STARTD_NAME": f"{spec.pilot.name}@$(FULL_HOSTNAME)"}
    # The remainder of the grace period is for killing a job, and for telling its schedd.
    env = condor_config.environment(slot, spec, config, vacate_time=max(grace // 3, grace - 20))
    env["PILOT_NAME"] = spec.pilot.name
    if settings.separate_users:
        env["PILOT_SEPARATE_USERS"] = "true"
    if settings.cvmfs_repositories:
        env["PILOT_CVMFS"] = " ".join(settings.cvmfs_repositories)
    return Program(
        image=settings.image or "",
        env=env,
        token_path="/etc/pilot/token",
        token_path_env="PILOT_TOKEN_FILE",
        scratch_path="/pilot",
        deadline=condor_config.deadline(spec),
        grace=grace,
        user=0 if settings.separate_users else 10000,
        command=("/usr/bin/tini", "-s", "--", "/usr/local/lib/pilot/run"),
        containers=settings.containers != "off",
        separate_users=settings.separate_users,
        drain_path_env="PILOT_DRAIN_FILE",
    )
