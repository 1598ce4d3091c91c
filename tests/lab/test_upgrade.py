"""The last release runs jobs, this version replaces it, and the release comes back. See docs/upgrading.md.

What is asserted of jobs and pilots comes from the schedd, the API server and Slurm, and not from the service.
"""

import json
import os
import re
import select
import shutil
import socket
from contextlib import ExitStack

import pytest
import tomli
import yaml
from prometheus_client.parser import text_string_to_metric_families
from queues import (
    exit_record,
    let_cycles_pass,
    name,
    pilots,
    stored,
    wait_for_history,
    wait_for_readings,
    wait_for_reasons,
)

from benchmarks.chaos.pod_watch import PodWatch
from lab import cluster, host, images, node, programs, registry, release
from lab.host import CHECKOUT, wait_for
from lab.service import PROGRAM, backend_settings, merge
from lab.slurm import Slurm

SHAPES = [{"cpus": 1, "memory": "512Mi", "disk": "1Gi"}]  # so a pilot runs one job at a time
PATIENT = {"scaling": {"spill_after": "1h"}}  # a queued pilot stays "on its way", however slow the test is
LEAVES = {"idle_timeout": "40s"}


class Job:
    """It connects to the test, and waits until it is told to finish."""

    def __init__(self, pool, server, flavor, lines):
        self.server = server
        script = "exec 3<>/dev/tcp/{}/{}; read <&3".format(*server.getsockname())
        common = ("executable = /bin/bash", f"arguments = \"-c '{script}'\"", "job_machine_attrs = PilotName")
        size = ("request_memory = 128", "request_disk = 10M", f'requirements = PilotFlavor == "{flavor}"')
        self.pool, self.cluster = pool, pool.submit("\n".join([*common, *size, *lines, "queue"]))

    def has_started(self):
        return select.select([self.server], [], [], 0)[0]

    def pilot(self):
        """Waits until it runs."""
        wait_for(self.has_started, f"job {self.cluster} to start")
        [ad] = self.pool.jobs(f"ClusterId == {self.cluster}")
        return ad["MachineAttrPilotName0"]

    def finish(self):
        wait_for(self.has_started, f"job {self.cluster} to start")
        with self.server.accept()[0] as connection:
            connection.sendall(b"\n")


@pytest.fixture
def submit(pool):
    with ExitStack() as stack:

        def job(flavor, *lines):
            return Job(pool, stack.enter_context(socket.create_server((node.ADDRESS, 0))), flavor, lines)

        yield job


def wait_for_states(service, **expected):
    def reached():
        report = service.status()
        assert {state: count for state, count in report["pilots"].items() if count} == expected
        return report

    return wait_for(reached, f"the service to count {expected}")


def wait_for_ending(service, pilot):
    def cause():
        return next((row["cause"] for row in service.status()["ended"] if row["name"] == pilot), None)

    return wait_for(cause, f"{pilot} to end")


def assert_each_ran_once(pool, count):
    assert [(ad["NumJobStarts"], ad["NumShadowStarts"]) for ad in wait_for_history(pool, count)] == [
        (1, 1)
    ] * count


def keys(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(keys(item, f"{path}/{key}") for key, item in value.items()))
    return {path}.union(*(keys(item, path) for item in value)) if isinstance(value, list) else {path}


def interface(service, job, pilot):
    """The routes, JSON keys, metrics and labels that a running service has."""
    found = set()
    for route in ("/", "/page.css", "/page.js", "/chart.js", "/icon.svg", "/healthz", "/readyz"):
        reply = service.get(route)
        found.add(f"{route} {reply.status_code} {reply.headers['Content-Type'].partition(';')[0]}")
    for route in ("/status", f"/explain?job={job.cluster}.0", f"/explain?pilot={pilot}"):
        reply = service.get(route)
        reply.raise_for_status()
        found |= keys(reply.json(), route)
    for family in text_string_to_metric_families(service.get("/metrics").text):
        found.add(f"{family.type} {family.name}")
        found |= {f"{sample.name} {label}" for sample in family.samples for label in sample.labels}
    return found


