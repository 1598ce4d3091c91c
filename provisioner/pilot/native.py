"""The profile of the image in images/pilot."""

import math

from provisioner.config.settings import Settings
from provisioner.model import Flavor, Program
from provisioner.pilot import condor_config
from provisioner.pilot.slot import Order, Slot, describe

_ASSUMED = {
    "CondorVersion": '"$CondorVersion: 23.9.6 2024-08-08 $"',
    "HasFileTransferPluginMethods": '"box,https,gdrive,dav,davs,http,onedrive,data,ftp,file,s3,gs"',
    "OpSysAndVer": '"Debian13"',
    "OpSysMajorVer": "13",
    "OpSysName": '"Debian"',
    "OpSysShortName": '"Debian"',
}


def slot(settings: Settings, flavor: Flavor) -> Slot:
    return describe(settings, flavor, assumed=_ASSUMED)


def program(slot: Slot, order: Order) -> Program:
    settings = order.settings
    grace = math.ceil(settings.grace_period)
    config = {**condor_config.addresses(order), "STARTD_NAME": f"{order.pilot.name}@$(FULL_HOSTNAME)"}
    # The rest of the grace period is for killing a job, and for telling its schedd.
    env = condor_config.environment(slot, order, config, vacate_time=max(grace // 3, grace - 20))
    env["PILOT_NAME"] = order.pilot.name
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
        deadline=condor_config.deadline(order),
        grace=grace,
        user=0 if settings.separate_users else 10000,
        command=("/usr/bin/tini", "-s", "--", "/usr/local/lib/pilot/run"),
        containers=settings.containers != "off",
        separate_users=settings.separate_users,
    )
