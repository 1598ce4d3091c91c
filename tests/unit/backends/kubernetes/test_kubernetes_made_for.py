"""Pods that run in another image, or as one user."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from test_kubernetes_pods import backend, launch, rendered
from test_kubernetes_reading import DELETED, DISRUPTED, exited, pod

from provisioner.backend import Account, Cause, MadeFor, OtherImage, State
from provisioner.config.loading import SettingsError
from provisioner_kubernetes import checks, identity
from provisioner_kubernetes.events import StartupEvents
from provisioner_kubernetes.states import from_pod, with_earlier

IMAGE = f"registry.example.org/{'long' * 20}@sha256:{'0' * 64}"
INSIDE = OtherImage(IMAGE, "/.pilot", ("/install", IMAGE), "LOGINS", {"/etc/services": "etc/services"})
ALICE = Account("alice", 2001, 3001, (4001, 4002))
FOR_IMAGE, FOR_USER = MadeFor(image=IMAGE), MadeFor(user="alice@example.org")
HOMES = """
flavors.default.as_user = true
volumes = [
    { mount_path = "/home/{user}", pvc = "homes", sub_path = "{user}" },
    { mount_path = "/data", nfs = { server = "nfs", path = "/data/{user}" } },
    { mount_path = "/local", host_path = "/local/{user}" },
]
"""
USERS = '[users]\nschedds = "ap"\ndomain = "example.org"\n'


def mounts(container):
    return {mount["mountPath"]: mount for mount in container["volumeMounts"]}


def test_only_the_init_container_sees_the_pull_secrets_and_may_write_the_tree():
    settings = """
        image_pull_secrets = ["one", "two", "one"]
        env.HTTPS_PROXY = "proxy"
        volumes = [{ mount_path = "/ca", config_map = "ca" }, { mount_path = "/data", pvc = "data" }]
        flavors.default.gpu = "nvidia.com/gpu"
        """
    spec = rendered(settings, gpus=1, inside=INSIDE, command=("/.pilot/start",))["spec"]
    [installer], [pilot] = spec["initContainers"], spec["containers"]
    assert (installer["image"], installer["command"]) == ("image", ["/install", IMAGE])
    assert (pilot["image"], pilot["command"]) == (IMAGE, ["/.pilot/start"])
    assert pilot["securityContext"] == installer["securityContext"] | {"runAsGroup": 10000}
    assert pilot["resources"]["limits"] == installer["resources"]["limits"] | {"nvidia.com/gpu": "1"}

    env = {variable["name"]: variable["value"] for variable in installer["env"]}
    assert env["HTTPS_PROXY"] == "proxy"
    assert mounts(installer).keys() == {"/.pilot", "/ca", env["LOGINS"]}
    [logins] = [each for each in spec["volumes"] if each["name"] == mounts(installer)[env["LOGINS"]]["name"]]
    assert [source["secret"]["name"] for source in logins["projected"]["sources"]] == ["one", "two"]
    assert logins["name"] not in str(pilot)
    assert "readOnly" not in mounts(installer)["/.pilot"]
    assert all(mounts(pilot)[path]["readOnly"] for path in ("/.pilot", "/etc/services"))
    assert "projected" not in str(rendered(settings, inside=replace(INSIDE, credentials_env="")))


def test_a_users_pod_has_their_ids_and_paths_whatever_the_patch_says():
    patch = """
        pod_patch.spec.securityContext.supplementalGroups = [44]
        pod_patch.spec.containers = [{name = "htcondor", securityContext = {runAsUser = 7, runAsGroup = 7}}]
        """
    made = backend(HOMES + patch + USERS)
    made.template(launch(user=2002, account=Account("bob", 2002, 2002, (4003,))))
    spec = made.template(launch(user=2001, account=ALICE, inside=INSIDE))["spec"]
    [pilot] = spec["containers"]
    assert (pilot["securityContext"]["runAsUser"], pilot["securityContext"]["runAsGroup"]) == (2001, 3001)
    assert spec["securityContext"] == {"supplementalGroups": [44, 4001, 4002]}
    assert mounts(pilot)["/home/alice"]["subPath"] == "alice"
    sources = [each.get("nfs") or each.get("hostPath") for each in spec["volumes"]]
    assert [source["path"] for source in sources if source] == ["/data/alice", "/local/alice"]
    assert "{user}" not in str(spec) + str(made.template(launch()))


def test_with_separate_users_the_container_stays_root():
    spec = rendered(HOMES + USERS, user=0, account=ALICE, separate_users=True)["spec"]
    assert spec["containers"][0]["securityContext"]["runAsUser"] == 0
    assert "securityContext" not in spec
    assert "/home/alice" in mounts(spec["containers"][0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HOMES + "flavors.other = {}\n", "flavor other: the volume at /data has {user}"),
        (HOMES + "pod_patch.spec.securityContext.fsGroup = 100\n", "all users' files"),
        ("interlink = {}\nflavors.a.as_user = true\n", "cannot choose a pilot's uid"),
        ("hpk = {}\npilot.job_images = ['.*']\n", "cannot run a pilot in other images"),
    ],
)
def test_bad_settings_are_refused_at_load(text, expected):
    with pytest.raises(SettingsError, match=expected):
        backend(text + USERS)


@pytest.mark.parametrize("as_user", [True, False])
def test_check_fails_if_the_cluster_gives_a_users_pod_an_fs_group(as_user):
    api = Mock(
        **{"call.return_value": {"spec": {"securityContext": {"fsGroup": 1}}}, "find.return_value": {"a": 1}}
    )
    settings = backend(HOMES + USERS if as_user else "").settings
    pods = {"default": {"spec": {"containers": [{"resources": {"limits": {}}}]}}}
    found = [each for each in checks.findings(api, settings, pods) if "fsGroup" in each.problem]
    assert [each.warning for each in found] == [False] * as_user


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


NOT_YET = waiting("PodInitializing")


def read(made_for, installer, state=NOT_YET, meta=None, **status):
    annotations = {f"{identity.PREFIX}job-{kind}": name for kind, name in made_for._asdict().items()}
    item = pod(state, {"annotations": annotations, **(meta or {})}, **status)
    item["spec"]["containers"] = [{"name": identity.CONTAINER, "image": IMAGE if installer else "pilot"}]
    if installer:
        item["spec"]["initContainers"] = [{"name": identity.INSTALLER, "image": "pilot"}]
        item["status"]["initContainerStatuses"] = [{"name": identity.INSTALLER, "state": installer}]
    pilot = from_pod(item)
    assert (pilot.made_for, pilot.image) == (made_for, "pilot")
    return pilot


@pytest.mark.parametrize(
    ("pilot", "stuck", "pilot_image_failed"),
    [
        (read(FOR_IMAGE, {"running": {}}), False, False),
        (read(FOR_IMAGE, exited(0)), False, False),
        (read(FOR_IMAGE, waiting("ErrImagePull")), True, True),
        (read(FOR_IMAGE, exited(0), waiting("ErrImagePull")), True, False),
        (read(FOR_USER, exited(0), waiting("ErrImagePull")), True, True),  # it is the `base_image`
        (read(FOR_USER, None, waiting("InvalidImageName")), True, True),
        (
            read(FOR_USER, None, waiting("CreateContainerConfigError", "failed to prepare subPath")),
            True,
            False,
        ),
    ],
)
def test_who_is_to_blame_for_a_pilot_that_does_not_start(pilot, stuck, pilot_image_failed):
    assert (pilot.state, pilot.started) == (State.STARTING, None)
    assert (pilot.stuck, pilot.pilot_image_failed) == (stuck, pilot_image_failed)


@pytest.mark.parametrize(("installer", "pilot_image_failed"), [({"running": {}}, True), (exited(0), False)])
def test_who_is_to_blame_for_a_slow_start(installer, pilot_image_failed, monkeypatch):
    monkeypatch.setattr(StartupEvents, "_read_events", lambda *_: None)
    [pilot] = StartupEvents(None, 60).explain([read(FOR_IMAGE, installer)])
    assert (pilot.stuck, pilot.pilot_image_failed) == (True, pilot_image_failed)


NO_PROGRAM = exited(128, reason="StartError", message="no such file or directory", startedAt=None)


@pytest.mark.parametrize(
    ("pilot", "cause", "detail", "pilot_image_failed"),
    [
        (read(FOR_IMAGE, NO_PROGRAM, phase="Failed"), Cause.FAILED, "pilot image is too old", True),
        (read(FOR_IMAGE, exited(1, message="disk full"), phase="Failed"), Cause.FAILED, "disk full", True),
        (read(FOR_IMAGE, exited(137), phase="Failed", conditions=DISRUPTED), Cause.PREEMPTED, "", False),
        (read(FOR_IMAGE, exited(137), meta=DELETED, phase="Failed"), Cause.WITHDRAWN, "", False),
        (read(FOR_IMAGE, exited(0), NO_PROGRAM, phase="Failed"), Cause.FAILED, "no such file", False),
        (read(FOR_IMAGE, exited(0), exited(0, "idle"), phase="Succeeded"), Cause.IDLE, "", False),
    ],
)
def test_endings(pilot, cause, detail, pilot_image_failed):
    assert (pilot.ending.cause, pilot.pilot_image_failed) == (cause, pilot_image_failed)
    assert detail in pilot.ending.detail


def test_the_registrys_error_is_neither_cut_off_nor_lost_in_a_back_off():
    error = (
        f'rpc error: code = NotFound desc = failed to pull and unpack image "{IMAGE}": '
        f'failed to resolve reference "{IMAGE}": {IMAGE}: not found'
    )
    back_off = f'Back-off pulling image "{IMAGE}"'
    first, new, old = (
        read(FOR_IMAGE, exited(0), state)
        for state in (
            waiting("ErrImagePull", error),
            waiting("ImagePullBackOff", f"{back_off}: ErrImagePull: {error}"),
            waiting("ImagePullBackOff", back_off),
        )
    )
    assert all(pilot.detail.endswith(": not found") for pilot in (first, new, with_earlier(old, first)))
