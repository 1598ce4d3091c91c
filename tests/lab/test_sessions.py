"""`provisioner session`, as ordinary users on the access point, with the real service."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest
from queues import backend, name, pilots

from lab import node, registry
from lab.access_point import AccessPoint
from lab.host import wait_for

FETCH = """\
import sys, urllib.request as u
try: print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).status)
except u.HTTPError as error: print(error.code, error.read().decode())
"""


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, ap, user, *arguments):
        self.ap, self.user, self.text = ap, user, ""
        self.fd, far = pty.openpty()
        os.set_blocking(self.fd, False)
        self.process = ap.session(user, *arguments, stdin=far, stdout=far, stderr=far)
        os.close(far)

    def sees(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            with suppress(OSError):
                while data := os.read(self.fd, 2**16):
                    self.text += data.decode(errors="replace")
            match = re.search(pattern, self.text)
            if has_ended and not match:
                pytest.fail(f"the command has ended, after: {self.text[-3000:]}")
            assert match, self.text[-3000:]
            return match

        return wait_for(found, pattern, 120)

    def type(self, line):
        os.write(self.fd, f"{line}\r".encode())

    def signal(self, number):
        [pid] = (pid for pid, args in self.ap.processes(self.user).items() if "-m provisioner" in args)
        node.run("kill", f"-{number}", str(pid))

    def ends(self, code):
        assert self.process.wait(120) == code
        os.close(self.fd)


def run(ap, user, *arguments, stdin="", code=0):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = ap.session(user, *arguments, text=True, **pipes)
    output = process.communicate(stdin, timeout=180)[0]
    assert process.returncode == code, output
    return output


def fetch(ap, user, url):
    return ap.start(user, "python3", "-c", FETCH, url, stdout=subprocess.PIPE, text=True).communicate()[0]


def nothing_is_left(ap):
    wait_for(lambda: not ap.pool.jobs(), "the queue to be empty")
    for user in ap.users:
        assert ap.processes(user) == {}
        assert node.run("find", "/tmp", "-maxdepth", "1", "-user", user) == ""


def test_a_shell_whose_files_are_transferred(sandbox, pool, namespace, service):
    ap = AccessPoint(sandbox.folder, pool, namespace, service, "carol", "dave")
    namespace.enforce("baseline")
    pilot = {"separate_users": True, "lifetime": "30m", "retirement": "30m", "job_images": [registry.PATTERN]}
    service.configure({"pilot": pilot, **backend(**registry.trust(namespace))}).start()
    home = ap.homes / "carol"

    shell = Terminal(ap, "carol", "start", "--time", "10m")
    shell.sees(r"Waiting.*(?s:.*)copied to ~/session-1 (?s:.*)min left")
    shell.type("kept=$((6 * 7)); echo first >note; ln -s /usr link; mkdir -p a/b; chmod -w a; echo set-$kept")
    shell.sees("set-42")
    assert "same account" not in shell.text
    shell.signal(signal.SIGHUP)
    shell.ends(129)
    assert ap.processes("carol") == {}

    [row] = json.loads(run(ap, "carol", "list", "--json"))["sessions"]
    assert (row["id"], row["state"]) == (1, "running")
    assert 0 < row["time_left_s"] <= 600
    assert "You have no session 1" in run(ap, "dave", "stop", "1", code=1)
    assert "could be added, since" in run(ap, "carol", "extend", "1", "--by", "2h")
    [job] = pool.jobs()
    assert job["JobCurrentStartDate"] + job["AllowedExecuteDuration"] == job["MachineAttrGLIDEIN_ToDie0"]
    assert job["PilotSession"] == "shell"

    shell = Terminal(ap, "carol", "connect", "1")
    shell.sees(r"5\d min left")  # as the job itself counts it
    shell.type("echo again-$kept; sleep 1000")
    shell.sees("again-42")
    shell.type("\x03exit")
    shell.sees(f"Session 1 has ended. Its files are in {home}/session-1")
    shell.ends(0)
    assert (home / "session-1/note").read_text() == "first\n"
    assert "link -> /usr" in (home / "session-1/session-not-copied.txt").read_text()

    # These need no more than the one pilot, which has one core.
    assert "same account" not in run(
        ap, "dave", "start", "--time", "10m", "--idle-timeout", "10s", stdin="echo a >a"
    )
    assert "cannot start. The job declares a longer run" in run(ap, "carol", "start", code=1)
    missing = f"{registry.PUBLIC}/missing:1"
    output = run(ap, "carol", "start", "--time", "10m", "--image", missing, code=1)
    assert "cannot start. The job's container image cannot be pulled" in output
    wait_for(lambda: pool.history("ClusterId == 2"), "the abandoned session to end")
    assert "since nobody was connected" in run(ap, "dave", "connect", "2", code=1)
    assert (ap.homes / "dave/session-2/a").read_text() == "a\n"

    def interrupted(number, action, message, *options):
        shell = Terminal(ap, "carol", "start", "--time", "10m", *options)
        shell.sees(r"(?s)has no tmux.*\$ " if options else "min left")
        shell.type("echo saved >note; echo done-$?")
        shell.sees("done-0")
        action()
        shell.sees(message)
        shell.ends(1)
        note = home / f"session-{number}/note"
        assert wait_for(note.read_text, "the file to come back") == "saved\n"

    interrupted(5, lambda: pool.condor("condor_hold", "-reason", "too warm", "5"), "held its job: too warm")
    interrupted(
        6,
        lambda: [namespace.delete("Pod", name(pod)) for pod in pilots(namespace, "Running")],
        "its machine was taken back",
        *("--image", registry.image("busybox")),
    )
    nothing_is_left(ap)

    pool.schedd.stop("schedd")
    assert "The schedd does not answer" in run(ap, "carol", "start", code=1)
    assert ap.processes("carol") == {}


def test_jupyter_in_the_home(sandbox, pool, namespace, service):
    ap = AccessPoint(sandbox.folder, pool, namespace, service, "erin", "frank")
    service.configure(ap.settings(home={"as_user": True})).start()
    (ap.homes / "erin/mine.txt").write_text("mine")

    first = Terminal(ap, "erin", "start", "--jupyter")
    address, token = first.sees(r"(http://127.0.0.1:\d+)/lab\?token=(\w+)\r").groups()
    assert "You work in your home directory" in first.text
    url = f"{address}/api/contents/mine.txt?token={token}"
    assert fetch(ap, "erin", url) == "200\n"
    assert fetch(ap, "erin", url.partition("?")[0]).startswith("403")
    assert fetch(ap, "frank", url).startswith("403 This port belongs to another user")
    assert token not in json.dumps(pool.jobs()) + node.run("ps", "-eww", "-o", "args")

    [ssh] = (pid for pid, args in ap.processes("erin").items() if args.startswith("ssh "))
    node.run("kill", "-KILL", str(ssh))
    first.sees("Connected again")
    assert fetch(ap, "erin", url) == "200\n"
    first.signal(signal.SIGINT)
    first.sees("provisioner session connect 1")
    first.ends(130)

    second = Terminal(ap, "erin", "connect", "1")
    second.sees(f"{address}/lab.token={token}")
    assert run(ap, "erin", "stop", "1") == "Session 1 has ended.\n"
    second.sees("Session 1 has ended")
    second.ends(0)
    assert not list((ap.homes / "erin").glob("session*"))
    nothing_is_left(ap)
