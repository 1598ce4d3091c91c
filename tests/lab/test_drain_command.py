"""`provisioner drain`, as an operator runs it."""

import os
import pty

from pilot_launcher import job
from queues import backend, exit_record, name, pilots, wait_for_history, wait_for_reasons

from lab.host import wait_for


def test_one_pilot_finishes_its_job_and_another_is_evicted(pool, namespace, service):
    pool.submit(job("until [ -e /pilot/go ]; do sleep 0.2; done", queue=2))
    service.configure(backend(flavors={"f": {"shapes": [{"cpus": 1}]}})).start()
    wait_for(lambda: len(pool.slots('Activity == "Busy"')) == 2, "both jobs to run")
    assert service.stop() == 0
    drained, evicted = map(name, pilots(namespace))

    assert service.command("drain", drained, "no-such-pilot").returncode == 2
    assert service.json("drain", "--outdated")["pilots"] == []
    pool.schedd.freeze("schedd")  # which also blocks the negotiator
    result = service.configure({"pool": {"timeout": "10m"}}).command("drain", drained)
    pool.schedd.resume("schedd")
    assert result.returncode == 0 and "1 pilot(s): asked to drain" in result.stdout, result

    service.configure(backend(paused=True) | {"pool": {"timeout": None}}).start()

    def shown():
        rows = {row["name"]: row for row in service.status()["live"]}
        assert {each: row["state"] for each, row in rows.items()} == {drained: "retiring", evicted: "busy"}
        return rows[drained]

    row = wait_for(shown, "the new service to find the request")
    assert (row["image"], row["running_jobs"]) == (service.settings["pilot"]["image"], 1)
    assert "draining (operator)" in service.command("status").stdout

    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal) as stdin:
        keys.write(b"y\n")
        result = service.command("drain", evicted, "--now", stdin=stdin)
    assert result.returncode == 0 and "evict the 1 job(s)" in result.stderr, result
    wait_for(lambda: pool.jobs("JobStatus == 1"), "the evicted job to return to the queue")

    retired = f'PilotName == "{drained}" && GLIDEIN_ToRetire <= time()'
    wait_for(lambda: pool.slots(retired), "the pilot to take no more jobs")
    namespace.kubectl("exec", drained, "--", "touch", "/pilot/go")
    assert [ad["NumJobStarts"] for ad in wait_for_history(pool, 1)] == [1]
    [pod] = wait_for(lambda: [p for p in pilots(namespace, "Succeeded") if name(p) == drained], "its end")
    assert (exit_record(pod)["cause"], exit_record(pod)["jobs_run"]) == ("drained", 1)
    wait_for_reasons(service, paused=1)
    counted = 'provisioner_pilots_drained_total{backend="lab",reason="operator"} 1.0'
    wait_for(lambda: counted in service.get("/metrics").text, "the metric")
