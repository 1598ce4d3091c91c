"""The profile of the image in images/pilot."""

import math

from provisioner.config.settings import Settings
from provisioner.model import Flavor, Program
from provisioner.pilot import condor_config
from provisioner.pilot.slot import Order, Slot, describe, merge

_ASSUMED = {
    "CondorVersion": '"$CondorVersion: 23.9.6 2024-08-08 $"',
    "HasFileTransferPluginMethods": '"box,https,gdrive,dav,davs,http,onedrive,data,ftp,file,s3,gs"',
    "OpSysAndVer": '"Debian13"',
    "OpSysMajorVer": "13",
    "OpSysName": '"Debian"',
    "OpSysShortName": '"Debian"',
}


def slot(settings: Settings, flavor: Flavor) -> Slot:
    raw = {name.upper() for name in settings.policy(flavor.id).pilot.htcondor_config}
    # A pilot shares files with no access point, unless the operator says that it does.
    told = {} if "FILESYSTEM_DOMAIN" in raw else {"FileSystemDomain": '"pilot.invalid"'}
    return describe(settings, flavor, told=told, assumed=_ASSUMED)


def program(slot: Slot, order: Order) -> Program:
    settings = order.settings
    pool = {
        "COLLECTOR_HOST": ", ".join(settings.collectors or ()),
        "CCB_ADDRESS": ", ".join(settings.ccb or ()),
        "STARTD_NAME": f"{order.pilot.name}@$(FULL_HOSTNAME)",
        # Changes are sent at once. This is how soon a restarted collector learns of an idle pilot.
        "UPDATE_INTERVAL": str(min(max(5, int(order.idle_timeout / 3)), 300)),
    }
    attributes = merge(slot.told, order.attributes())
    env = {
        "PILOT_CONFIG": condor_config.text(
            pool, condor_config.slot_settings(attributes, order), settings.htcondor_config
        ),
        "PILOT_GPUS": str(order.shape.gpus),
        "PILOT_CONTAINERS": settings.containers,
        **condor_config.limits(order),
    }
    if settings.cvmfs_repositories:
        env["PILOT_CVMFS"] = " ".join(settings.cvmfs_repositories)
    if not order.shape.gpus:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # else NVIDIA's runtime may show it every GPU of the node
    return Program(
        image=settings.image or "",
        env=env,
        token_path="/etc/pilot/token",
        token_path_env="PILOT_TOKEN_FILE",
        scratch_path="/pilot",
        deadline=condor_config.deadline(order),
        grace=math.ceil(settings.grace_period),
        user=10000,
        command=("/usr/bin/tini", "-s", "--", "/usr/local/lib/pilot/run"),
        containers=settings.containers != "off",
    )