class Replicas:
    """A replica of each version. Their settings differ only in the port, as if they had two hosts."""

    def __init__(self, sandbox, pool, namespace, settings):
        self.old, self.new = (sandbox.service(pool, namespace) for _ in range(2))
        self.old.program = release.program()
        for each in (self.old, self.new):
            each.settings = merge(settings, {"service": each.settings["service"] | {"poll_interval": "2s"}})
            each.configure()
        self._namespace = namespace

    def hand_over(self, leader, standby):
        def holder():
            [lease] = self._namespace.list("Lease")
            return lease["spec"]["holderIdentity"]

        before = holder()
        let_cycles_pass(standby, 2)
        assert (leader.status()["acting"], standby.status()["acting"], holder()) == (True, False, before)
        assert leader.stop() == 0
        wait_for(lambda: standby.status()["acting"], "the other version to lead")
        assert holder() not in ("", before)


@pytest.fixture
def late_node(namespace):
    """A node selector, and a function that makes the real node match it."""
    label = f"lab/{namespace.name}"
    yield {label: "yes"}, lambda: namespace.patch("Node", node.NAME, {"metadata": {"labels": {label: "yes"}}})
    namespace.patch("Node", node.NAME, {"metadata": {"labels": {label: None}}})


@pytest.fixture
def watch(namespace, monkeypatch):
    """Follows every change to the pods. All count against one quota, `quotas["all"]`."""
    monkeypatch.setattr("benchmarks.chaos.pod_watch.flavor", lambda _: "all")
    watch = PodWatch(namespace)
    yield watch
    watch.close()


def starter_settings(pool, namespace):
    given = (f"--collector={pool.address}", f"--image={release.pilot().load()}")
    settings = tomli.loads(host.run(release.program(), "init", *given))
    for_the_lab = {
        "service": {"leader_election": "cluster"},
        "pool": {"token_file": str(pool.read_token_file)},
        "backends": {"cluster": backend_settings(namespace)},
    }
    return merge(settings, for_the_lab | PATIENT)


def cluster_table(**keys):
    return {"backends": {"cluster": keys}}


def warnings(service, **options):
    checked = service.command("check", "--json", **options)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    rows = json.loads(checked.stdout)["checks"]
    return "\n".join(f"{row['subject']}: {row['problem']}" for row in rows if row["result"] == "warning")


