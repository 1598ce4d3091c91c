"""Compares the pilot image with the last release's: its size, and the time from a running pod to its slot.

python -m lab run python -m benchmarks.pilot_start
"""

import re
import statistics
from contextlib import closing
from datetime import datetime

from lab import images, release
from lab.host import run, wait_for
from lab.sandbox import Sandbox
from lab.service import BACKEND

ROUNDS = 9
# A pod's status and a slot's ad have whole seconds only, so the pod and the collector print the times.
TIMED = ["/bin/sh", "-c", "date +%s.%N; exec /usr/bin/tini -s -- /usr/local/lib/pilot/run"]
LOG_TIMES = {"COLLECTOR_DEBUG": "D_SUB_SECOND"}


def seconds_to_slot(image: str) -> float:
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool(LOG_TIMES)
        namespace = sandbox.namespace(pool)
        patch = {"spec": {"containers": [{"name": "htcondor", "command": TIMED}]}}
        backend = {"pod_patch": patch, "flavors": {"cpu": {"spares": {"count": 1}}}}
        service = sandbox.service(pool, namespace)
        service.configure({"pilot": {"image": image}, "backends": {BACKEND: backend}})
        service.command("run", "--once").check_returncode()
        inserted = re.compile(r"^(\S+ \S+) .*Inserting.*slot1@", re.MULTILINE)
        line = wait_for(lambda: inserted.search(pool.log("CollectorLog")), "the slot")
        [pod] = namespace.pods()
        started = float(namespace.logs(pod["metadata"]["name"]).split()[0])
        return datetime.strptime(f"{line[1]} +0000", "%m/%d/%y %H:%M:%S.%f %z").timestamp() - started


def main() -> None:
    both = {"last release": release.pilot(), "this version": images.PILOT}
    tags = {name: image.load() for name, image in both.items()}
    times: dict[str, list[float]] = {name: [] for name in both}
    for _ in range(ROUNDS):
        for name, tag in tags.items():
            times[name].append(seconds_to_slot(tag))
    medians = [statistics.median(seconds) for seconds in times.values()]
    for (name, image), median in zip(both.items(), medians, strict=True):
        size = run("du", "--summarize", "--apparent-size", "--block-size=1M", image.rootfs()).split()[0]
        print(
            f"{name}: {size} MiB unpacked; {median:.2f} s ({min(times[name]):.2f} to {max(times[name]):.2f})"
        )
    print(f"ratio of the median times: {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
