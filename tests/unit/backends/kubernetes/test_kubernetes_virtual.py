"""Pods on interLink and HPK. Neither runs here: the pods' statuses follow their source code."""

# ruff: noqa: F811

import base64
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

import pytest
from test_kubernetes_api import LAUNCH, backend, page, server  # noqa: F401

from paths import ROOT
from provisioner.backend import Cause, Launch, MadeFor, OtherImage, Program, State
from provisioner.config.loading import load
from provisioner.testing import make_backend, wait_for
from scenes import Scene

HOUR = 3600
PROGRAM = Program("image", {}, "/etc/pilot/token", "/pilot", 2 * HOUR, 30, 10000, token_path_env="TOKEN_FILE")
pytestmark = pytest.mark.usefixtures("backend")  # for its credentials


@pytest.fixture
def connect():
    made = []

    def connect(**settings):
        made.append(make_backend({"type": "kubernetes", "kubeconfig": "unused", **settings}))
        return made[-1]

    yield connect
    for each in made:
        each.close()


def ago(hours):
    return datetime.fromtimestamp(int(time.time() - hours * HOUR), UTC).isoformat()


def bound_pod(site, name, age, phase, version=1, launch=None, **state):
    made = site.template(launch or Launch(LAUNCH.pilot, PROGRAM))
    made["metadata"] |= {
        "name": name,
        "uid": name,
        "creationTimestamp": ago(age),
        "resourceVersion": str(version),
    }
    made["metadata"]["annotations"]["pilot-provisioner/name"] = name
    made["spec"]["nodeName"] = "site"
    return made | {"status": {"phase": phase, "containerStatuses": [{"name": "htcondor", "state": state}]}}


@pytest.mark.parametrize("system", ["hpk", "interlink"])
def test_a_slurm_job_that_died_unnoticed_does_not_hold_its_quota_for_ever(server, connect, system):
    site = connect(**{system: {}})
    pods = [
        bound_pod(site, "waiting", 23, "Pending", waiting={}),
        bound_pod(site, "cancelled", 25, "Pending", waiting={}),
        bound_pod(site, "running", 30, "Running", running={"startedAt": ago(2.1)}),
        bound_pod(site, "suspended", 30, "Running", waiting={}),
        bound_pod(site, "killed", 30, "Running", running={"startedAt": ago(2.5)}),
    ]
    server.script["GET", "pods"] = [page(*pods)]
    pilots = {pilot.name: pilot for pilot in site.observe().pilots}
    assert [name for name, pilot in pilots.items() if pilot.stuck] == ["cancelled"]
    assert {name: pilot.ending.cause for name, pilot in pilots.items() if pilot.ending} == {
        "killed": "vanished"
    }
    for name in ("cancelled", "killed"):
        site.remove(pilots[name])
    assert [request[1] for request in server.requests if request[0] == "DELETE"] == ["cancelled", "killed"]
    assert not any(pilot.stuck for pilot in connect(**{system: {"queue_timeout": "2d"}}).observe().pilots)


@pytest.mark.parametrize("system", ["hpk", "interlink"])
def test_a_pod_whose_job_may_have_been_requeued_is_not_ended(server, connect, system):
    site = connect(**{system: {}})
    old = bound_pod(site, "old", 30, "Running", running={"startedAt": ago(20)})
    annotations = old["metadata"]["annotations"]
    annotations |= {key: text.replace("--no-requeue ", "") for key, text in annotations.items()}
    server.script["GET", "pods"] = [page(old)]
    observation = site.observe()
    assert [(pilot.ending, pilot.stuck) for pilot in observation.pilots] == [(None, False)]
    assert [text for text in observation.warnings if text.startswith("pilot old: ") and "drain --now" in text]


@pytest.mark.parametrize(("code", "reason"), [(0, "Completed"), (137, "Error: 137")])
@pytest.mark.parametrize(
    ("message", "cause", "overrun"),
    [
        ("SLURM job reached its time limit and was terminated", Cause.DEADLINE, False),
        ("SLURM job was killed due to out-of-memory condition", Cause.FAILED, True),
    ],
)
def test_interlink_tells_slurms_limits_only_in_a_message(
    server, connect, code, reason, message, cause, overrun
):
    site = connect(interlink={})
    end = {"exitCode": code, "reason": reason, "message": message, "startedAt": ago(1), "finishedAt": ago(0)}
    ended = bound_pod(site, "p", 1, "Failed" if code else "Succeeded", terminated=end)
    ended["status"]["reason"] = reason
    server.script["GET", "pods"] = [page(ended)]
    [pilot] = site.observe().pilots
    assert (pilot.ending.cause, pilot.ending.overrun == "memory") == (cause, overrun)


def test_on_interlink_a_failed_pull_of_a_jobs_image_is_not_blamed_on_the_pilot_image(server, connect):
    site, image = connect(interlink={}), "example.org/missing:1"
    program = replace(PROGRAM, inside=OtherImage(image, "/.pilot", ("install",)))
    launch = Launch(replace(LAUNCH.pilot, made_for=MadeFor(image)), program)
    ended = bound_pod(
        site, "p", 1, "Failed", launch=launch, terminated={"exitCode": 255, "finishedAt": ago(0)}
    )
    server.script["GET", "pods"] = [page(ended)]
    [pilot] = site.observe().pilots
    assert (pilot.ending.cause, pilot.pilot_image_failed) == (Cause.FAILED, False)
    assert "ephemeral-storage" not in str(ended["spec"])  # the virtual node has none


