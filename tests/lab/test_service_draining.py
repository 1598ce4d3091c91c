"""The service asks real pilots to drain: unneeded ones, outdated ones, and those that must make room."""

from pilot_launcher import job
from queues import (
    backend,
    exit_record,
    jobs,
    let_cycles_pass,
    name,
    pilots,
    stored,
    wait_for_history,
    wait_for_reasons,
)

from lab.host import wait_for

AUTO = {"pilot": {"idle_timeout": "auto"}}
UNTIL_TOLD = job("until [ -e /tmp/go ]; do sleep 0.2; done", request_memory="1G")  # it fills its pilot


def requests(namespace):
    """The reason of each pod that has been asked to drain."""
    found = {
        name(pod): pod["metadata"]["annotations"].get("pilot-provisioner/drain") for pod in pilots(namespace)
    }
    return {pod: reason for pod, reason in found.items() if reason}


def busy_pilots(pool, count):
    def found():
        names = {slot["PilotName"] for slot in pool.slots('Activity == "Busy"')}
        return len(names) == count and names

    return wait_for(found, f"{count} busy pilots")


def end_job(namespace, pilot):
    namespace.kubectl("exec", pilot, "--", "touch", "/tmp/go")


def ending(namespace, pilot):
    wait_for(lambda: namespace.get("Pod", pilot)["status"]["phase"] == "Succeeded", f"{pilot} to end")
    record = exit_record(namespace.get("Pod", pilot))
    return record["cause"], record["jobs_run"]


def test_a_closed_backend_finishes_its_job_and_an_unneeded_pilot_leaves_early(pool, namespace, service):
    pool.submit(UNTIL_TOLD)
    service.configure(AUTO).start()
    [first] = busy_pilots(pool, 1)
    service.reload(backend(drain=True))
    wait_for(lambda: pool.slots("GLIDEIN_ToRetire <= time()"), "the pilot to take no more jobs")
    assert requests(namespace) == {first: "setting"}
    pool.submit(jobs(1))
    wait_for_reasons(service, paused=1)

    service.kill()  # the request needs no service
    end_job(namespace, first)
    assert ending(namespace, first) == ("drained", 1)
    assert [ad["NumJobStarts"] for ad in pool.jobs("ClusterId == 2")] == [0]

    service.configure(backend(drain=None)).start()
    assert [ad["NumJobStarts"] for ad in wait_for_history(pool, 2)] == [1, 1]
    [second] = {name(pod) for pod in pilots(namespace)} - {first}
    assert ending(namespace, second) == ("drained", 1)
    assert requests(namespace)[second] == "unneeded"


def test_an_outdated_pilot_drains_once_a_new_one_has_run_a_job(pool, namespace, service):
    pool.submit(UNTIL_TOLD)
    service.configure().start()
    [old] = busy_pilots(pool, 1)
    service.reload(backend(env={"VERSION": "2"}))
    wait_for(lambda: [row["outdated"] for row in service.status()["live"]] == [True], "the reload")
    let_cycles_pass(service, 3)
    assert requests(namespace) == {}

    pool.submit(jobs(1))
    assert wait_for(lambda: requests(namespace), "a request") == {old: "outdated"}
    end_job(namespace, old)
    assert ending(namespace, old) == ("drained", 1)
    assert [ad["NumJobStarts"] for ad in wait_for_history(pool, 2)] == [1, 1]


def test_pilots_on_a_cordoned_node_are_asked_if_nodes_may_be_listed(pool, namespace, service):
    """The nodes are made up, since other tests use the real one."""
    flavors = {zone: {"node_selector": {"zone": f"{namespace.name}-{zone}"}} for zone in ("a", "b")}
    nodes = {zone: namespace.add_node(zone, flavor["node_selector"]) for zone, flavor in flavors.items()}
    for zone in flavors:
        pool.submit(jobs(1, f'requirements = PilotFlavor == "{zone}"'))
    service.configure(backend(flavors=flavors, tolerations=[namespace.toleration])).json("run", "--once")
    wait_for(lambda: sum("nodeName" in pod["spec"] for pod in pilots(namespace)) == 2, "two bound pods")
    [on_a] = [name(pod) for pod in pilots(namespace) if stored(pod, "flavor") == "a"]
    namespace.kubectl("cordon", nodes["a"])
    assert service.json("plan")["drains"] == []

    namespace.allow_nodes()
    wait_for(lambda: service.json("run", "--once")["drains"], "a plan with a request")
    assert requests(namespace) == {on_a: "cordoned"}
