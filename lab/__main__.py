"""The lab's command line."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType

from lab import access_point, guest, host, images, lifecycle, machine, node, programs, recipe, release
from lab.cluster import Namespace
from lab.host import RUN, LabError
from lab.pool import Pool
from lab.service import Service

PLAY = RUN / "play"
POOL = Pool(PLAY / "pool", 9618)
NAMESPACE = Namespace("pilots", PLAY)
GUEST_TESTS = (
    "tests/lab/test_lab.py::test_a_pilot_has_a_memory_limit_and_on_cgroup_v2_an_oom_group",
    "tests/lab/test_pilot_overruns.py",
)


def up() -> int:
    """start the lab and keep it, with a pool, a namespace and a settings file to play with"""
    with lifecycle.running(keep=True), host.lock("play"):
        if not (PLAY / "provisioner.toml").exists():
            POOL.close()  # in case an earlier try was cut short
            POOL.create()
            NAMESPACE.create(POOL.pilot_token_file.read_text())
            Service(PLAY, POOL, NAMESPACE).configure({"service": {"listen": "127.0.0.1:9410"}})
    return status()


def down() -> int:
    """end the lab and all that runs in it"""
    lifecycle.down()
    return 0


def status() -> int:
    """say whether the lab is up (exit 0) or down (exit 1), and where things are"""
    if not lifecycle.is_up():
        print("The lab is down.")
        return 1
    print(f"The lab is up.\n  kubeconfig  {node.KUBECONFIG}\n  logs        {RUN / 'logs'}")
    if (PLAY / "provisioner.toml").exists():
        print(f"  collector   {POOL.address}\n  namespace   {NAMESPACE.name}")
        print(f"  settings    {PLAY / 'provisioner.toml'}")
    return 0


def run(*command: str) -> int:
    """run a host command in the lab's network, starting the lab for it if it is down"""
    with lifecycle.running():
        return _call(*command)


def on_node(*command: str) -> int:
    """run a command on the node, such as bash or ctr"""
    return _call(*node.enter(), "env", "-i", f"PATH={node.PATH}", *command)


def condor(*command: str) -> int:
    """run an HTCondor command, such as condor_q -allusers, in the pool that `up` made"""
    return on_node(f"CONDOR_CONFIG={_pool().config_file}", *command)


def submit() -> int:
    """submit the submit file on standard input to that pool"""
    cluster = _pool().submit(sys.stdin.read())
    print(f"Submitted cluster {cluster}. Its output will be in {POOL.schedd.home()}")
    return 0


def tool(*command: str) -> int:
    """run kubectl, helm, apptainer, promtool or prometheus"""
    line = [*programs.command(command[0]), *command[1:]]
    return run(*line) if lifecycle.is_up() else _call(*line)


def image() -> int:
    """build the pilot image if its files changed, load it if the lab is up, and print its name"""
    print(images.PILOT.load() if lifecycle.is_up() else images.PILOT.build())
    return 0


def prepare() -> int:
    """build all images now, so that no test is slowed by a build"""
    with ThreadPoolExecutor(1) as beside:  # a build uses only one core
        trees = beside.map(
            recipe.Part.path, (recipe.NODE, recipe.REGISTRY, recipe.OLDER_DEBIAN, machine.SMALLEST)
        )
        images.PILOT.rootfs()
        images.PROVISIONER.build()
        release.pilot_on_own_htcondor().build()
        for part in (recipe.KUBERNETES, recipe.APPTAINER, access_point.JUPYTER):
            part.path()
        list(trees)
    return 0


def demo() -> int:
    """run a mixed queue from start to end, and show what happens"""
    from lab.demo import main

    with lifecycle.running():
        return main()


def in_guest(*command: str) -> int:
    """run a command on cgroup v2, in a QEMU guest; by default, the demo and the tests of overruns"""
    if not command:
        python = shlex.quote(sys.executable)
        both = f'{python} -m lab demo; demo=$?; {python} -m pytest -v "$@" && exit $demo'
        command = ("sh", "-c", both, "sh", *GUEST_TESTS)
    return guest.run([sys.executable, "-m", "lab", "run", *command])


def _pool() -> Pool:
    if not (lifecycle.is_up() and POOL.config_file.exists()):
        raise LabError("there is no pool to play with: start one with `python -m lab up`")
    return POOL


def _call(*command: str) -> int:
    """Run a command in the foreground. If we are told to end, it ends first."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        raise LabError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        code = child.wait()
    except (KeyboardInterrupt, SystemExit) as interruption:
        if isinstance(interruption, SystemExit):  # on Ctrl-C, the terminal has told it already
            child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(20)
        raise
    finally:
        child.kill()
    return code if code >= 0 else 128 - code


def _exit(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def main() -> int:
    parser = argparse.ArgumentParser("python -m lab", description="A real pool and cluster.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for plain in (up, down, status, demo, submit, image, prepare):
        commands.add_parser(plain.__name__, help=plain.__doc__).set_defaults(call=plain, line=None)
    wrappers = {"run": run, "condor": condor, "node": on_node, "tool": tool, "guest": in_guest}
    for name, wrapper in wrappers.items():
        command = commands.add_parser(name, help=wrapper.__doc__)
        command.add_argument("line", nargs=argparse.REMAINDER, metavar="CMD...")
        command.set_defaults(call=wrapper)
    arguments = parser.parse_args()
    if arguments.line == [] and arguments.call is not in_guest:
        parser.error("give the command to run")
    try:
        host.require_root_on_linux()
        os.umask(0o022)  # the node's ordinary accounts must be able to read the lab's files
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, _exit)
        return int(arguments.call(*arguments.line or ()))
    except LabError as error:
        host.say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
