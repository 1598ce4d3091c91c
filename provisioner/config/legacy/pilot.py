"""The [pilot] table, much of which the legacy provisioner keeps in `envs_dict`."""

import re
from typing import get_args

from provisioner.config.legacy.common import FILL_IN, Conversion, joined, words
from provisioner.config.pilot import OSG_NAMES, OsgPool
from provisioner.expressions import literal

Env = dict[str, str]

_OSG_POOLS = get_args(OsgPool)
_TRUE = ("y", "yes", "t", "true", "on", "1")
_OURS = re.compile(
    "NUM_CPUS|NUM_GPUS|MEMORY|DISK|K8S_(PROVISIONER_(TYPE|NAME)|NAMESPACE|DOMAIN)|FORCE_K8SNAMESPACE_MATCHING"
    "|PROVISIONER_APPTAINER|PHYSICAL_HOSTNAME"
)
_NOT_OSG = "sfiligoi/prp-portal-wn"
_OSG = re.compile("ospool|osgvo")
_STOCK = re.compile(r"(^|/)(osgvo-docker-pilot|ospool-ep)([:@]|$)")
_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+")


def convert(work: Conversion) -> Env:
    """Returns the variables that remain for the pilots' environment."""
    env = work.ini.pairs("envs_dict")
    for name in list(env):
        if name == "TOKEN" or _JWT.search(env[name]):
            del env[name]
            work.notes.append(f"envs_dict: {name} is left out, as it holds a token; put that in a Secret")
        elif _OURS.fullmatch(name):
            del env[name]
            work.notes.append(f"envs_dict: {name} is left out, since the provisioner sets it for each pilot")
    profile = _image(work, env)
    _attributes(work, env, profile)
    if profile != "native" and _joined_osg(work, env, profile):
        _osg_pool(work, env)
    else:
        _ask_for_pool(work, env, profile)
        _own_pool(work, env)
    _limits(work, env, profile)
    _start(work, env, profile)
    containers = _software(work, env, profile)
    if profile != "native":
        _drop_overridden(work, env, containers)
    if profile == "prp":
        work.out.put("pilot", "prp_domain", work.ini.text("k8s_domain"), "k8s_domain.")
    elif work.ini.text("k8s_domain"):
        work.notes.append('k8s_domain is left out: only profile = "prp" advertises it')
    return env


def _image(work: Conversion, env: Env) -> str:
    key = f"{work.ini.backend}_image"
    image = work.ini.text(key) or (FILL_IN if work.lancium else _NOT_OSG)
    # An image that is derived from OSG's does not start without both names.
    derived = (all(name in env for name in OSG_NAMES) and _NOT_OSG not in image) or _OSG.search(image)
    guess = "osg" if _STOCK.search(image) else "prp" if derived else "native"
    profile = work.options.profile or ("native" if work.lancium else guess)
    if profile == "native" and not work.options.profile:
        why = (
            "on Lancium only the native pilot image runs"
            if work.lancium
            else "this one seems not to be derived from OSG's (if it is, import again with --profile prp)"
        )
        work.out.put_to_do("pilot", "image", image, f"name an image built from images/pilot, since {why}")
    else:
        work.out.put("pilot", "image", image, f"{key}.")
    work.out.put("pilot", "profile", profile, "The kind of image.")
    work.notes.append(
        "a pilot has one partitionable slot, sized to its jobs with no 4 GiB minimum, and is started"
        " only for jobs whose Requirements it meets"
    )
    return profile


def _attributes(work: Conversion, env: Env, profile: str) -> None:
    names = {name: env[name] for name in OSG_NAMES if env.get(name)}
    missing = [name for name in OSG_NAMES if name not in names]
    if missing and profile != "native":
        request = f"give {' and '.join(missing)}, without which this image does not start"
        work.out.put_to_do("pilot", "attributes", names | dict.fromkeys(missing, FILL_IN), request)
    else:
        work.out.put("pilot", "attributes", names, "From envs_dict. Jobs are matched against these.")
    if profile != "native" or work.lancium:  # the stock profiles set these variables again
        for name in OSG_NAMES:
            env.pop(name, None)


