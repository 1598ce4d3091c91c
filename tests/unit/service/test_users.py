"""Whom an `as_user` flavor runs as."""

import asyncio
import os
import pwd

import pytest

from provisioner import name_service
from provisioner.config.settings import UserSettings
from provisioner.errors import CallError
from provisioner.model import Account, Fit, FlavorId, JobClass, MadeFor, Queue, Verdict
from provisioner.service.users import Users

HOME, SHARED = FlavorId("b", "home"), FlavorId("b", "shared")
PASSWD = """\
# accounts
root:x:0:0:root:/root:/bin/bash
daemon:x:999:999::/:/bin/false
nobody:x:65534:65534::/nonexistent:/bin/false
wheel:x:2005:0::/home/wheel:/bin/sh
huge:x:4000000000:100::/home/huge:/bin/sh
alice:x:2001:100:Alice Müller,,,:/home/alice/:/bin/bash
alice:x:0:0::/root:/bin/sh
odd.home:x:2003:100::/home/../$(x) y:/bin/sh
..:x:2004:100::/home/..:/bin/sh
+::::::
"""
GROUP = "root:x:0:alice\nusers:x:100:alice\nlab:x:3000:bob, alice\nother:x:3001:\n"
ALICE = Account("alice", 2001, 100, (3000,), "/home/alice")


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "passwd").write_text(PASSWD)
    (tmp_path / "group").write_text(GROUP)
    table = {"schedds": "ap1", "domain": "lab", "passwd_file": "passwd", "group_file": "group"}
    return UserSettings.model_validate(table, context={"base": tmp_path})


async def fits(users, *names, schedd="ap1", wait=None):
    classes = [
        JobClass(
            name, 1, fits={HOME: Fit(Verdict.YES, made_for=MadeFor(user=name)), SHARED: Fit(Verdict.YES)}
        )
        for name in names
    ]
    [queue] = await users.attach([Queue(schedd, 0, tuple(classes))], wait)
    assert all(each.fits[SHARED] == Fit(Verdict.YES) for each in queue.classes)
    return [each.fits[HOME] for each in queue.classes]


def test_a_known_user_gets_their_ids_without_roots_group(settings):
    alice, odd = asyncio.run(fits(Users(settings), "alice@lab", "odd.home@lab"))
    assert (alice.verdict, alice.account) == ("yes", ALICE)
    assert odd.account == Account("odd.home", 2003, 100)


@pytest.mark.parametrize(
    ("user", "schedd", "cause"),
    [
        ("alice@lab", "ap10", "schedd ap10 is not in [users] schedds"),
        ("alice@lab.org", "ap1", "the domain in [users] is lab"),
        ("alice", "ap1", "the domain in [users] is lab"),
        ("root@lab", "ap1", "root has the uid 0, and min_uid is 1000"),
        ("daemon@lab", "ap1", "min_uid is 1000"),
        ("nobody@lab", "ap1", "which no pilot may have"),
        ("wheel@lab", "ap1", "which no pilot may have"),
        ("huge@lab", "ap1", "which no pilot may have"),
        ("carol@lab", "ap1", "passwd_file has no user carol"),
        ("Alice@lab", "ap1", "passwd_file has no user Alice"),
        *(
            (f"{name}@lab", "ap1", "may have only letters")
            for name in ("..", "a/b", "-x", "alice@x", "alice\n", "")
        ),
    ],
)
def test_others_are_refused(settings, user, schedd, cause):
    [fit] = asyncio.run(fits(Users(settings), user, schedd=schedd))
    assert (fit.verdict, fit.reason, fit.account, fit.shape) == ("no", "user_not_allowed", None, None)
    assert cause in fit.detail


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \n")]
)
def test_files_from_other_editors_read_the_same(settings, encoding, newline):
    for path, text in ((settings.passwd_file, PASSWD), (settings.group_file, GROUP)):
        path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert asyncio.run(fits(Users(settings), "alice@lab"))[0].account == ALICE


