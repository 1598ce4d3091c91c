"""`make demo-jupyter`: JupyterHub on the lab, for a browser on the host. It runs until Ctrl-C."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import closing, suppress

from lab import host, lifecycle
from lab.access_point import JUPYTER, AccessPoint
from lab.host import LabError
from lab.hub import Hub
from lab.sandbox import Sandbox
from provisioner.sessions.port import relay

USERS = ("ada", "ben", "cleo")
PROFILES = {
    "small": {"title": "Small", "memory": "1Gi", "disk": "1Gi", "time": "2h"},
    "gpu": {"title": "With a simulated GPU", "cpus": 2, "disk": "1Gi", "gpus": 1, "time": "1h"},
}


def start_hub(sandbox: Sandbox) -> Hub:
    pool = sandbox.pool()
    namespace = sandbox.namespace(pool)
    namespace.add_resource("nvidia.com/gpu")
    service = sandbox.service(pool, namespace)
    ap = AccessPoint(sandbox.folder, pool, namespace, service, *USERS)
    simulated = {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}}
    gpu = {"as_user": True, "gpu": "nvidia.com/gpu", "pilot": simulated, "quota": {"gpus": 1}}
    service.configure(ap.settings(cpu={"as_user": True}, gpu=gpu)).start()
    return Hub(sandbox.folder / "hub", ap, {"PilotSpawner.profiles": PROFILES}).start()


async def forward(listener: socket.socket, port: int) -> None:
    """`listener` is in the host's network, and `port` in the lab's."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            await relay((reader, writer), await asyncio.open_connection("127.0.0.1", port))

    async with await asyncio.start_server(serve, sock=listener):
        await asyncio.Event().wait()


def main() -> None:
    host.require_root_on_linux()
    os.umask(0o022)  # the node's ordinary accounts must be able to read the lab's files
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    JUPYTER.path()
    try:
        listener = socket.create_server(("127.0.0.1", 8000))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener, lifecycle.running(), closing(Sandbox()) as sandbox:
        hub = start_hub(sandbox)
        print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/")
        print(f"Log in as {', '.join(USERS[:-1])} or {USERS[-1]}, with the password {hub.password}")
        print("There is one GPU, so a second user of it is told why they wait.")
        print("Ctrl-C ends the demo, and deletes its files.", flush=True)
        asyncio.run(forward(listener, hub.port))


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"lab: {error}")
    except KeyboardInterrupt:
        pass
