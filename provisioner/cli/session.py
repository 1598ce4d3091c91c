"""`session`: interactive jobs, for an ordinary user on an access point."""

import asyncio
import math
import signal
import socket
import sys
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

import typer

from provisioner.cli.common import Failure, JsonOption, print_json
from provisioner.cli.terminal import print_table, say
from provisioner.config.values import parse_duration
from provisioner.sessions import login
from provisioner.sessions.account import Account
from provisioner.sessions.client import Client
from provisioner.sessions.errors import Ended, NoAnswer, SessionError
from provisioner.sessions.notes import notes
from provisioner.sessions.port import private_port
from provisioner.sessions.request import Request
from provisioner.sessions.schedd import Schedd
from provisioner.sessions.session import Session, duration_text, parse_id
from provisioner.sessions.web import WebServer
from provisioner.text import printable

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Work in a shell or in Jupyter, in a job."
)

FIRST_PORT = 21_000  # above the range that docs/interactive.md gives to HTCondor

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The session's number.")]
PortOption = Annotated[int | None, typer.Option(min=1024, max=65535, help="Jupyter's port on this host.")]


@app.command()
def start(
    jupyter: Annotated[bool, typer.Option("--jupyter", help="Start JupyterLab, not a shell.")] = False,
    cpus: Annotated[int, typer.Option(metavar="N", help="CPU cores.")] = 1,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="It ends if it uses more memory.")] = "2Gi",
    disk: Annotated[str, typer.Option(metavar="SIZE", help="It ends if it uses more disk.")] = "4Gi",
    gpus: Annotated[int, typer.Option(metavar="N", help="GPUs.")] = 0,
    image: Annotated[str | None, typer.Option(help="A container image to work in.")] = None,
    duration: Annotated[str, typer.Option("--time", metavar="DURATION", help="It ends after this.")] = "4h",
    idle_timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="It ends when nobody has been connected for this long.")
    ] = "1h",
    port: PortOption = None,
) -> None:
    """Start a session, and connect to it."""
    sizes = {"cpus": cpus, "memory": memory, "disk": disk, "gpus": gpus}
    try:
        request = Request.of({**sizes, "image": image, "time": duration, "idle_timeout": idle_timeout})
    except SessionError as error:
        raise Failure(str(error), 2) from None
    _run(_start(request.submit_file("jupyter" if jupyter else "shell"), port))


@app.command("list")
def list_sessions(as_json: JsonOption = False) -> None:
    """Show your sessions, and the time that each has left."""
    _run(_list(as_json))


@app.command()
def connect(number: IdArgument, port: PortOption = None) -> None:
    """Return to a session."""
    _run(_connect(_client(number), port))


@app.command()
def extend(
    number: IdArgument, by: Annotated[str, typer.Option(metavar="DURATION", help="Such as 2h.")]
) -> None:
    """Give a session more time, as far as its machine's lifetime allows."""
    try:
        seconds = math.ceil(parse_duration(by))
    except ValueError as error:
        raise Failure(f"--by: {error}", 2) from None
    if not seconds:
        raise Failure("--by: give a duration above zero, such as 2h", 2)
    _run(_extend(_client(number), seconds))


@app.command()
def stop(number: IdArgument) -> None:
    """End a session, and wait until its files are back."""
    _run(_stop(_client(number)))


def _client(number: str) -> Client:
    try:
        return Client(Account.own(), parse_id(number), _tell)
    except SessionError as error:
        raise Failure(str(error), 2) from None


def _tell(text: str) -> None:
    """Standard output is for the session's own output, and for Jupyter's URL."""
    with suppress(OSError):  # the terminal may be gone
        print(printable(text), file=sys.stderr, flush=True)


def _run(work: Coroutine[Any, Any, None]) -> None:
    async def until_signal() -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel, number)
        try:
            await work
        except asyncio.CancelledError as interruption:
            raise typer.Exit(128 + interruption.args[0]) from None

    try:
        asyncio.run(until_signal())
    except SessionError as error:
        raise Failure(str(error)) from None


async def _start(submit_file: str, port: int | None) -> None:
    account = Account.own()
    client = Client(account, await Schedd(account).submit(submit_file), _tell)
    _tell(f"Session {client.number} is submitted.")
    try:
        await _connect(client, port, is_new=True)
    except (SessionError, asyncio.CancelledError) as error:
        # After a hang-up, the user may come back with `connect`.
        if not client.was_entered and not isinstance(error, Ended) and error.args != (signal.SIGHUP,):
            _tell(f"Removing session {client.number}.")
            await client.discard()
        raise


