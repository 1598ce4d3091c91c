"""Starting and ending the lab, which any number of commands may be using at once."""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from lab import cluster, host, images, node, recipe
from lab.host import CACHE, RUN, LabError, wait_for

READY = RUN / "ready"
KEPT = RUN / "kept"
SUITE = RUN / "suite"
CLIENT_CONFIG = RUN / "condor_config"


def is_up() -> bool:
    return node.pid() is not None and READY.exists()


@contextmanager
def running(keep: bool = False) -> Iterator[None]:
    """Join the lab's network, starting the lab if need be.

    The last user to leave ends the lab, unless one of them asked to keep it.
    """
    (CACHE / "locks").mkdir(parents=True, exist_ok=True)
    with (CACHE / "locks" / "users").open("w") as users:
        try:
            with host.lock("lifecycle"):
                fcntl.flock(users, fcntl.LOCK_SH)
                if not is_up():
                    _start()
                _require_same_suite()
                if keep:
                    KEPT.touch()
            node.join_network()
            os.environ.update(KUBECONFIG=str(node.KUBECONFIG), CONDOR_CONFIG=str(CLIENT_CONFIG))
            os.environ["PATH"] += f":{recipe.KUBERNETES.path()}/bin"
            yield
        finally:
            with _uninterrupted(), host.lock("lifecycle"):
                try:
                    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    pass
                else:
                    if not (KEPT.exists() and is_up()):
                        node.halt()
                fcntl.flock(users, fcntl.LOCK_UN)


def down() -> None:
    with _uninterrupted(), host.lock("lifecycle"):
        node.halt()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut the clean-up short."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _start() -> None:
    node.halt()  # whatever a killed start left
    host.say("starting")
    node.boot()
    node.join_network()
    logs = f"(the logs are in {RUN / 'logs'})"
    wait_for(lambda: cluster.request("GET", "/readyz"), f"the API server {logs}")
    host.write_secret(node.KUBECONFIG, node.kubeconfig(node.ADMIN_TOKEN_FILE.read_text()))
    images.load_pause()
    wait_for(_node_is_ready, f"the kubelet {logs}")
    CLIENT_CONFIG.write_text(
        f"NETWORK_INTERFACE = {node.ADDRESS}\nNO_DNS = true\nDEFAULT_DOMAIN_NAME = lab\n"
    )
    SUITE.write_text(recipe.SUITE)
    READY.touch()


def _require_same_suite() -> None:
    if SUITE.exists() and (suite := SUITE.read_text()) != recipe.SUITE:
        raise LabError(
            f"the running lab has the Debian suite {suite!r}, not {recipe.SUITE!r}: "
            f"end it with `python -m lab down`, or set PROVISIONER_LAB_SUITE={suite}"
        )


def _node_is_ready() -> bool:
    conditions = (cluster.Cluster().get("Node", node.NAME) or {}).get("status", {}).get("conditions", [])
    return any(item["type"] == "Ready" and item["status"] == "True" for item in conditions)