def _joined_osg(work: Conversion, env: Env, profile: str) -> bool:
    """Whether the file shows that pilots joined the pool in POOL. A wrong yes sends OSG the token."""
    if profile == "osg":  # the stock image obeys CONDOR_HOST, which the legacy provisioner always sets
        host = env.get("CONDOR_HOST") or work.ini.text("condor_host")
        return "POOL" in env and not host
    return "POOL" in env or bool(_OSG.search(work.ini.text("k8s_image") or ""))


def _ask_for_pool(work: Conversion, env: Env, profile: str) -> None:
    """If the pilots may have joined one of OSG's pools, the settings do not load until the operator says."""
    pool = _named_pool(env)
    if profile == "prp":
        request = (
            "images that are derived from OSG's join one of OSG's pools, but the file does not show that"
            f" this one did. If it did, add POOL:{pool} to envs_dict and import again."
            " To join your collectors, delete this key"
        )
    elif profile == "native" and "POOL" in env and pool in _OSG_POOLS:
        request = (
            f'POOL names OSG\'s "{pool}", which the native image cannot join. To stay in it, import again'
            " with --profile prp, or --profile osg for a stock image."
            " To join your collectors, delete this key"
        )
    else:
        return
    work.out.put("pilot", "osg_pool", FILL_IN, f"TO DO: {request}")
    work.undecided.append(f"[pilot] osg_pool: {request}")


def _named_pool(env: Env) -> str:
    pool = env.get("POOL") or "ospool"
    pool = "ospool" if pool == "prod-ospool" else pool
    return "itb-ospool" if pool == "ospool" and env.get("ITB", "").lower() in _TRUE else pool


def _own_pool(work: Conversion, env: Env) -> None:
    host = env.pop("CONDOR_HOST", "") or work.ini.text("condor_host") or ""
    if "." in env.get("POOL", ""):
        host = env.pop("POOL")
    elif env.pop("POOL", None):
        work.notes.append("envs_dict: POOL is left out; these pilots join [pool] collectors")
    _join(work, env, host)


def _osg_pool(work: Conversion, env: Env) -> None:
    if env.pop("CONDOR_HOST", None):
        work.notes.append("envs_dict: CONDOR_HOST is left out, since the derived image ignored it; see POOL")
    if words(work.ini.text("condor_host") or "") not in ([], work.collectors):
        work.notes.append("condor_host is left out, since the derived image ignored it; see POOL")
    pool = _named_pool(env)
    env.pop("POOL", None)
    syslog = env.pop("ENABLE_REMOTE_SYSLOG", "true").lower() in _TRUE
    if pool not in _OSG_POOLS:
        if "." not in pool:
            work.ini.problems.append(f"envs_dict: POOL must be a host name, or {', '.join(_OSG_POOLS)}")
        _join(work, env, pool)
        return
    work.out.put("pilot", "osg_pool", pool, "POOL, whose default is OSG's production pool.")
    work.out.put("pilot", "osg_remote_syslog", syslog, "ENABLE_REMOTE_SYSLOG: logs are sent to OSG.")
    work.notes.append(
        f'as before, pilots join OSG\'s "{pool}" and present their token to it, whatever [pool] collectors'
        " says; to have them join those collectors, remove [pilot] osg_pool"
    )
    if any([env.pop("CCB_RANGE_LOW", None), env.pop("CCB_RANGE_HIGH", None)]):
        work.notes.append("envs_dict: CCB_RANGE_* is left out, since OSG's pools have brokers of their own")


def _join(work: Conversion, env: Env, host: str) -> None:
    if words(host) != work.collectors:
        work.out.put("pilot", "collectors", words(host), "The pool as pilots reach it.")
    ports = [_number(work, env, name) for name in ("CCB_RANGE_LOW", "CCB_RANGE_HIGH")]
    if all(ports):
        work.out.put("pilot", "ccb_port_range", ports, "CCB_RANGE_LOW and CCB_RANGE_HIGH.")
    else:
        half = "one CCB_RANGE_* without the other is left out; " if any(ports) else ""
        work.notes.append(
            f"{half}pilots use their collectors as CCB brokers; [pilot] ccb = [] turns that off"
        )


def _number(work: Conversion, env: Env, name: str) -> int | None:
    text = env.pop(name, "")
    return work.ini.whole(f"envs_dict: {name}", text) if text else None


