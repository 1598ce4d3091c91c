"""The client, with scripted answers in place of HTCondor's commands."""

import asyncio
import json
import os
import pwd
import sys
import threading
from pathlib import Path

import pytest

from provisioner.sessions import account, client, waiting, web
from provisioner.sessions.account import Account
from provisioner.sessions.client import Client
from provisioner.sessions.errors import Ended, NoAnswer, SessionError
from provisioner.sessions.port import private_port
from provisioner.sessions.request import MARGIN
from provisioner.sessions.tunnel import Tunnel

IDLE = {"ClusterId": 7, "JobStatus": 1, "PilotSessionFolder": "session-7", "PilotSessionUnattended": 600}
RUNNING = IDLE | {"JobStatus": 2, "JobCurrentStartDate": 1000, "AllowedExecuteDuration": 600 + MARGIN}
FAILS = (1, "", "Failed to connect")


def queue(*ads):
    return (0, json.dumps(ads), "")


class Scripted:
    """Each command gives its answers in turn, and then repeats the last."""

    name = "alice"

    def __init__(self, **answers):
        self.answers, self.calls, self.told = answers, [], []
        self.client = Client(self, 7, self.told.append)

    async def run(self, *command, stdin=""):
        self.calls.append(command)
        answers = self.answers.get(command[0], [(0, "", "")])
        return answers.pop(0) if answers[1:] else answers[0]

    def called(self, name):
        return [call[1:] for call in self.calls if call[0] == name]


@pytest.fixture
def hurry(monkeypatch):
    """The client's sleeps take no time."""
    now, sleep = [1.0], asyncio.sleep

    async def pretend(seconds):
        now[0] += seconds
        await sleep(0)

    monkeypatch.setattr(client.asyncio, "sleep", pretend)
    clock = type("Clock", (), {"monotonic": lambda: now[0], "time": lambda: 1000 + now[0]})
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(web, "time", clock)


def test_a_wait_survives_a_short_outage_and_shows_that_it_is_attended(hurry):
    place = (0, "PLACE /tmp/session.a 1 1 1 abc\n", "")
    answers = [queue(IDLE), *[FAILS] * 10, *[queue(IDLE)] * 200, queue(RUNNING)]
    user = Scripted(condor_q=answers, condor_ssh_to_job=[FAILS, place])
    assert asyncio.run(user.client.enter())[1].token == "abc"
    assert user.told == ["Waiting for a machine."]
    assert [call[1] for call in user.called("condor_qedit")] == ["PilotSessionSeen"] * 3


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"condor_q": [queue(IDLE), FAILS]}, "The schedd does not answer"),
        ({"condor_q": [queue(RUNNING)], "condor_ssh_to_job": [FAILS]}, "cannot be reached"),
        ({"condor_q": [queue(RUNNING)], "condor_ssh_to_job": [(0, "PLACE /a:b 1 1 1 a", "")]}, "be reached"),
    ],
)
def test_a_long_silence_ends_the_wait(hurry, answers, words):
    with pytest.raises(NoAnswer, match=words):
        asyncio.run(Scripted(**answers).client.enter())


def test_a_tunnel_that_fails_after_a_long_wait_is_tried_again(hurry, monkeypatch):
    def open_tunnel(*_):
        raise NoAnswer("no tunnel")

    monkeypatch.setattr(web, "open_tunnel", open_tunnel)
    answers = [*[queue(IDLE)] * 400, queue(RUNNING)]
    user = Scripted(condor_q=answers, condor_ssh_to_job=[(0, "PLACE /tmp/session.a 1 1 1 abc\n", "")])
    with pytest.raises(NoAnswer, match="no tunnel"):
        asyncio.run(web.WebServer(user.client).keep_reachable(print, patience=5))
    assert len(user.called("condor_ssh_to_job")) > 5


def test_a_removal_that_fails_is_told():
    user = Scripted(condor_q=[FAILS], condor_rm=[FAILS])
    asyncio.run(user.client.discard())
    assert user.told == ["Session 7 cannot be removed now. It will end by itself."]


def test_only_a_final_reason_that_is_repeated_removes_the_job(hurry, monkeypatch):
    reasons = iter(["no_match", "quota.gpus", "quota.gpus", "pilot_ready", "too_large", "too_large"])
    monkeypatch.setattr(waiting, "ask", lambda *_: waiting.Wait(reason := next(reasons), reason, False))
    user = Scripted(condor_q=[queue(IDLE)], condor_config_val=[(0, "http://127.0.0.1:1\n", "")])
    with pytest.raises(Ended, match=r"cannot start\. too_large"):
        asyncio.run(user.client.enter())
    assert user.told == [
        f"Waiting: {each}" for each in ("no_match", "quota.gpus", "pilot_ready", "too_large")
    ]
    assert (user.called("condor_rm"), len(user.called("condor_reschedule"))) == ([("7.0",)], 1)