def test_an_empty_file_is_reported_and_the_last_good_one_stays_in_use(settings):
    async def scenario():
        users = Users(settings)
        await fits(users, "alice@lab")
        assert [state.ok for state in users.states()] == [True]
        for path, text in ((settings.group_file, GROUP), (settings.passwd_file, PASSWD)):
            path.write_text("")
            assert (await fits(users, "alice@lab"))[0].account == ALICE
            assert f"{path} has no line of the form name:x:" in users.states()[0].error
            path.write_text(text)

    asyncio.run(scenario())


def test_a_wrong_line_costs_only_its_user(settings):
    others = "bob:secret:2002\ncarol:x:2005:100:Müller:/home/carol:/bin/sh\nnobody:*:-2:-2::/:/bin/sh\n"
    settings.passwd_file.write_bytes(others.encode("latin-1") + PASSWD.encode())
    users = Users(settings)
    found = asyncio.run(fits(users, "alice@lab", "bob@lab", "carol@lab"))
    assert [fit.account and fit.account.uid for fit in found] == [2001, None, 2005]
    [state] = users.states()
    assert "line 1 is ignored, of 2 in all; write each as name:x:uid" in state.error
    assert "secret" not in state.error


def test_an_account_outlasts_a_short_outage_of_the_name_service(monkeypatch):
    answers = [ALICE, None, None]

    async def look_up(name):
        return answers.pop(0)

    async def scenario():
        users = Users(UserSettings(schedds="ap1", domain="lab"))
        assert [(await fits(users, "alice@lab"))[0].account for _ in range(2)] == [ALICE, ALICE]
        assert users.states()[0].error == "the name service no longer knows alice"
        monkeypatch.setattr("provisioner.service.users.KEEP_UNKNOWN", 0)
        assert (await fits(users, "alice@lab"))[0].detail == "the name service has no user alice"

    monkeypatch.setattr(name_service, "look_up", look_up)
    monkeypatch.setattr("provisioner.service.users.LOOK_UP_AGAIN", -1)
    asyncio.run(scenario())


def test_the_name_root_is_refused_with_any_uid(settings):
    settings.passwd_file.write_text("root:x:2001:100::/root:/bin/sh\n")
    assert asyncio.run(fits(Users(settings), "root@lab"))[0].reason == "user_not_allowed"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CallError, match="none cannot be read: No such file"):
        name_service.read_files(tmp_path / "none", None)


def test_the_hosts_name_service_is_asked_by_name_only():
    me = pwd.getpwuid(os.getuid())
    found = asyncio.run(name_service.look_up(me.pw_name))
    assert (found.name, found.uid, found.gid) == (me.pw_name, me.pw_uid, me.pw_gid)
    assert {found.gid, *found.groups} == set(os.getgrouplist(me.pw_name, me.pw_gid))
    assert asyncio.run(name_service.look_up(str(me.pw_uid))) is None
    assert asyncio.run(name_service.look_up("no-such-user")) is None


def test_a_slow_lookup_delays_only_its_user(tmp_path, monkeypatch):
    os.mkfifo(gate := tmp_path / "gate")
    programs = {
        "getent": f'[ "$3" = slow ] && read line <{gate}\necho "$3:x:2001:100::/home/$3:/bin/sh"',
        "id": "echo 100 3000",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    async def scenario():
        users = Users(UserSettings(schedds="ap1", domain="lab"))
        async with asyncio.timeout(60):
            while not (found := await fits(users, "alice@lab", "slow@lab", wait=0.01))[0].account:
                await asyncio.sleep(0.01)
        assert [(fit.verdict, fit.account) for fit in found] == [("yes", ALICE), ("yes", None)]
        await asyncio.to_thread(gate.write_text, "go\n")
        assert (await fits(users, "slow@lab"))[0].account.name == "slow"
        await users.close()

    asyncio.run(scenario())
