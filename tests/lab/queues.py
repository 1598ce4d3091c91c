"""What the tests of the service share: jobs to submit, and ways to read what became of them."""

import json
from collections import Counter

from lab.host import wait_for

NOWHERE = {"node_selector": {"example.org/nowhere": "true"}}  # pods stay Pending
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


def let_cycles_pass(service, count):
    times = set()
    wait_for(lambda: times.add(service.status()["time"]) or len(times) > count, f"{count} cycles")


def pilots(namespace, phase=""):
    return namespace.pods(OURS, phase=phase)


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