@pytest.mark.timeout(900)
def test_kubernetes(sandbox, pool, namespace, submit, watch, late_node):
    selector, add_node = late_node
    flavors = {
        "stays": {"shapes": SHAPES, "pilot": {"idle_timeout": "20m"}},
        "leaves": {"shapes": SHAPES, "pilot": LEAVES},
        "late": {"shapes": SHAPES, "pilot": LEAVES, "node_selector": selector},
    }
    settings = merge(starter_settings(pool, namespace), cluster_table(flavors=flavors, quota={"pilots": 4}))
    replicas = Replicas(sandbox, pool, namespace, settings)
    old, new, watch.quotas["all"] = replicas.old, replicas.new, 4
    namespace.apply((release.source() / "deploy/rbac.yaml").read_text())

    # The release has a busy pilot, an idle one and a queued one.
    busy_job, first_job, late_job = submit("leaves"), submit("stays"), submit("late")
    old.start()
    busy, idle = busy_job.pilot(), first_job.pilot()
    first_job.finish()
    wait_for_states(old, busy=1, idle=1, queued=1)
    [queued] = map(name, pilots(namespace, "Pending"))
    assert "PILOT_NAME" not in json.dumps(pilots(namespace))  # so it was the release that made them

    # This version starts beside it, with the old rights and image, and then takes over.
    new.start(env=os.environ | {"STATE_DIRECTORY": str(sandbox.folder)})
    report = wait_for_states(new, busy=1, idle=1, queued=1)
    assert ([row["outdated"] for row in report["live"]], report["warnings"]) == ([False] * 3, [])
    wait_for_readings(new)
    assert interface(old, late_job, busy) - interface(new, late_job, busy) == set()
    for client, server in ((old, new), (new, old)):
        shown = client.command("status", "--pilots", "--url", server.url)
        assert shown.returncode == 0 and all(each in shown.stdout for each in (busy, idle, queued)), shown
    replicas.hand_over(old, new)
    said = warnings(new)
    assert all(text in said for text in ("may not patch pods", "an older image", "only in memory")), said
    assert watch.made("all") == 3

    reused_job = submit("stays")
    assert reused_job.pilot() == idle
    second_job, waiting_job = submit("stays"), submit("stays")
    from_old_image = second_job.pilot()
    wait_for_reasons(new, **{"pilot_on_its_way": 1, "quota.pilots": 1})
    assert watch.made("all") == 4
    pool.schedd.condor("condor_rm", str(waiting_job.cluster))

    # The rights are renewed, and the old pilots end as they always did.
    namespace.apply(cluster.RBAC.read_text())
    add_node()
    assert late_job.pilot() == queued
    for job in (busy_job, late_job):
        job.finish()
    said = warnings(new)
    assert "older version of the service" in said and "image is too old" in said, said
    assert "may not patch" not in said
    refused = new.command("drain", "--flavor", "stays")
    assert refused.returncode == 1 and "older version" in refused.stdout and "too old" in refused.stdout
    for pilot in (busy, queued):
        assert wait_for_ending(new, pilot) == "idle"
        record = exit_record(namespace.get("Pod", pilot))
        assert (record["cause"], record["jobs_run"]) == ("idle", 1)

    def recorded():
        rows = new.get("/pilots").json()["pilots"]
        return {row["name"]: row["cause"] for row in rows} == {busy: "idle", queued: "idle"}

    wait_for(recorded, "the ledger to have the old pilots")
    [used] = wait_for(lambda: new.get(f"/runs?job={busy_job.cluster}.0").json()["runs"], "the job's run")
    assert used["pilot"] == busy

    # The image is renewed, and the new kinds of pilot are used.
    (sandbox.folder / "passwd").write_text("alice:x:2001:2001::/home/alice:/bin/sh\n")
    renewed = {"pilot": {"image": images.PILOT.load()}} | cluster_table(quota={"pilots": 6})
    new_flavors = {"home": {"shapes": SHAPES, "as_user": True}}
    new_keys = {
        "pilot": {"job_images": [registry.PATTERN]},
        "users": {"schedds": "ap1@lab", "domain": "lab", "passwd_file": str(sandbox.folder / "passwd")},
    } | cluster_table(flavors=new_flavors, **registry.trust(namespace))
    watch.quotas["all"] = 6
    new.reload(merge(renewed, new_keys))
    wait_for(lambda: len(new.status()["flavors"]) == 4, "the new settings")
    image_job = submit("stays", f"container_image = docker://{registry.image('debian')}")
    user_job, drained_job = submit("home"), submit("leaves")
    for_image, for_user, draining = image_job.pilot(), user_job.pilot(), drained_job.pilot()
    assert stored(namespace.get("Pod", for_image), "job-image") == registry.image("debian")
    assert stored(namespace.get("Pod", for_user), "job-user") == "alice@lab"
    new.json("drain", draining)
    new.reload(cluster_table(flavors={"stays": {"spares": {"count": 1}}}))
    report = wait_for_states(new, busy=4, retiring=1, idle=1)
    [spare] = (row["name"] for row in report["live"] if row["purpose"] == "spare")

    # The release comes back. It has the new rights and image, and none of the new keys.
    [command] = re.findall(r"kubectl (delete pods .*)", (CHECKOUT / "docs/upgrading.md").read_text())
    namespace.kubectl(*command.replace("NAMESPACE", namespace.name).split())
    old.configure(renewed).start()
    assert wait_for_states(old, busy=4, retiring=1, idle=1)["ended"] == []
    replicas.hand_over(new, old)
    spare_job = submit("stays")
    assert spare_job.pilot() == spare
    last_job = submit("stays", "request_memory = 129")
    wait_for_reasons(old, **{"quota.pilots": 1})
    image_job.finish()  # its pilot is idle now, and must not be taken for one that the last job can use
    wait_for_states(old, busy=4, retiring=1, idle=1)
    drained_job.finish()
    assert wait_for_ending(old, draining) == "failed"  # as docs/upgrading.md warns
    assert exit_record(namespace.get("Pod", draining))["cause"] == "drained"
    assert last_job.pilot() not in (for_image, for_user, spare, idle, from_old_image)
    for job in (reused_job, second_job, user_job, spare_job, last_job):
        job.finish()

    assert_each_ran_once(pool, 10)
    assert (watch.broken, watch.made("all")) == ([], 9)
    assert old.stop() == 0
    for text in ("Traceback", "pilots_failing", "pilots_unclaimed"):
        assert text not in old.log() + new.log()


