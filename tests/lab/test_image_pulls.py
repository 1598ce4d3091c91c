"""Jobs whose images come from a real registry: by the kubelet, by Apptainer in a pilot, and on Slurm."""

import pytest
from pilot_launcher import Launcher
from queues import backend, pilots, stored, wait_for_history

from lab import images, node, registry, release
from lab.host import wait_for
from lab.slurm import Slurm


def submit(pool, image, script="true", *more, docker=False):
    """The script has no quotes."""
    named = f"docker_image = {image}" if docker else f"container_image = docker://{image}"
    lines = [named, *more, "executable = /bin/sh", "transfer_executable = false"]
    sizes = [
        "request_memory = 128M",
        "request_disk = 64M",
        "output = $(Cluster).out",
        "error = $(Cluster).err",
    ]
    return pool.submit("\n".join([*lines, f"arguments = \"-c '{script}'\"", *sizes, "queue"]))


def output(pool, cluster):
    return (pool.schedd.home() / f"{cluster}.out").read_text()


def wait_for_reason(service, cluster, reason, *words):
    def explained():
        [row] = service.get(f"/explain?job={cluster}.0").json().get("waiting") or [{}]
        assert row.get("reason") == reason and all(word in row["detail"] for word in words), row
        return True

    wait_for(explained, f"job {cluster} to wait for {reason}")


def test_a_failed_pull_pauses_only_the_jobs_that_name_the_image(pool, namespace, service):
    # The node asks the registry for `latest` each time, so an earlier pull cannot hide a refusal.
    private = registry.image("entrypoint", private=True, tag="latest")
    refused, missing = registry.image("busybox", private=True, tag="latest"), registry.image("musl", tag="2")
    secrets = ["not-made", registry.add_pull_secret(namespace, "entrypoint")]
    service.configure(backend(**registry.trust(namespace), image_pull_secrets=secrets))
    service.configure({"pilot": {"job_images": [registry.PATTERN]}, "scaling": {"first_pause": "1h"}}).start()
    waiting = [submit(pool, image) for image in (missing, refused, f"{registry.PUBLIC}0/busybox")]
    wait_for_reason(service, waiting[0], "image_failing", missing, "not found")
    wait_for_reason(service, waiting[1], "image_failing", refused, "no basic auth credentials")
    wait_for_reason(service, waiting[2], "image_not_allowed")
    assert "not found" in service.command("explain", f"{waiting[0]}.0").stdout

    # Only the registry can say that this image has an entry point.
    good = submit(pool, private, "greet you; env; cat /proc/mounts", docker=True)
    pool.submit("executable = /bin/true\nqueue")
    wait_for_history(pool, 2)
    assert output(pool, good).startswith("hello you (entered)\n")
    assert "registries" not in output(pool, good)
    assert sorted(job["ClusterId"] for job in pool.jobs("JobStatus == 1")) == waiting
    [pod] = [pod for pod in pilots(namespace) if pod["spec"]["containers"][0]["image"] == private]
    assert stored(pod, "job-image") == private


def test_an_image_that_is_not_listed_runs_in_apptainer(pool, namespace, service):
    namespace.enforce("privileged")
    pilot = {"containers": "required", "job_images": [r"registry\.example\.org/.*"]}
    service.configure(backend(**registry.trust(namespace), flavors={"three": {"shapes": [{"cpus": 3}]}}))
    service.configure({"pilot": pilot} | backend(quota={"pilots": 1})).start()
    public, private = registry.image("musl"), registry.image("musl", private=True)
    script = "hello; echo $PWD ${APPTAINER_NAME:+Apptainer}"
    login = f"APPTAINER_DOCKER_USERNAME={registry.USER} APPTAINER_DOCKER_PASSWORD={registry.PASSWORD}"
    submit(pool, private)
    good = [
        submit(pool, private, script, f'environment = "{login}"'),
        submit(pool, public, script, docker=True),
    ]
    [held] = wait_for(lambda: pool.jobs("JobStatus == 5"), "the job without a password to be held", 90)
    assert f"cannot pull docker://{private}" in held["HoldReason"] and "auth" in held["HoldReason"]
    wait_for_history(pool, 2)
    assert [output(pool, cluster) for cluster in good] == ["hello from musl\n/srv Apptainer\n"] * 2
    assert [pod["spec"]["containers"][0]["image"] for pod in pilots(namespace)] == [images.PILOT.load()]


@pytest.fixture
def slurm(sandbox):
    return Slurm(sandbox.folder / "slurm").start()


def test_slurm_runs_pilots_in_a_base_image_and_in_jobs_images(pool, service, slurm):
    private, missing = registry.image("entrypoint", private=True), registry.image("musl", tag="2")
    login = slurm.home / ".apptainer/docker-config.json"
    slurm.run("mkdir", str(login.parent))
    login.write_text(registry.login())
    base_image, pilot_image = registry.image("musl"), str(images.PILOT.rootfs())
    table = slurm.backend_settings(pool.pilot_token_file) | {
        "pilot": {"image": pilot_image, "base_image": base_image, "job_images": [registry.PATTERN]},
        "apptainer_options": [f"--bind={registry.TRUSTED_AT}", "--unsquash"],  # the node has no FUSE
    }
    service.configure({"backends": {"lab": None, "hpc": table}, "scaling": {"first_pause": "1h"}}).start()
    paused = submit(pool, missing)
    in_own = submit(pool, private, "greet you; env; cat /proc/mounts")
    in_base = pool.submit(
        "executable = /bin/hello\ntransfer_executable = false\noutput = $(Cluster).out\nqueue"
    )
    wait_for_history(pool, 2)
    assert output(pool, in_base) == "hello from musl\n"
    assert output(pool, in_own).startswith("hello you (entered)\n")
    assert "registries" not in output(pool, in_own)
    wait_for_reason(service, paused, "image_failing", "manifest unknown")


def test_the_last_releases_image_is_named_as_too_old(pool, namespace):
    launcher = Launcher(pool, namespace)
    launcher.launch("old", pilot={"image": release.pilot().load(), "base_image": node.PAUSE_IMAGE})
    assert launcher.observed_ending("old").detail.startswith("the pilot image is too old")
