"""How long a pilot takes to start: beside the last release's image, and inside a job's image.

make bench-pilot-start
"""

import os
import re
import statistics
import time
from contextlib import closing
from datetime import datetime

from lab import images, registry, release
from lab.host import run, wait_for
from lab.pool import Pool
from lab.sandbox import Sandbox
from lab.service import BACKEND
from provisioner import pilot as pilots
from provisioner.backend import Group, Launch, MadeFor, Pilot, Shape, make_backend
from provisioner.config.loading import load

ROUNDS = 9
JOB_IMAGES = ("busybox", "debian")
# A pod's status and a slot's ad have whole seconds only, so the pod and the collector print the times.
TIMED = ["/bin/sh", "-c", "date +%s.%N; exec /usr/bin/tini -s -- /usr/local/lib/pilot/run"]
LOG_TIMES = {"COLLECTOR_DEBUG": "D_SUB_SECOND"}


def registered(pool: Pool) -> float:
    """When the pool's first slot reached the collector."""
    inserted = re.compile(r"^(\S+ \S+) .*Inserting.*slot1@", re.MULTILINE)
    line = wait_for(lambda: inserted.search(pool.log("CollectorLog")), "the slot")
    return datetime.strptime(f"{line[1]} +0000", "%m/%d/%y %H:%M:%S.%f %z").timestamp()


def summary(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def seconds_from_running(image: str) -> float:
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool(LOG_TIMES)
        namespace = sandbox.namespace(pool)
        patch = {"spec": {"containers": [{"name": "htcondor", "command": TIMED}]}}
        backend = {"pod_patch": patch, "flavors": {"cpu": {"spares": {"count": 1}}}}
        service = sandbox.service(pool, namespace)
        service.configure({"pilot": {"image": image}, "backends": {BACKEND: backend}})
        service.command("run", "--once").check_returncode()
        at = registered(pool)
        [pod] = namespace.pods()
        return at - float(namespace.logs(pod["metadata"]["name"]).split()[0])


def seconds_from_creation(job_image: str) -> float:
    """For an ordinary pilot, `job_image` is empty."""
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool(LOG_TIMES)
        namespace = sandbox.namespace(pool)
        service = sandbox.service(pool, namespace)
        changes = {
            "pilot": {"job_images": [registry.PATTERN]},
            "backends": {BACKEND: registry.trust(namespace)},
        }
        settings = load(service.configure(changes).settings_file)
        with closing(make_backend(settings, BACKEND)) as backend:
            [flavor] = backend.observe().flavors
            pilot = Pilot("timed", Group(*flavor.id, Shape(1, 512, 256)), made_for=MadeFor(job_image))
            program = pilots.program(settings, flavor, pilot, idle_timeout=600, reserve_above=None)
            created = time.time()
            backend.launch(Launch(pilot, program))
        return registered(pool) - created


def compare_with_release() -> None:
    both = {"last release": release.pilot(), "this version": images.PILOT}
    tags = {name: image.load() for name, image in both.items()}
    times: dict[str, list[float]] = {name: [] for name in both}
    for _ in range(ROUNDS):
        for name, tag in tags.items():
            times[name].append(seconds_from_running(tag))
    print("From a running pod to its slot:")
    for name, image in both.items():
        size = run("du", "--summarize", "--apparent-size", "--block-size=1M", image.rootfs()).split()[0]
        print(f"  {name}: {size} MiB unpacked; {summary(times[name])}")
    old, new = map(statistics.median, times.values())
    print(f"  ratio of the median times: {new / old:.2f}")


def compare_with_job_images() -> None:
    kinds = {"ordinary pilot": "", **{f"in {name}": registry.image(name) for name in JOB_IMAGES}}
    times: dict[str, list[float]] = {name: [] for name in kinds}
    for _ in range(1 + ROUNDS):
        for name, image in kinds.items():
            times[name].append(seconds_from_creation(image))
    print("From a pod's creation to its slot, with the images on the node:")
    ordinary = statistics.median(times["ordinary pilot"][1:])
    for name, (_pulling, *seconds) in times.items():
        print(f"  {name}: {summary(seconds)}; {statistics.median(seconds) - ordinary:+.2f} s")


def main() -> None:
    compare_with_release()
    compare_with_job_images()
    print(f"Load average over the last 5 minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
