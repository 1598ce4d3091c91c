"""The profile of the image in images/pilot."""

import math

from provisioner import image_names, slot_names
from provisioner.config.settings import Settings
from provisioner.model import Account, Flavor, OtherImage, Program
from provisioner.pilot import condor_config, made_for
from provisioner.pilot.slot import PilotSpec, SlotAttributes, slot_attributes

_PROGRAMS = "/usr/local/lib/pilot"
_TREE = "/.pilot"  # the programs of the tree find their libraries only here
# These give a job's uid a name, with any C library. HTCondor's curl_plugin crashes without /etc/services.
_FILES_OF_TREE = ("etc/passwd", "etc/group", "etc/services", "etc/nsswitch.conf")
_ASSUMED = {"CondorVersion": '"$CondorVersion: 23.9.6 2024-08-08 $"'}
_METHODS = "box,https,gdrive,dav,davs,http,onedrive,data,ftp,file,s3,gs"
_METHODS_OF_TREE = "https,dav,davs,http,data,ftp,file,s3,gs"
_PROXY_VARIABLES = " ".join(
    f"{kind}_proxy {kind.upper()}_PROXY" for kind in ("http", "https", "ftp", "all", "no")
)
_SYSTEM = {
    "OpSysAndVer": '"Debian13"',
    "OpSysMajorVer": "13",
    "OpSysName": '"Debian"',
    "OpSysShortName": '"Debian"',
}


def slot(settings: Settings, flavor: Flavor, *, in_job_image: bool = False) -> SlotAttributes:
    policy = settings.policy(flavor.id)
    has_base = bool(policy.pilot.base_image) and not in_job_image
    methods = _METHODS_OF_TREE if has_base or in_job_image else _METHODS
    # A pilot in a job's image shows the system of the pilot image, as the host of a container would.
    assumed = {**_ASSUMED, "HasFileTransferPluginMethods": f'"{methods}"', **({} if has_base else _SYSTEM)}
    start = [*made_for.START_IN_IMAGE] if in_job_image else []
    if policy.flavor.as_user:
        assumed[slot_names.AS_USER] = "true"
        start += made_for.START_AS_USER
    configured = made_for.IN_IMAGE if in_job_image else None
    return slot_attributes(settings, flavor, assumed=assumed, configured=configured, start=start)


def program(slot: SlotAttributes, spec: PilotSpec) -> Program:
    settings, job_image = spec.settings, spec.pilot.made_for.image
    grace = math.ceil(settings.grace_period)
    config = {**condor_config.addresses(spec), "STARTD_NAME": f"{spec.pilot.name}@$(FULL_HOSTNAME)"}
    config["JOB_INHERITS_STARTER_ENVIRONMENT"] = f"$(JOB_INHERITS_STARTER_ENVIRONMENT) {_PROXY_VARIABLES}"
    # The remainder of the grace period is for killing a job, and for telling its schedd.
    env = condor_config.environment(slot, spec, config, vacate_time=max(grace // 3, grace - 20))
    env["PILOT_NAME"] = spec.pilot.name
    if settings.separate_users:
        env["PILOT_SEPARATE_USERS"] = "true"
    if settings.cvmfs_repositories:
        env["PILOT_CVMFS"] = " ".join(settings.cvmfs_repositories)
    if job_image:
        env |= {"PILOT_JOB_IMAGE": job_image, "PILOT_CONTAINERS": "off"}
    if spec.account:
        env |= _of_account(spec.account)
    inside = _other_image(job_image or settings.base_image, spec.account, is_of_job=bool(job_image))
    return Program(
        image=settings.image or "",
        env=env,
        token_path="/etc/pilot/token",
        token_path_env="PILOT_TOKEN_FILE",
        scratch_path="/pilot",
        deadline=condor_config.deadline(spec),
        grace=grace,
        user=0 if settings.separate_users else spec.account.uid if spec.account else 10000,
        command=(f"{_TREE}/start",) if inside else ("/usr/bin/tini", "-s", "--", f"{_PROGRAMS}/run"),
        containers=env["PILOT_CONTAINERS"] != "off",
        separate_users=settings.separate_users,
        drain_path_env="PILOT_DRAIN_FILE",
        inside=inside,
        account=spec.account,
    )


def _other_image(image: str | None, account: Account | None, *, is_of_job: bool) -> OtherImage | None:
    if not image:
        return None
    install = [f"{_PROGRAMS}/install-tree"]
    if account:
        install += (f"{name}={value}" for name, value in _of_account(account).items())
    if is_of_job and (name := image_names.parse(image)):
        install.append(image := name.pulled)
    credentials = "PILOT_REGISTRY_CREDENTIALS" if is_of_job else ""
    return OtherImage(
        image, _TREE, tuple(install), credentials, {f"/{file}": file for file in _FILES_OF_TREE}
    )


def _of_account(account: Account) -> dict[str, str]:
    return {
        "PILOT_USER": account.name,
        "PILOT_UID": str(account.uid),
        "PILOT_GID": str(account.gid),
        "PILOT_GROUPS": " ".join(map(str, account.groups)),
        "PILOT_HOME": account.home,
    }
