"""Pilots from other images than the default one: the last release's, and one built on a site's HTCondor."""

import json
import os
import re

from pilot_launcher import Launcher, job
from queues import backend, name, pilots, stored, wait_for_history, wait_for_readings

from lab import images, release
from lab.host import wait_for


def test_the_last_releases_pilots_and_image_work_beside_new_ones(pool, namespace, service):
    def on(flavor, script):
        return pool.submit(job(script, requirements=f'PilotFlavor == "{flavor}"'))

    old_image = {"pilot": {"image": release.pilot().load()}}
    on("old", "until [ -e /pilot/go ]; do sleep 1; done")
    service.configure(backend(flavors={"old": old_image}, quota={"pilots": 3}))
    started = service.command("run", "--once", env=os.environ | release.environment())
    assert started.returncode == 0, started.stderr
    wait_for(lambda: pool.jobs("JobStatus == 2"), "the release's pilot to run a job")
    [inherited] = pilots(namespace)
    assert "PILOT_NAME" not in json.dumps(inherited)  # so it was the release that made it

    service.configure(backend(flavors={"new": {}})).start()
    on("old", "! command -v git")
    on("new", "command -v git")
    wait_for_history(pool, 2)
    assert sum(wait_for_readings(service)["pilots"].values()) == 3
    assert sorted(stored(pod, "flavor") for pod in pilots(namespace)) == ["new", "old", "old"]
    assert len({stored(pod, "revision") for pod in pilots(namespace) if stored(pod, "flavor") == "old"}) == 1

    checks = service.json("check")["checks"]
    [warning] = [row for row in checks if row["subject"].endswith(": image")]
    assert (warning["subject"], warning["result"]) == ("flavor lab/old: image", "warning")
    assert warning["problem"].startswith("2 of its pilots")
    refused = service.command("drain", "--flavor", "old")
    assert refused.returncode == 1 and "older version" in refused.stdout and "too old" in refused.stdout
    assert [row["result"] for row in checks if row["subject"] == "flavor lab/old: draining"] == [
        "warning"
    ] * 2

    namespace.kubectl("exec", name(inherited), "--", "touch", "/pilot/go")
    assert [ad["NumJobStarts"] for ad in wait_for_history(pool, 3)] == [1, 1, 1]


def test_the_last_releases_service_can_start_the_new_image(pool, service):
    pool.submit(job("command -v git && [ -d $HOME ]"))
    started = service.command("run", "--once", env=os.environ | release.environment())
    assert started.returncode == 0, started.stderr
    wait_for_history(pool, 1)


def test_an_old_image_refuses_separate_users(pool, namespace):
    namespace.enforce("baseline")
    launcher = Launcher(pool, namespace)
    launcher.launch("old", pilot={"image": release.pilot().load(), "separate_users": True})
    assert "does not run as root" in launcher.ending("old")[0].detail


def test_an_image_keeps_the_htcondor_of_its_base(pool, namespace):
    launcher = Launcher(pool, namespace)
    launcher.launch("site", pilot={"image": release.pilot_on_own_htcondor().load()})
    launcher.launch("default", pilot={"image": images.PILOT.load(), "start": "false"})
    site, default = launcher.slot("site"), launcher.slot("default")
    assert site["CondorVersion"] == re.sub(r"(: \d+\.\d+\.)\d", r"\g<1>9", default["CondorVersion"], count=1)
    assert site["CondorVersion"] != default["CondorVersion"]
    assert {"osdf", "https"} <= set(site["HasFileTransferPluginMethods"].split(","))
    launcher.completed(pool.submit(job("condor_chirp ulog hello", want_io_proxy="true")))
