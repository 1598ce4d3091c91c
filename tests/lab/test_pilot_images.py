"""Pilots from other images than the default one: the last release's, and one built on a site's HTCondor."""

import re

from pilot_launcher import Launcher, job

from lab import images, release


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
