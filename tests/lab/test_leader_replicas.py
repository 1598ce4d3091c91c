"""Replicas outside the cluster, as under systemd."""

import signal
import time

from queues import wait_for_readings

from lab.host import wait_for


def test_a_leader_that_was_frozen_launches_nothing_and_one_that_stops_gives_up_the_lease(
    sandbox, pool, namespace
):
    def replica(name, quota):
        # No node takes these pods, so they stay queued.
        backend = {"labels": {"replica": name}, "quota": {"pilots": quota}, "node_selector": {"no": "node"}}
        changes = {
            "service": {"leader_election": "lab"},
            "pilot": {"image": "none"},
            "backends": {"lab": backend},
        }
        return sandbox.service(pool, namespace).configure(changes).start()

    def launched():
        return sorted(pod["metadata"]["labels"]["replica"] for pod in namespace.pods())

    # With its larger quota, the first replica has launches to make whenever it believes that it leads.
    first = replica("first", 3)
    wait_for(lambda: first.status()["acting"], "the first replica to lead")
    second = replica("second", 1)
    assert not wait_for(second.status, "the second replica's first cycle")["acting"]

    first.send(signal.SIGSTOP)
    pool.submit("executable = /bin/true\nqueue 10")
    wait_for(launched, "the second replica to take over")
    resumed = time.time()
    first.send(signal.SIGCONT)
    wait_for(lambda: first.status()["time"] > resumed + 3, "the first replica to go on for some cycles")
    wait_for(lambda: sum(group["granted"] for group in first.status()["groups"]) == 2, "it to want pilots")
    assert launched() == ["second"]
    wait_for(lambda: "no longer the leader" in first.log(), "it to say so")

    wait_for_readings(second)  # it keeps the lease while it has not seen a pilot that it launched
    [held] = namespace.list("Lease")
    assert second.stop() == 0
    [left] = namespace.list("Lease")
    assert left["spec"].get("holderIdentity") != held["spec"]["holderIdentity"]
    wait_for(lambda: "first" in launched(), "the first replica to lead again")
