"""What we mount into stock images, run with real HTCondor.

Those images cannot be pulled here. The stand-in is our own image with another entry point, which does what
docs/stock-images.md says that they do: the same hook, order of settings, master and shared port.
"""

from dataclasses import replace

import pytest
from pilot_launcher import Launcher, already_asked, job

from lab.host import wait_for
from provisioner.model import Cause, Shape

STAND_IN = r"""#!/bin/bash
set -e
home=$(mktemp -d /pilot/stand-in.XXXX)
mkdir "$home"/{execute,spool,tokens,late.d} /pilot/log /pilot/lock
install -m 600 "$STAND_IN_TOKEN" "$home/tokens"
retires=$((EPOCHSECONDS + ACCEPT_JOBS_FOR_HOURS * 3600))
export CONDOR_CONFIG=$home/config
cat >"$CONDOR_CONFIG" <<END
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = $home
LOCAL_CONFIG_DIR = $home/late.d
LOG = /pilot/log
LOCK = /pilot/lock
RUN = /pilot/lock
EXECUTE = $home/execute
SPOOL = $home/spool
DAEMON_LIST = MASTER, STARTD
SHARED_PORT_PORT = 0
BASE_CGROUP =
DISCARD_SESSION_KEYRING_ON_STARTUP = false
RUNBENCHMARKS = false
SEC_TOKEN_DIRECTORY = $home/tokens
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS, FS
COLLECTOR_HOST = pool.invalid
GLIDEIN_ToRetire = $retires
GLIDEIN_ToDie = $((retires + RETIREMENT_HOURS * 3600))
STARTD_ATTRS = GLIDEIN_ToRetire GLIDEIN_ToDie
use feature : GPUs
NUM_SLOTS_TYPE_1 = 1
START = TARGET.ImageRule =!= false
STARTD_NOCLAIM_SHUTDOWN = $ACCEPT_IDLE_MINUTES * 60
END
[[ -z $K8S_DOMAIN ]] || cat >>"$CONDOR_CONFIG" <<END
SLOT_TYPE_1 = cpu=$NUM_CPUS,mem=$MEMORY
SLOT_TYPE_1_PARTITIONABLE = false
PROVISIONING_START = Memory =?= TARGET.RequestMemory
START = (\$(START)) && (\$(PROVISIONING_START))
END
for hook in /etc/osg/image-init.d/*.sh; do source "$hook"; done
exec condor_master -f
"""
SITE = {"GLIDEIN_Site": "Lab", "GLIDEIN_ResourceName": "Lab-1"}


def stand_in(program):
    return {
        "files": {**program.files, "/stand-in": STAND_IN},
        "env": {**program.env, "STAND_IN_TOKEN": program.token_path},
        "user": 10000,
    }


def launch(pilots, name, profile, idle=12, change=stand_in, **settings):
    command = {"name": "htcondor", "command": ["/usr/bin/tini", "--", "/stand-in"]}
    pilots.launch(
        name,
        Shape(2, 1000, 300),
        pilot={"profile": profile, "attributes": SITE, **settings},
        backend={"pod_patch": {"spec": {"containers": [command]}}},
        idle=idle,
        wait=120,
        above=Shape(0, 200, 0),
        change=change,
    )


@pytest.mark.parametrize("profile", ["osg", "prp"])
def test_the_hook_gives_our_slot_start_and_ending(pool, namespace, profile):
    pilots = Launcher(pool, namespace)
    project = {"+ProjectName": '"Physics"', "request_memory": 300}
    refused = [
        pool.submit(job("true", **{**project, name: value}))
        for name, value in (("+ProjectName", '"Other"'), ("+DESIRED_Sites", '"A,B"'), ("+ImageRule", "false"))
    ]
    launch(pilots, "stock", profile, osg_project="Physics")
    launch(pilots, "lost", profile, collectors=["127.0.0.1:9"], connect_timeout="2s")

    ad = pilots.slot("stock")
    assert (ad["TotalSlotCpus"], ad["TotalSlotMemory"], ad["TotalSlotDisk"]) == (2, 1000, 300 * 1024)
    assert ad.get("K8SNamespace") == (namespace.name if profile == "prp" else None)
    assert set(pilots.disagreements("stock")) <= {"START", "PilotReserved", "PilotOwnShape"} | set(
        pilots.templates["stock"].assumed
    )
    pilots.completed(pool.submit(job("sleep 2", **project)))  # only now, as the pilot leaves soon after
    record, code = pilots.ending("stock")
    assert (record.cause, record.jobs_run, code) == (Cause.IDLE, 1, 0)
    assert record.busy_seconds >= 2
    assert sorted(ad["ClusterId"] for ad in pool.jobs("NumJobStarts == 0")) == refused
    wait_for(lambda: not pool.slots(), "the pilot to take its ad with it")
    record, code = pilots.ending("lost")
    assert (record.cause, code) == (Cause.NO_COLLECTOR, 1)


def test_a_stock_pilot_drains(pool, namespace):
    pilots = Launcher(pool, namespace)
    project = {"+ProjectName": '"Physics"', "request_memory": 300}
    first = pool.submit(job("until [ -e /tmp/go ]; do sleep 0.2; done", **project))
    launch(
        pilots,
        "early",
        "prp",
        change=lambda told: (asked := already_asked(told)) | stand_in(replace(told, **asked)),
    )
    launch(pilots, "busy", "osg", idle=600)
    assert pilots.slot("busy")["PilotCanDrain"] is True
    wait_for(lambda: pool.slots('Activity == "Busy"'), "the job to start")
    pilots.drain("busy")
    wait_for(lambda: pool.slots("PartitionableSlot && GLIDEIN_ToRetire <= time()"), "the pilot to retire")
    pilots.refused(pool.submit(job("true", **project)))
    namespace.kubectl("exec", "busy", "--", "touch", "/tmp/go")

    assert pilots.completed(first)["NumJobStarts"] == 1
    for name, jobs in {"early": 0, "busy": 1}.items():
        record, code = pilots.ending(name)
        assert (record.cause, record.jobs_run, code) == (Cause.DRAINED, jobs, 0), name
