"""Real pilots in real Apptainer, started as interLink and HPK do according to their source code."""

import shlex
import subprocess
from contextlib import contextmanager

from pilot_launcher import Launcher, job

from lab import host, images, recipe, registry, slurm


def apptainer():
    return recipe.APPTAINER.path() / "bin/apptainer"


def write_volume(folder, volume, pool):
    """Only the two kinds that these pods have."""
    folder.mkdir(parents=True, exist_ok=True)
    if "secret" in volume:
        (folder / "token").write_text(pool.pilot_token_file.read_text())
        (folder / "token").chmod(volume["secret"]["defaultMode"])
    else:
        assert "emptyDir" in volume


@contextmanager
def slurm_job(folder, script):
    """It runs as an ordinary account, which owns the job's folder."""
    uid = recipe.USERS[slurm.USER]
    host.run("chown", "-R", f"{uid}:{uid}", folder)
    account = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    # With `exit`, the shell stays. The sandbox knows its processes by a variable that Apptainer drops.
    script = f"cd {folder}; export HOME=$PWD PATH=$PATH:{apptainer().parent}\n{script}\nexit"
    with subprocess.Popen([*slurm.sealed(folder), *account, "bash", "-ec", script]) as process:
        try:
            yield
        finally:
            process.kill()  # the rest ends with the sandbox


def test_a_pilot_reads_its_token_and_variables_as_hpk_passes_them(sandbox, pool, namespace):
    pilots = Launcher(pool, namespace)
    motto = "it's `id` $(id) $HOME"
    backend, launch = pilots.prepare(
        "virtual",
        backend={"hpk": {}, "cpu_request_fraction": 1},
        pilot={"attributes": {"Motto": motto}},
    )
    spec, folder = backend.template(launch)["spec"], sandbox.folder / "pod"
    [container] = spec["containers"]
    for volume in spec["volumes"]:
        write_volume(folder / volume["name"], volume, pool)
    assert (folder / "token/token").stat().st_mode & 0o077 == 0
    (folder / "env").write_text("".join(f"{each['name']}='{each['value']}'\n" for each in container["env"]))
    binds = ",".join(f"{folder / each['name']}:{each['mountPath']}" for each in container["volumeMounts"])
    uid = container["securityContext"]["runAsUser"]
    # HPK runs this inside a container with --fakeroot, in which the account is root.
    script = f"""unshare --map-root-user {apptainer()} exec --cleanenv --no-mount home --bind {binds} \
        --security uid:{uid},gid:{uid} --userns --env-file env \
        {images.PILOT.rootfs()} {shlex.join(launch.program.command)}"""

    cluster = pool.submit(job("true", job_machine_attrs="Motto"))
    with slurm_job(folder, script):
        assert pilots.completed(cluster)["MachineAttrMotto0"] == motto


def as_the_slurm_plug_in(pod, container, folder, pool):
    """A line of interLink's job script. It ignores the subPath of an emptyDir, and quotes no annotation."""
    volumes, binds = {volume["name"]: volume for volume in pod["spec"]["volumes"]}, []
    for mount in container["volumeMounts"]:
        volume, mode = volumes[mount["name"]], "ro" if mount.get("readOnly") else "rw"
        kind, key = ("secrets", "/token") if "secret" in volume else ("emptyDirs", "")
        write_volume(source := folder / kind / mount["name"], volume, pool)
        binds.append(f"--bind {source}{key}:{mount['mountPath']}{key}:{mode}")
    env = folder / f"{container['name']}.env"
    env.write_text("".join(f"{each['name']}={shlex.quote(each['value'])}\n" for each in container["env"]))
    more = pod["metadata"]["annotations"].get("slurm-job.vk.io/singularity-mounts", "")
    return (  # the node has no FUSE
        f"{apptainer()} exec --nv --no-eval --containall --unsquash {more} --env-file {env} {' '.join(binds)}"
        f" {container['image']} {shlex.join(container['command'])}"
    )


def test_a_job_runs_in_its_own_image_as_interlink_starts_the_pod(sandbox, pool, namespace):
    pilots, image = Launcher(pool, namespace), registry.image("entrypoint")
    config = {"Site": '"$ENV(SITE)"', "STARTD_ATTRS": "$(STARTD_ATTRS) Site"}
    trust = {"slurm-job.vk.io/singularity-mounts": f"--bind {registry.TRUSTED_AT}"}
    backend, launch = pilots.prepare(
        "virtual",
        backend={"interlink": {}, "cpu_request_fraction": 1, "annotations": trust, "env": {"SITE": "far"}},
        pilot={
            "image": str(images.PILOT.rootfs()),
            "job_images": [registry.PATTERN],
            "htcondor_config": config,
        },
        image=image,
    )
    pod, folder = backend.template(launch), sandbox.folder / "pod"
    containers = [*pod["spec"]["initContainers"], *pod["spec"]["containers"]]
    lines = [as_the_slurm_plug_in(pod, container, folder, pool) for container in containers]

    script = "echo $GREETING $ENTERED; test -s /etc/services -a ! -e /usr/bin/python3"
    cluster = pool.submit(
        job(script, docker_image=image, transfer_executable="false", output="out", job_machine_attrs="Site")
    )
    with slurm_job(folder, "\n".join([f"export workingPath={folder}", *lines])):
        assert pilots.completed(cluster)["MachineAttrSite0"] == "far"
    assert (pool.schedd.home() / "out").read_text() == "hello yes\n"