def test_slurm(sandbox, pool, service, submit):
    """Both versions use one `state_dir` and one settings file."""

    def queue():
        """The state of each job, by its name. Slurm lists ended jobs too, for five minutes."""
        lines = slurm.run("squeue", "-h", "-t", "all", "-o", "%j %T").splitlines()
        found = dict(map(str.split, lines))
        assert len(found) == len(lines)
        return found

    def replace_with(program):
        assert service.stop() == 0
        service.program = program
        service.start()

    slurm = Slurm(sandbox.folder / "slurm").start()
    flavors = {
        "old": {"shapes": SHAPES, "pilot": LEAVES},
        "new": {"shapes": SHAPES, "pilot": {"image": str(images.PILOT.rootfs())}},
        "late": {"shapes": SHAPES, "partition": "waiting"},
    }
    table = slurm.backend_settings(pool.pilot_token_file) | {"flavors": flavors, "quota": {"pilots": 3}}
    image = str(release.pilot().rootfs())
    common = {"service": {"poll_interval": "2s"}, "pilot": {"image": image}}
    service.configure(common | PATIENT | {"backends": {"lab": None, "hpc": table}})
    service.program = release.program()
    old_job, late_job = submit("old"), submit("late")
    service.start()
    by_release = old_job.pilot()
    wait_for_states(service, busy=1, queued=1)
    [queued] = queue().keys() - {by_release}

    replace_with(PROGRAM)
    new_job = submit("new")
    by_this_version = new_job.pilot()
    extra_job = submit("new")
    wait_for_reasons(service, **{"pilot_on_its_way": 1, "quota.pilots": 1})
    assert not any(row["outdated"] for row in wait_for_states(service, busy=2, queued=1)["live"])
    assert queue() == {by_release: "RUNNING", by_this_version: "RUNNING", queued: "PENDING"}
    asked = json.loads(service.command("drain", "--json", by_release, by_this_version).stdout)
    assert [row["result"] for row in asked["pilots"]] == ["cannot", "asked"]
    slurm.run("scontrol", "update", "PartitionName=waiting", "State=UP", user="root")
    assert late_job.pilot() == queued
    wait_for_states(service, busy=2, retiring=1)

    replace_with(release.program())
    wait_for_states(service, busy=2, retiring=1)
    wait_for_reasons(service, **{"quota.pilots": 1})
    assert len(queue()) == 3
    new_job.finish()
    assert wait_for_ending(service, by_this_version) == "idle"
    extra_job.pilot()
    assert len(queue()) == 4
    assert "pilots_failing" not in service.log()

    # After a second upgrade, one old pilot ends by itself, and an operator evicts another.
    replace_with(PROGRAM)
    for job in (old_job, late_job, extra_job):
        job.finish()
    assert_each_ran_once(pool, 4)
    service.json("drain", "--now", queued)
    endings = [wait_for_ending(service, pilot) for pilot in (by_this_version, queued, by_release)]
    assert endings == ["drained", "sigterm", "idle"]
    assert "Traceback" not in service.log()


def test_the_chart_takes_the_releases_values_and_keeps_its_lease(tmp_path):
    def rendered(chart):
        given = ("--set=image=provisioner:1", f"--set-file=settings={release.source()}/configs/minimal.toml")
        text = host.run(*programs.command("helm"), "template", "osg", chart, *given)
        made = {item["kind"]: item for item in yaml.safe_load_all(text) if item}
        names = {kind: item["metadata"]["name"] for kind, item in made.items()}
        return names, made["Deployment"]["spec"]["selector"], made["ConfigMap"]["data"]

    # With --reuse-values, Helm puts the old chart's values in place of the new one's.
    old_chart = release.source() / "deploy/chart"
    chart = shutil.copytree(CHECKOUT / "deploy/chart", tmp_path / "chart")
    shutil.copy(old_chart / "values.yaml", chart)
    assert rendered(chart) == rendered(old_chart)