def test_users_who_wait_for_a_slow_service_leave_threads_for_other_work(monkeypatch):
    users = [Scripted(condor_q=[queue(IDLE), queue()], condor_config_val=[(0, "url", "")]) for _ in range(40)]
    everybody = threading.Barrier(len(users) + 1, timeout=60)
    monkeypatch.setattr(waiting, "ask", lambda *_: waiting.Wait(str(everybody.wait()), "", True))

    async def run():
        waits = asyncio.gather(*(user.client.enter() for user in users), return_exceptions=True)
        await asyncio.to_thread(everybody.wait)
        return await waits

    assert {type(each) for each in asyncio.run(run())} == {Ended}


def test_a_wrong_address_of_the_service_gives_no_reason():
    assert waiting.ask("not a url://", "1.0") is None


def test_an_extension_that_the_job_does_not_hear_of_is_taken_back(hurry):
    user = Scripted(condor_q=[queue(RUNNING)], condor_ssh_to_job=[FAILS])
    with pytest.raises(NoAnswer):
        asyncio.run(user.client.extend(100))
    assert [int(call[-1]) - MARGIN for call in user.called("condor_qedit")] == [700, 600]


@pytest.mark.parametrize(
    ("ad", "words"), [(IDLE, "is waiting"), (RUNNING | {"MachineAttrGLIDEIN_ToDie0": 1600}, "machine ends")]
)
def test_an_extension_that_is_not_possible_changes_nothing(hurry, ad, words):
    user = Scripted(condor_q=[queue(ad)])
    with pytest.raises(SessionError, match=words):
        asyncio.run(user.client.extend(100))
    assert not user.called("condor_qedit")


@pytest.mark.parametrize(("sending", "removals"), [(True, False), (False, True)])
def test_stop_removes_a_job_that_goes_on_unless_it_sends_files(hurry, sending, removals):
    user = Scripted(condor_q=[*[queue(RUNNING | {"TransferringOutput": sending})] * 100, queue()])
    assert asyncio.run(user.client.stop()).normally
    assert bool(user.called("condor_rm")) == removals


@pytest.mark.parametrize(
    "last", [queue({"ClusterId": 7, "PilotSession": "ondemand", "JobStatus": 4, "ExitCode": 1}), queue()]
)
def test_a_session_of_open_ondemand_is_extended_and_stopped_through_the_schedd_alone(hurry, last):
    ad = RUNNING | {"PilotSession": "ondemand", "PilotSessionFolder": None}
    user = Scripted(condor_q=[queue(ad), queue(ad), last])
    assert asyncio.run(user.client.extend(100))[0] == 100
    assert user.called("condor_qedit") == [("-forward", "7.0", "AllowedExecuteDuration", str(700 + MARGIN))]
    assert str(asyncio.run(user.client.stop())) == "Session 7 has ended."
    assert user.called("condor_rm")
    assert not user.called("condor_ssh_to_job")


def test_a_command_that_hangs_is_ended_with_its_children(monkeypatch, tmp_path):
    monkeypatch.setattr(account, "TIMEOUT", 1)
    script = f"trap '' TERM; sleep 1000 & echo $! $TMP >{tmp_path}/left; wait"
    with pytest.raises(NoAnswer):
        asyncio.run(Account.own().run("sh", "-c", script))
    pid, scratch = (tmp_path / "left").read_text().split()
    assert not Path(scratch).exists()
    while Path(f"/proc/{pid}/exe").exists():  # the test's timeout ends this, if the child lives on
        os.sched_yield()


def test_a_command_that_had_to_be_killed_is_waited_for():
    async def run():
        async with Account.own().running("sh", "-c", "trap '' TERM; echo; sleep 1000", stdout=-1) as process:
            await process.stdout.readline()
        return process.returncode

    assert asyncio.run(run()) == -9


def test_accounts_that_get_no_session():
    for name, words in ((pwd.getpwuid(0).pw_name, "system account"), ("no such\0user", "has no account")):
        with pytest.raises(SessionError, match=words):
            Account.named(name, 0)
    with pytest.raises(SessionError, match="Cannot run no-such-condor_q"):
        asyncio.run(Account.own().run("no-such-condor_q"))


@pytest.mark.skipif(sys.platform != "linux", reason="an access point runs Linux")
@pytest.mark.parametrize(
    ("port_for", "socket_of", "answer"), [(0, 0, b"hello"), (1, 0, b"HTTP/1.0 403"), (0, 1, b"")]
)
def test_a_port_joins_only_the_right_account_to_the_right_socket(port_for, socket_of, answer):
    async def echo(reader, writer):
        writer.write(await reader.read(5))
        writer.close()

    async def ask():
        async with Account.own().private_directory() as directory:
            tunnel = Tunnel(None, directory / "server", os.geteuid() + socket_of)
            async with (
                await asyncio.start_unix_server(echo, tunnel.path),
                private_port(("127.0.0.1", 0), {os.geteuid() + port_for}, tunnel.connect) as port,
            ):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(b"hello")
                try:
                    return await reader.read(12)
                except ConnectionResetError:
                    return b""
                finally:
                    writer.close()

    assert asyncio.run(ask()) == answer
