"""How a pilot is written as a Slurm job."""

import math
import re
from shlex import join, quote

from provisioner.backend import Launch, OtherImage, Rejected
from provisioner_slurm.reading import INSTALLING
from provisioner_slurm.settings import EARLY_SIGNAL, SlurmSettings

# With --containall these are the pilot's own, so it may count and delete jobs' files there.
_PRIVATE = {"PILOT_PRIVATE_DIRECTORIES": "/tmp /var/tmp /dev/shm"}
_DRAIN_PATH = "/etc/pilot/drain"
_LOGINS = "/etc/pilot-registries"


def minutes(launch: Launch, settings: SlurmSettings) -> int:
    """The job's time limit."""
    if limit := settings.options(launch.pilot.group.flavor).time_limit:
        return math.floor(limit / 60)
    return math.ceil((launch.program.deadline + launch.program.grace + EARLY_SIGNAL) / 60)


def sbatch_command(launch: Launch, settings: SlurmSettings, folder: str) -> str:
    group, program = launch.pilot.group, launch.program
    options = settings.options(group.flavor)
    values = {
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "job-name": launch.pilot.name,
        "chdir": folder,
        "output": f"{folder}/output",
        "open-mode": "append",
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": group.shape.cpus,
        "mem": "0" if options.exclusive else f"{group.shape.memory_mib + options.memory_overhead}M",
        "gres": group.shape.gpus and f"{settings.flavors[group.flavor].gres()}:{group.shape.gpus}",
        "time": minutes(launch, settings),
        "signal": f"B:TERM@{program.grace}",
        "exclude": ",".join(node for node in launch.avoid_nodes if re.fullmatch(r"[\w.-]+", node)),
        "export": "NONE",  # the service's environment may hold other backends' credentials
    }
    others = []
    for option in options.sbatch_options:
        key, _, value = option.removeprefix("--").partition("=")
        if key in ("gres", "exclude") and value:  # given twice, one list would replace the other
            values[key] = f"{values[key]},{value}" if values[key] else value
        else:
            others.append(option)
    words = [f"--{key}={value}" for key, value in values.items() if value]
    words += ["--no-requeue", *["--exclusive"] * options.exclusive, *others]
    return join(["sbatch", "--parsable", *words])


def image_source(image: str) -> str:
    return image if image.startswith("/") or "://" in image else f"docker://{image}"


def batch_script(launch: Launch, settings: SlurmSettings, folder: str) -> str:
    program = launch.program
    if program.files or not program.command:
        raise Rejected('this image needs a writable root file system; use profile = "native"')
    options = settings.options(launch.pilot.group.flavor)
    scratch = quote(options.scratch_dir) if options.scratch_dir else '"${TMPDIR:-/tmp}"'
    gpus = launch.pilot.group.shape.gpus
    env, files = {**program.env, **_PRIVATE}, {"token": program.token_path}
    if program.drain_path_env:
        env[program.drain_path_env] = files["drain"] = _DRAIN_PATH
    if other := program.inside:
        # That image may have no `env`. With --no-eval, Apptainer passes these variables on unchanged.
        before = [f"APPTAINERENV_{key}={quote(value)}" for key, value in env.items()]
        if gpus:
            before += [
                "env",
                '${CUDA_VISIBLE_DEVICES+"APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"}',
            ]
        tree = {"": other.tree_path} | {file: path for path, file in other.files.items()}
        image = [
            *(f'--bind "$work/tree/"{quote(f"{file}:{path}:ro")}' for file, path in tree.items()),
            join(["--no-eval", *options.apptainer_options, image_source(other.image)]),
        ]
    else:
        before = []
        image = [
            join([*options.apptainer_options, image_source(program.image)]),
            # Apptainer's own ways to set a variable split it at commas, or evaluate it.
            'env ${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"}' if gpus else "env",
            *(quote(f"{key}={value}") for key, value in env.items()),
        ]
    arguments = [
        *before,
        f"{quote(settings.apptainer)} exec --containall{' --nv' if gpus else ''}",
        f'--workdir "$work/tmp" --bind "$work/scratch":{quote(program.scratch_path)}',
        f"--pwd {quote(program.scratch_path)}",
        *(f"--bind {quote(f'{folder}/{name}:{path}:ro')}" for name, path in files.items()),
        *image,
        join(program.command),
    ]
    container = " \\\n  ".join(arguments)
    return f"""\
#!/bin/bash
folder={quote(folder)}
# The pilot was removed before this job started, and Slurm has made its folder again for the output.
[[ -e $folder/identity ]] || {{ echo withdrawn >"$folder/claim"; exit 0; }}
# This job and a withdrawal both try to make this file. Only one can.
(set -C; echo "started $(date +%s) $SLURMD_NODENAME" >"$folder/claim") || exit 0
delete() {{ chmod -R u+rwX "$1"; rm -rf "$1"; }}
finish() {{
  echo "$? $(date +%s)${{stage:+ $stage}}" >"$folder/exit"
  rm -f "$folder/token"
  exec 9>&-
  [[ -z $work ]] || delete "$work" 2>/dev/null
}}
work= stage={INSTALLING if other else ""}
trap finish EXIT
trap 'exit 143' TERM
{options.setup}
# A job that was killed has left its folder, with a copy of the token. A job that runs has locked its own.
# The lock may be known only on its node, so the folder has the node's name.
stem=pilot.$SLURM_CLUSTER_NAME.$SLURMD_NODENAME
for old in {scratch}/"$stem".????????; do
  [[ -O $old && ! -L $old && -f $old/lock ]] && {{ flock -n 9 9>>"$old/lock" && delete "$old"; }} 2>/dev/null
done
work=$(mktemp -d -p {scratch} "$stem.XXXXXXXX") && mkdir "$work/scratch" "$work/tmp" || exit
exec 9>"$work/new" && flock -n 9 2>/dev/null && mv "$work"/{{new,lock}}
# A site's default mounts could show the state folder to the pilot's jobs.
unset {{APPTAINER,SINGULARITY}}_{{BIND,BINDPATH,MOUNT}}
{_install(other, launch, settings) if other else ""}{container} &
pilot=$!
trap 'kill -TERM $pilot; interrupted=1' TERM
while interrupted=; wait $pilot; code=$?; [[ $interrupted ]]; do :; done
exit $code
"""


def _install(other: OtherImage, launch: Launch, settings: SlurmSettings) -> str:
    """Lines that copy HTCondor from the pilot image into $work/tree."""
    options = settings.options(launch.pilot.group.flavor).apptainer_options
    variables = [f"{other.credentials_env}={_LOGINS}"] if other.credentials_env else []
    command = join([*options, image_source(launch.program.image), "env", *variables, *other.install])
    lines = f"""\
mkdir "$work"/{{tree,install,logins}} || exit
cp ~/.apptainer/docker-config.json ~/.docker/config.json "$work/logins" 2>/dev/null
{quote(settings.apptainer)} exec --containall --workdir "$work/install" --pwd / \\
  --bind "$work/tree":{quote(other.tree_path)} --bind "$work/logins":{_LOGINS}:ro \\
  {command} || exit
rm -rf "$work"/{{install,logins}}
stage=
"""
    if launch.pilot.made_for.image:
        lines += """\
# Apptainer would send these to any registry that a job names.
unset {APPTAINER_,SINGULARITY_,}DOCKER_{USERNAME,PASSWORD}
"""
    return lines
