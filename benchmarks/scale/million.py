"""Ten times the jobs. There are no pilots, whose fixed cost would make the ratio look better."""

from benchmarks.scale import load
from benchmarks.scale.cycles import CLASSES, HTCONDOR, JOBS
from benchmarks.scale.results import Results, measure
from lab.host import LabError
from lab.sandbox import Sandbox


def million(sandbox: Sandbox, results: Results, size: float) -> None:
    pool = sandbox.pool(HTCONDOR)
    pool.stop("negotiator", "TERM")
    service = sandbox.service(pool, sandbox.namespace(pool))
    service.configure({"backends": {"lab": {"quota": {"pilots": 0}}}})
    queues = {pool.schedd: round(JOBS * size), pool.add_schedd("ap2"): round(10 * JOBS * size)}
    for schedd, jobs in queues.items():
        load.submit_by_restart(schedd, jobs, CLASSES)
    found = []
    for schedd, jobs in queues.items():
        service.configure({"pool": {"schedds": schedd.name, "timeout": "2m"}})
        found.append(measure("ours", "steady", service.settings_file, schedd.folder, "true"))
        results.show("no pilots", found[-1])
        if found[-1]["jobs"] != jobs:
            raise LabError(f"it should have seen {jobs} jobs")
    results.tenfold(*found)
