"""A backend that is renamed while the service runs."""

from lab.host import wait_for


def test_a_renamed_backend_keeps_its_quota_and_withdraws_the_old_pilots(pool, namespace, service):
    def pods():
        return {pod["metadata"]["name"] for pod in namespace.pods()}

    def warned():
        return any('backend name "lab"' in warning for warning in service.status()["warnings"])

    table = {"node_selector": {"no": "node"}, "quota": {"pilots": 2}}
    service.configure({"pilot": {"image": "none"}, "backends": {"lab": table}}).start()
    pool.submit("executable = /bin/true\nqueue 10")
    wait_for(lambda: len(pods()) == 2, "the quota to be full")
    before = pods()

    service.reload({"backends": {"lab": None, "campus": service.settings["backends"]["lab"]}})
    wait_for(warned, "the warning about the old name")
    cycles = set()
    wait_for(lambda: cycles.add(service.status()["time"]) or len(cycles) > 3, "three more cycles")
    assert pods() == before

    pool.condor("condor_rm", "-all")
    wait_for(lambda: not pods() and not warned(), "the old pilots to be withdrawn")
