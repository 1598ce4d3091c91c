"""The parts of the lab that need no lab."""

import os
import subprocess
import sys

import pytest

from lab import cgroups, guest, host, images, lifecycle, recipe
from lab.host import LabError, wait_for
from lab.service import merge


def test_says_what_is_needed_without_root_or_linux(monkeypatch):
    monkeypatch.setattr(host.shutil, "which", lambda name: name)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(LabError, match=r"needs root.*sudo"):
        host.require_root_on_linux()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(LabError, match="needs Linux"):
        host.require_root_on_linux()


def test_wait_for_returns_the_value_or_names_the_last_obstacle():
    assert wait_for(iter([None, [], "here"]).__next__, "a value") == "here"
    with pytest.raises(LabError, match=r"for a file; it last raised FileNotFoundError"):
        wait_for(host.CHECKOUT.joinpath("absent").read_text, "a file", timeout=0)
    with pytest.raises(KeyError):  # a bug in the condition is not "not yet"
        wait_for(lambda: {}["key"], "a bug")


def test_v1_groups_go_below_the_callers_own(tmp_path):
    (tmp_path / "memory/user").mkdir(parents=True)
    mounts = (
        f"cgroup {tmp_path}/memory cgroup rw,memory 0 0\n"
        f"cgroup {tmp_path}/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n"
        f"cgroup2 {tmp_path}/unified cgroup2 rw 0 0\n"
    )
    assert cgroups.choose("2:memory:/user\n1:cpu,cpuacct:/docker/1\n0::/user\n", mounts) == [
        tmp_path / "memory/user" / cgroups.NAME,
        tmp_path / "cpu,cpuacct" / cgroups.NAME,
    ]


def test_v2_group_goes_at_the_top_if_that_has_the_controllers(tmp_path):
    system = ("0::/user.slice/session-1.scope\n", f"cgroup2 {tmp_path} cgroup2 rw,nsdelegate 0 0\n")
    (tmp_path / "cgroup.subtree_control").write_text("cpu io memory pids\n")
    assert cgroups.choose(*system) == [tmp_path / cgroups.NAME]
    (tmp_path / "cgroup.subtree_control").write_text("cpuset memory pids\n")
    with pytest.raises(LabError, match=r"echo \+cpu > "):
        cgroups.choose(*system)


def test_an_image_depends_only_on_the_files_that_it_copies(tmp_path):
    for name in ("a.toml", "notes.md", "src/x.py", "src/__pycache__/x.pyc", "opt/tool"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    text = "FROM x\n\ncopy --chmod=644 *.toml \\\n  src/ /app/\nCOPY --from=build opt /opt\n"
    assert images.sources(text, tmp_path) == [tmp_path / "a.toml", tmp_path / "src/x.py"]
    assert len(images.sources("COPY . /app", tmp_path)) == 4


def test_settings_merge_deeply_and_none_removes():
    base = {"pilot": {"image": "a", "start": "true"}, "list": [1]}
    changes = {"pilot": {"start": None, "attributes": {"A": 1}}, "list": [2]}
    assert merge(base, changes) == {"pilot": {"image": "a", "attributes": {"A": 1}}, "list": [2]}
    assert base["pilot"] == {"image": "a", "start": "true"}


@pytest.mark.parametrize("keep", [False, True])
def test_last_user_ends_the_lab_unless_it_is_kept(keep, tmp_path, monkeypatch):
    up = tmp_path / "up"  # stands in for the node
    for module in (host, lifecycle):
        monkeypatch.setattr(module, "CACHE", tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(lifecycle, "KEPT", tmp_path / "kept")
    monkeypatch.setattr(lifecycle, "SUITE", tmp_path / "suite")
    monkeypatch.setattr(lifecycle, "is_up", up.exists)
    monkeypatch.setattr(lifecycle, "_start", up.touch)
    monkeypatch.setattr(lifecycle.node, "halt", up.unlink)
    monkeypatch.setattr(lifecycle.node, "join_network", lambda: None)
    monkeypatch.setattr(lifecycle.recipe.Part, "path", lambda _: tmp_path)
    with pytest.raises(KeyboardInterrupt), lifecycle.running():
        with lifecycle.running(keep):
            pass
        assert up.exists()
        raise KeyboardInterrupt
    assert up.exists() == keep

    up.touch()
    (tmp_path / "suite").write_text("other")
    with pytest.raises(LabError, match="the running lab has the Debian suite 'other'"), lifecycle.running():
        pass


def test_the_suite_is_that_of_the_node_and_the_images_but_not_of_the_guest():
    code = "from lab.recipe import *; print(NODE.suite, BASE.suite, GUEST.suite)"
    for chosen, expected in (("", "trixie trixie trixie"), ("forky", "forky forky trixie")):
        variables = {**os.environ, "PROVISIONER_LAB_SUITE": chosen}
        assert host.run(sys.executable, "-c", code, env=variables, cwd=host.CHECKOUT).strip() == expected


def test_a_suite_that_apt_refuses_is_named_with_the_reason(tmp_path, monkeypatch):
    def refuse(*command):
        if "--variant=apt" in command:
            raise LabError("`mmdebstrap` exited with 25:\nI: running apt-get\nE: Release file is expired")

    monkeypatch.setattr(host, "CACHE", tmp_path)
    monkeypatch.setattr(recipe, "run", refuse)
    with pytest.raises(
        LabError, match=r"'testing', which PROVISIONER_LAB_SUITE .*\nE: Release file is expired$"
    ):
        recipe.Debian("base", (), suite="testing").fetch(tmp_path / "base")


def test_the_guest_gets_the_command_its_folder_and_only_the_labs_variables(tmp_path, monkeypatch):
    folder = tmp_path / "it's here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PROVISIONER_LAB_SUITE", "a b")
    monkeypatch.setenv(host.HOST_NETWORK, "/proc/1/fd/3")
    shows = f'pwd; echo "$0|$PROVISIONER_LAB_SUITE|${host.HOST_NETWORK}"; exit 7'
    done = subprocess.run(
        ["sh", "-c", guest.script(["sh", "-c", shows, "$x 'y'"])], cwd="/", capture_output=True
    )
    assert (done.returncode, done.stdout.decode()) == (7, f"{folder}\n$x 'y'|a b|\n")


def test_a_guest_that_ends_early_is_an_error_and_shows_its_console(tmp_path):
    (tmp_path / "console.log").write_text("Kernel panic\n")
    with pytest.raises(LabError, match=r"ended before its command did:\nKernel panic"):
        guest.exit_code(tmp_path)
    (tmp_path / "exit-code").write_text("3\n")
    assert guest.exit_code(tmp_path) == 3
