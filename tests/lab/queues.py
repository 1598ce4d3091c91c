"""What the tests of the service share: jobs to submit, and ways to read what became of them."""

import json
import time
from collections import Counter

from lab.host import wait_for

NOWHERE = {"node_selector": {"example.org/nowhere": "true"}}  # pods stay Pending
LEAVING = {"pilot": {"idle_timeout": "25s"}}  # soon, but not before a match that a stall has delayed
OURS = "app.kubernetes.io/managed-by=pilot-provisioner"


def jobs(count=1, *lines, seconds=1):
    return "\n".join(["executable = /bin/sleep", f"arguments = {seconds}", *lines, f"queue {count}"])


def backend(**keys):
    return {"backends": {"lab": keys}}


def reasons(report):
    """Idle jobs by reason."""
    found = Counter()
    for group in report["groups"]:
        assert sum(row["jobs"] for row in group["waiting"]) == group["idle_jobs"]
        found.update({row["reason"]: row["jobs"] for row in group["waiting"]})
    for row in report["unserved"]:
        found[row["reason"]] += row["idle_jobs"]
    return dict(found)


def wait_for_reasons(service, **expected):
    def reached():
        report = service.status()
        assert reasons(report) == expected
        return report

    return wait_for(reached, f"jobs to wait for {expected}")


def wait_for_readings(service):
    """The first report for which every source has answered since now."""
    since = time.time()

    def fresh():
        report = service.status()
        assert "schedd" in {source["kind"] for source in report["sources"]}
        assert all(s["ok"] and report["time"] - s["age_s"] > since for s in report["sources"])
        return report

    return wait_for(fresh, "every source to be read")


def let_cycles_pass(service, count):
    """Gives a wrong action its chance. It implies no right one: cycles wait for no slow reading or launch."""
    times = set()
    wait_for(lambda: times.add(service.status()["time"]) or len(times) > count, f"{count} cycles")


def pilots(namespace, phase=""):
    return namespace.pods(OURS, phase=phase)


def settled_pilots(service, namespace, count, cycles=3):
    """The pods, once there are so many and some cycles have changed nothing. One too many fails at once."""
    wait_for(lambda: len(pilots(namespace)) >= count, f"{count} pods")
    let_cycles_pass(service, cycles)
    found = pilots(namespace)
    assert len(found) == count
    return found


def name(pod):
    return pod["metadata"]["name"]


def stored(pod, key):
    metadata = pod["metadata"]
    return {**metadata["annotations"], **metadata["labels"]}[f"pilot-provisioner/{key}"]


def exit_record(pod):
    return json.loads(pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"])


def wait_for_history(schedd, count):
    done = wait_for(
        lambda: len(found := schedd.history("JobStatus == 4")) >= count and found, f"{count} jobs"
    )
    assert [job["ExitCode"] for job in done] == [0] * len(done)
    return done