async def _connect(client: Client, port: int | None, *, is_new: bool = False) -> None:
    kind = (await client.look_up()).kind
    if kind not in ("shell", "jupyter"):
        raise SessionError(f"Session {client.number} belongs to a portal, such as JupyterHub. Open it there.")
    try:
        await (_use_jupyter(client, port) if kind == "jupyter" else _use_shell(client))
    except Ended as ending:
        _report(client, ending)
    except (NoAnswer, asyncio.CancelledError):
        if client.was_entered or not is_new:
            _say_how_to_return(client)
        raise


async def _use_shell(client: Client) -> None:
    session, place = await client.enter()
    _welcome(session, place)
    has_terminal = sys.stdin.isatty()
    if has_terminal and not place.keeps_shell:
        _tell("This image has no tmux, so a dropped connection ends the shell's programs. Its files stay.")
    code = await login.attach(client.account, client.number, has_terminal=has_terminal)
    session, place = await client.enter()
    if has_terminal:  # tmux has covered them
        _welcome(session, place)
    _say_how_to_return(client)
    raise typer.Exit(code)


async def _use_jupyter(client: Client, port: int | None) -> None:
    server = WebServer(client)
    urls: set[str] = set()

    def on_ready(session: Session, place: login.Place) -> None:
        url = f"http://127.0.0.1:{chosen}/lab?token={place.token}"
        if url in urls:
            _tell("Connected again.")
            return
        urls.add(url)
        forward = f"ssh -N -L {chosen}:127.0.0.1:{chosen} {client.account.name}@{socket.gethostname()}"
        _say_time_left(session)
        _tell(f"If your browser is on another computer, run there: {forward}")
        _tell("Keep this command running, and open:")
        print(url, flush=True)

    async with AsyncExitStack() as stack:
        # With the same port each time, an open page works again after `connect`.
        for wanted in [port] if port else [FIRST_PORT + client.number % 10_000, 0]:
            with suppress(OSError):
                listening = private_port(("127.0.0.1", wanted), {client.account.uid}, server.connect)
                chosen = await stack.enter_async_context(listening)
                break
        else:
            raise SessionError(f"The port {port} is in use. Choose another, or leave out --port.")
        await server.keep_reachable(on_ready)


def _say_time_left(session: Session) -> None:
    _tell(f"Session {session.id} is running, and has {duration_text(session.time_left(time.time()))} left.")


def _welcome(session: Session, place: login.Place) -> None:
    _say_time_left(session)
    for note in notes(session, place):
        _tell(note)


def _say_how_to_return(client: Client) -> None:
    number = client.number
    _tell(f"Return with `provisioner session connect {number}`, or end it with `... stop {number}`.")


def _report(client: Client, ending: Ended) -> None:
    folder = client.account.home / (client.session.folder if client.session else "")
    text = (
        f"{ending} Its files are in {folder}." if folder.is_dir() and any(folder.iterdir()) else str(ending)
    )
    if not ending.normally:
        raise Ended(text)
    _tell(text)


async def _list(as_json: bool) -> None:
    now = time.time()
    rows: list[dict[str, Any]] = [
        {
            "id": each.id,
            "kind": each.kind,
            "state": each.state,
            "time_left_s": round(each.time_left(now)),
            "cpus": each.number("RequestCpus"),
            "memory_mib": each.number("RequestMemory"),
            "gpus": each.number("RequestGPUs"),
            "image": each.text("ContainerImage").removeprefix("docker://") or None,
        }
        for each in sorted(await Schedd(Account.own()).sessions(), key=lambda session: session.id)
    ]
    if as_json:
        print_json({"sessions": rows})
    elif rows:
        headings = ("ID", "Kind", "State", "Time left", "CPUs", "MiB", "GPUs", "Image")
        shown = (row | {"time_left_s": duration_text(row["time_left_s"])} for row in rows)
        print_table(headings, (list(row.values()) for row in shown))
    else:
        say("You have no session.")


async def _extend(client: Client, seconds: int) -> None:
    added, left = await client.extend(seconds)
    if added < seconds:
        say(f"Only {duration_text(added)} could be added, since the session's machine ends then.")
    say(f"Session {client.number} has {duration_text(left)} left.")


async def _stop(client: Client) -> None:
    _report(client, await client.stop())
