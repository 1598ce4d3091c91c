"""Times one plan, with whichever version of the package is on the path. See `benchmarks.planning`."""

import inspect
import json
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from provisioner import planning
from provisioner.config.loading import validate
from provisioner.model import Fit, Flavor, JobClass, Observation, PoolView, Queue, Shape, Snapshot, Verdict

FLAVORS = 36
SUBMITTERS = 20
NOW = 1.8e9


def snapshot_of(classes: int, sizes: int) -> Snapshot:
    flavors = tuple(Flavor("b", f"f{index}", Shape(64, 2**20, 2**20)) for index in range(FLAVORS))
    jobs = []
    for index in range(classes):
        shape = Shape(1 + index % sizes % 8, 1024 * (1 + index % sizes // 8), 1024)
        fits = {flavor.id: Fit(Verdict.YES, need=shape, shape=shape, reserve=True) for flavor in flavors}
        submitter = f"user{index % SUBMITTERS}"
        jobs.append(JobClass(f"{index:08x}", 1, "ap", first_job=f"{index}.0", submitter=submitter, fits=fits))
    return Snapshot(NOW, (Queue("ap", NOW, tuple(jobs)),), PoolView(), {"b": Observation(flavors)})


def main() -> None:
    flavors: dict[str, Any] = {f"f{index}": {} for index in range(FLAVORS)}
    document = {
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "pilot"},
        "scaling": {"first_burst": 200},
        "backends": {"b": {"type": "kubernetes", "quota": {"pilots": 100}, "flavors": flavors}},
    }
    settings, snapshot = validate(document, Path("x")), snapshot_of(*map(int, sys.argv[1:]))
    # The release had the evidence in `planning`, and gave the previous plan to `learn`.
    is_release = "previous" not in inspect.signature(planning.plan).parameters
    state = import_module("provisioner.planning" if is_release else "provisioner.state")
    previous = [planning.Plan()]
    evidence = state.learn(snapshot, settings, state.Evidence(), *previous * is_release)
    began = time.process_time()
    plan = planning.plan(snapshot, settings, evidence, *previous * (not is_release))
    cpu = time.process_time() - began
    print(json.dumps({"cpu": cpu, "granted": len(plan.grants), "jobs": sum(w.jobs for w in plan.waiting)}))


if __name__ == "__main__":
    main()