def _limits(work: Conversion, env: Env, profile: str) -> None:
    limits = {
        "idle_timeout": ("20m", [("ACCEPT_IDLE_MINUTES", "m"), ("STARTD_NOCLAIM_SHUTDOWN", "s")]),
        "lifetime": ("24h", [("ACCEPT_JOBS_FOR_HOURS", "h"), ("MASTER_PEACEFUL_SHUTDOWN", "s")]),
        "retirement": ("24h", [("RETIREMENT_HOURS", "h")]),
    }
    for key, (value, variables) in limits.items():
        comment = "The default of the image that is derived from OSG's."
        for name, unit in reversed(variables):
            if (number := _number(work, env, name)) is None:
                continue
            if unit == "s" and profile != "native":
                work.notes.append(f"envs_dict: {name} is left out, since this image ignored it")
            elif number == 0:
                work.notes.append(f"envs_dict: {name}:0 is left out, since every pilot has this limit")
            else:
                value, comment = f"{number}{unit}", f"{name}."
        work.out.put("pilot", key, value, comment)


def _start(work: Conversion, env: Env, profile: str) -> None:
    ini, out = work.ini, work.out
    required = ini.expression("additional_requirements")
    required = env.pop("ADDITIONAL_REQUIREMENTS", required)
    parts = {"additional_requirements": required, "GLIDEIN_Start_Extra": env.pop("GLIDEIN_Start_Extra", "")}
    if profile == "prp":
        out.put("pilot", "prp_match_namespace", work.matches_namespace(), "force_k8s_namespace_matching.")
    elif work.matches_namespace():
        parts["force_k8s_namespace_matching"] = work.namespace_rule("TARGET.")
    project = env.pop("OSG_PROJECT_NAME", "")
    if profile != "native":
        out.put("pilot", "osg_project", project, "OSG_PROJECT_NAME.")
    elif project:
        parts["OSG_PROJECT_NAME"] = f"TARGET.ProjectName =?= {literal(project)}"
    start = joined(*parts.values())
    if FILL_IN in start:
        out.put_to_do("pilot", "start", start, f"put the pilots' namespace in place of {FILL_IN}")
    else:
        out.put("pilot", "start", start, ", ".join(key for key in parts if parts[key]) + ".")
    queried = ini.expression("additional_requirements", "htcondor") not in ("", required)
    if (
        queried
        or work.apptainer("htcondor")
        or (work.matches_namespace("htcondor") > work.matches_namespace())
    ):
        comment = "As before, a pilot may run jobs that the job filter leaves out. Remove this to forbid it."
        out.put("pilot", "start_includes_job_filter", False, comment)


def _software(work: Conversion, env: Env, profile: str) -> str:
    """Returns the value of `containers`."""
    out, apptainer = work.out, work.apptainer()
    if apptainer is False or env.get("USE_SINGULARITY") == "no":
        containers = "off"
    elif profile == "prp":
        containers = "required"  # that image exits if its test of Apptainer fails
    else:
        wanted = "singularityimage" in work.ini.expression("additional_requirements", "htcondor").lower()
        containers = "auto" if wanted or apptainer or "USE_SINGULARITY" in env or profile == "osg" else "off"
    out.put("pilot", "containers", containers, "Whether jobs may run in Apptainer.")
    if containers != "off" and not work.lancium:
        work.notes.append("so that Apptainer works, pods ask for unconfined seccomp and AppArmor profiles")
    if profile != "native" and (repositories := words(env.pop("CVMFSEXEC_REPOS", ""))):
        out.put("pilot", "cvmfsexec", True, "CVMFSEXEC_REPOS.")
        out.put("pilot", "cvmfs_repositories", repositories)
    elif not work.lancium:
        out.put("pilot", "cvmfs_repositories", work.cvmfs_repositories, "CVMFS_MOUNTS, and two built in.")
    return containers


def _drop_overridden(work: Conversion, env: Env, containers: str) -> None:
    """Drops the variables that the stock profiles always set themselves."""
    logs = "ENABLE_REMOTE_SYSLOG"  # still there unless the pool is one of OSG's
    if env.pop(logs, "").lower() in _TRUE:
        work.notes.append(f"envs_dict: {logs} is left out; only pilots of an osg_pool send logs to OSG")
    name = "OSG_DEFAULT_CONTAINER_CVMFS" if containers == "off" else "SINGULARITY_DISABLE_PID_NAMESPACES"
    if env.pop(name, "true").lower() not in _TRUE:
        work.notes.append(f'envs_dict: {name} is left out; with containers = "{containers}" it is always on')
