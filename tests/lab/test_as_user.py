"""Two users with homes on one volume, through the real service. See docs/as-user.md."""

import pytest
from queues import backend, jobs, name, pilots, reasons, stored, wait_for_history, wait_for_reasons

from lab import recipe, registry
from lab.host import wait_for

PASSWD = "root:x:0:0::/root:/bin/sh\nalice:x:2001:2001::{0}/alice:/bin/sh\nbob:x:2002:2002::{0}/bob:/bin/sh\n"
SCRIPT = """\
echo `id -u` `id -G` $USER $HOME `cat $HOME/mine` `ls $HOME/..`
cat /etc/pilot/token >/dev/null 2>&1 && echo token
echo written >$HOME/$1
"""
# All that a job's owner can write, and that names a user somewhere in HTCondor.
AS_ALICE = (
    *('+OsUser = "alice"', "accounting_group_user = alice", "accounting_group = ../alice"),
    *('+PilotUser = "alice@lab"', '+UidDomain = "other"', "run_as_owner = false"),
)


@pytest.fixture
def homes(sandbox, pool, namespace, service):
    """The folder has the same path on the access point and in the pilots."""
    folder = namespace.add_homes()
    (sandbox.folder / "passwd").write_text(PASSWD.format(folder))
    (sandbox.folder / "group").write_text("lab:x:3000:alice\n")
    for user in recipe.USERS:
        (folder / user / "mine").write_text(f"{user}'s\n")
        (folder / user / "job.sh").write_text(SCRIPT)
    files = {f"{kind}_file": str(sandbox.folder / kind) for kind in ("passwd", "group")}
    domain = pool.condor("condor_config_val", "FILESYSTEM_DOMAIN").strip()
    home = {
        "as_user": True,
        "per_user": {"pilots": 1},
        "volumes": [{"mount_path": f"{folder}/{{user}}", "pvc": "homes", "sub_path": "{user}"}],
        "pilot": {"htcondor_config": {"FILESYSTEM_DOMAIN": domain}},
    }
    service.configure({"users": {"schedds": "ap1@lab", "domain": "lab", **files}})
    service.configure(backend(flavors={"home": home}))
    return folder


def in_home(home, output, *lines):
    """With no file transfer."""
    command = ("executable = /bin/sh", f"arguments = job.sh {output}.new", f"output = {output}")
    return "\n".join([*command, f"initialdir = {home}", "should_transfer_files = no", *lines, "queue"])


@pytest.mark.parametrize("separate_users", [False, True])
def test_each_job_has_its_owners_ids_and_home(homes, pool, namespace, service, separate_users):
    if separate_users:
        namespace.enforce("baseline")
    service.configure({"pilot": {"separate_users": separate_users}}).start()
    for user, output, lines in (("alice", "a", ()), ("bob", "a", ()), ("bob", "b", AS_ALICE)):
        pool.submit(in_home(homes / user, output, *lines), user=user)
    wait_for_history(pool, 3)

    token = "" if separate_users else "token\n"
    for user, output, groups in (("alice", "a", "2001 3000"), ("bob", "a", "2002"), ("bob", "b", "2002")):
        home, uid = homes / user, recipe.USERS[user]
        assert (home / output).read_text() == f"{uid} {groups} {user} {home} {user}'s {user}\n{token}"
        assert (home / f"{output}.new").stat().st_uid == uid
    assert sorted(stored(pod, "job-user") for pod in pilots(namespace)) == ["alice@lab", "bob@lab"]
    assert {row["user"] for row in service.status()["live"]} == {"alice@lab", "bob@lab"}


def test_a_spare_gives_way_to_a_users_session_in_its_image(homes, pool, namespace, service):
    service.configure({"pilot": {"job_images": [registry.PATTERN]}, **backend(**registry.trust(namespace))})
    image, home = registry.image("root"), homes / "alice"
    flavor = {"spares": {"count": 1, "image": image}, "quota": {"pilots": 1}, "min_job_wait": "1h"}
    service.configure(backend(flavors={"home": flavor})).start()
    wait_for(lambda: service.status()["pilots"]["idle"], "the spare")
    session = 'output = out\n+PilotSession = "shell"'
    script = f"""arguments = "-c 'id -u; cat {home}/mine; test ! -e /usr/bin/python3'" """
    pool.submit(f"container_image = docker://{image}\nexecutable = /bin/sh\n{script}\n{session}\nqueue")
    wait_for_history(pool, 1)
    assert (pool.schedd.home() / "out").read_text() == "2001\nalice's\n"
    assert "cause=drained" in service.log() and "drain_reason=spare" in service.log()


def test_other_schedds_get_no_users_pilot(homes, pool, namespace, service):
    other = pool.add_schedd("ap2", {"UID_DOMAIN": "other", "ALLOW_WRITE": "*@other"})
    other.submit(jobs())
    pool.submit(jobs(2, seconds=1000))
    service.start()
    wait_for_reasons(service, **{"user_not_allowed": 1, "quota.per_user": 1})
    [pod] = pilots(namespace)
    assert "schedd ap2@lab is not in [users] schedds" in service.command("explain", "ap2#1.0").stdout

    pool.add_schedd("ap3")
    wait_for(
        lambda: [row["drain_reason"] for row in service.status()["live"]] == ["untrusted_schedd"], "a drain"
    )
    pool.submit(jobs(), user="bob")
    wait_for(lambda: reasons(service.status()) == {"user_not_allowed": 3}, "all jobs to be refused")
    assert list(map(name, pilots(namespace))) == [name(pod)]
    assert "schedd ap3@lab is not trusted, and has the UID_DOMAIN lab" in service.command("check").stdout