def test_a_pod_past_its_time_in_the_queue_is_removed_unless_its_pilot_is_in_the_collector():
    scene = Scene(withdraw=False)
    [lost] = scene.add(1, age=25 * HOUR, stuck=True)
    [alive] = scene.add(1, age=25 * HOUR, stuck=True)
    scene.slots[alive] = scene.slots[scene.running(1)[0]]
    assert scene.cycle().removed("stuck") == {lost}


@pytest.mark.parametrize(
    ("system", "times", "cause"),
    [
        ("interlink", ("finishedAt",), Cause.STUCK),  # cancelled in the queue
        ("interlink", ("startedAt", "finishedAt"), Cause.IDLE),
        ("interlink", (), Cause.IDLE),  # Slurm has forgotten the job, and the container wrote the code
        ("hpk", ("finishedAt",), Cause.IDLE),  # it never keeps the start
    ],
)
def test_code_0_is_a_success_only_if_the_job_ran(server, connect, system, times, cause):
    site = connect(**{system: {}})
    ended = bound_pod(site, "p", 1, "Succeeded", terminated={"exitCode": 0} | dict.fromkeys(times, ago(0.5)))
    server.script["GET", "pods"] = [page(ended)]
    assert [pilot.ending.cause for pilot in site.observe().pilots] == [cause]


def test_an_ended_pilot_on_hpk_keeps_the_start_that_was_seen(server, connect):
    site = connect(hpk={})
    server.script["GET", "pods"] = [page(bound_pod(site, "p", 2, "Running", running={"startedAt": ago(1)}))]
    [running] = site.observe().pilots
    server.events.put(("MODIFIED", bound_pod(site, "p", 2, "Succeeded", 11, terminated={"exitCode": 0})))
    [ended] = wait_for(lambda: [p for p in site.observe().pilots if p.state is State.ENDED], "its end")
    assert ended.placed == ended.started == running.started > 0


def test_a_pilot_that_was_in_the_collector_did_start_whatever_its_backend_says():
    scene = Scene()
    [seen], [unseen] = scene.running(1), scene.add(1)
    scene.cycle()
    scene.slots.clear()
    for name in (seen, unseen):
        [ended] = scene.ended(1, Cause.STUCK)
        scene.pilots[name] = replace(scene.pilots.pop(ended), name=name, started=None)
    assert list(scene.cycle(15).evidence.failures.by_pilot) == [unseen]
    assert scene.cycle(15).evidence.pilots.ended[seen].ending.cause is Cause.IDLE


@pytest.mark.parametrize("key", ["token", "pool.jwt"])
def test_on_interlink_the_pilot_finds_its_token_and_other_users_cannot_read_it(connect, key):
    volumes = [{"mount_path": "/keys", "secret": "keys"}]
    spec = connect(interlink={}, token_secret_key=key, volumes=volumes).template(
        Launch(LAUNCH.pilot, PROGRAM)
    )["spec"]
    [container] = spec["containers"]
    [folder] = (mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "token")
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    # The plug-in writes each key under its own name, with the volume's mode.
    assert PurePosixPath(env.get("TOKEN_FILE", PROGRAM.token_path)) == PurePosixPath(folder, key)
    assert [volume["secret"]["defaultMode"] for volume in spec["volumes"] if "secret" in volume] == [
        0o400
    ] * 2


def test_hpk_gets_an_image_without_the_scheme_that_it_adds(connect):
    launch = Launch(LAUNCH.pilot, replace(PROGRAM, image="docker://example.org/pilot:1"))
    assert connect(hpk={}).template(launch)["spec"]["containers"][0]["image"] == "example.org/pilot:1"


@pytest.mark.parametrize(("scheme", "warns"), [("oras://", True), ("docker://", False), ("", False)])
def test_check_warns_of_an_image_that_hpk_can_take_only_from_its_cache(connect, scheme, warns):
    launch = Launch(LAUNCH.pilot, replace(PROGRAM, image=f"{scheme}example.org/pilot:1"))
    first = next(iter(connect(hpk={}).check([launch])))
    assert (first.warning and "in its cache" in first.problem) == warns


def test_check_warns_of_what_works_only_at_some_sites(server, connect):
    def warnings(keys=("token",), **settings):
        server.script["GET", "pilot-token"] = [
            (200, {"data": dict.fromkeys(keys, base64.b64encode(b"x").decode())})
        ]
        return " ".join(each.problem for each in connect(**settings).check([]) if each.warning)

    server.script["POST", "selfsubjectaccessreviews"] = [(201, {"status": {"allowed": True}})]
    for system in ("hpk", "interlink"):
        [example] = load(ROOT / f"configs/{system}.toml").backends.values()
        volumes = [volume.model_dump(exclude_defaults=True) for volume in example.volumes]
        assert warnings(**{system: {}}, volumes=volumes) == ""
    assert "unless /projects is in" in warnings(
        hpk={}, volumes=[{"mount_path": "/a", "host_path": "/projects"}]
    )
    assert "HPK crashes" in warnings(
        hpk={}, flavors={"f": {"volumes": [{"mount_path": "/a", "pvc": "data"}]}}
    )
    assert "can cancel a pilot" in warnings(interlink={}, withdraw=True)
    assert "every key" in warnings(
        interlink={}, volumes=[{"mount_path": "/a", "secret": "s", "sub_path": "k"}]
    )
    assert "all of /data" in warnings(
        interlink={}, volumes=[{"mount_path": "/a", "host_path": "/data", "sub_path": "k"}]
    )
    assert warnings(("token", "password"), interlink={}).endswith("pilots: password")
    assert warnings(("token", "password"), hpk={}) == ""
