"""The JupyterHub spawner `htcondor-pilot`. See docs/jupyterhub.md."""

import asyncio
import hashlib
import os
import pwd
import re
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from ipaddress import IPv4Address
from typing import Any
from urllib.parse import urlsplit

from jupyterhub.spawner import Spawner, SpawnException
from traitlets import Bool, Dict, Integer, Unicode, default

from provisioner.sessions.account import Account
from provisioner.sessions.client import Client
from provisioner.sessions.errors import SessionError
from provisioner.sessions.port import Address, private_port
from provisioner.sessions.profiles import Profile, choose_profile, parse_profiles, profile_form
from provisioner.sessions.schedd import Schedd
from provisioner.sessions.web import WebServer
from provisioner.text import printable

# Only root can listen on this port, so no user can take a server's place while the hub is down.
PORT = 888
PATIENCE = 600
"""For how many seconds a lost tunnel is tried again."""


class PilotSpawner(Spawner):  # type: ignore[misc]
    """Runs each server as an HTCondor job of its user. The hub runs as root on the access point."""

    profiles = Dict(default_value={"default": {}}, help="What users may start, by name.").tag(config=True)
    min_uid = Integer(1000, help="Accounts with a lower uid get no server.").tag(config=True)
    proxy_user = Unicode(help="The proxy's account, if that is not the hub's.").tag(config=True)
    allow_shared_account = Bool(
        False, help="Start servers also in pilots that run all users' jobs under one account."
    ).tag(config=True)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._number = 0
        self._last_ending = ""
        self._messages: list[str] = []
        self._connection: asyncio.Task[None] | None = None
        self._is_ready = asyncio.Event()

    @default("start_timeout")
    def _default_start_timeout(self) -> int:
        return 1200

    @default("port")
    def _default_port(self) -> int:
        return 8888  # Jupyter listens on a socket, and refuses to if it is told any port but its default

    @default("hub_connect_url")
    def _default_hub_connect_url(self) -> str:
        return "http+unix://hub"  # job.sh puts in the path of the socket

    @default("notebook_dir")
    def _default_notebook_dir(self) -> str:
        return "~"

    @default("options_form")
    def _default_options_form(self) -> object:
        async def form(spawner: object) -> str:
            await self.apply_group_overrides()  # the hub does that only when a server starts
            return profile_form(self._offered(), self._last_ending)

        return form

    @default("options_from_form")
    def _default_options_from_form(self) -> object:
        return lambda form: {name: values[0] for name, values in form.items() if name != "_xsrf"}

    @default("apply_user_options")
    def _default_apply_user_options(self) -> object:
        return lambda spawner, options: None  # `start` checks them

    def _offered(self) -> dict[str, Profile]:
        try:
            return parse_profiles(self.profiles)
        except SessionError as error:
            raise _failure(f"Tell the hub's administrator: in PilotSpawner.profiles, {error}") from None

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "session": self._number, "last_ending": self._last_ending}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._number, self._last_ending = state.get("session", 0), state.get("last_ending", "")

    def clear_state(self) -> None:
        super().clear_state()
        self._number, self._connection = 0, None

    async def start(self) -> Address:
        self._last_ending, self._messages = "", []
        self._is_ready.clear()
        try:
            # The hub's own timeout would not say what the server was waiting for.
            async with asyncio.timeout(self.start_timeout * 0.95):
                await self._submit()
                await self._connect(start_script(self.get_env(), [*self.cmd, *self.get_args()]))
            return self._address
        except BaseException as error:
            giving_up = asyncio.create_task(self._give_up())
            while not giving_up.done():  # a hub that shuts down cancels this more than once
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(giving_up)
            if isinstance(error, TimeoutError):
                last = "".join(self._messages[-1:])
                raise _failure(f"The server did not start in time. Try again later. {last}") from None
            if isinstance(error, SessionError):
                raise _failure(str(error)) from None
            raise

    async def _give_up(self) -> None:
        await self._disconnect()
        if self._number:
            await self._client().discard()
            self._number = 0

    async def _submit(self) -> None:
        profile, account = choose_profile(self._offered(), self.user_options), self._account()
        if self.internal_ssl or urlsplit(self.hub.api_url).scheme != "http":
            raise SessionError(
                "Tell the hub's administrator: the hub's API must use plain HTTP, on a TCP port."
            )
        self._proxy_uids()  # a wrong name must not cost a job
        schedd, folder = Schedd(account), folder_name(self.name)
        # One that the hub has lost would later overwrite the new one's files.
        for session in await schedd.sessions():
            if session.kind == "hub" and session.folder == folder:
                self._tell("Stopping your earlier server.")
                await Client(account, session.id, self._tell).stop()
        code, _, errors = await account.run("mkdir", "-p", "--", str(account.home / folder))
        if code:
            raise SessionError(f"Your home directory on the access point cannot be written: {errors.strip()}")
        # A read-only file or directory there would stop the copy back.
        await account.run("chmod", "-R", "u+w", "--", str(account.home / folder))
        text = profile.submit_file("hub", folder, profile.submit, only_private=not self.allow_shared_account)
        self._number = await schedd.submit(text)
        self._tell(f"Session {self._number} is submitted.")

    async def _connect(self, script: str) -> None:
        self._connection = connection = asyncio.create_task(self._keep_connected(script))
        ready = asyncio.create_task(self._is_ready.wait())
        try:
            await asyncio.wait([connection, ready], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        if connection.done():
            connection.result()

    async def _keep_connected(self, script: str) -> None:
        hub = urlsplit(self.hub.api_url)
        server = WebServer(self._client(), script, hub.netloc if hub.port else f"{hub.netloc}:80")
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(
                    private_port(self._address, self._proxy_uids(), server.connect)
                )
            except OSError as error:
                raise SessionError(
                    f"Tell the hub's administrator: the hub must be root, and the port {PORT} free: {error}"
                ) from None
            await server.keep_reachable(lambda *_: self._is_ready.set(), PATIENCE)

    def _proxy_uids(self) -> set[int]:
        try:
            return {os.geteuid(), *([pwd.getpwnam(self.proxy_user).pw_uid] if self.proxy_user else [])}
        except KeyError:
            raise SessionError(
                "Tell the hub's administrator: PilotSpawner.proxy_user is no account."
            ) from None

    async def _disconnect(self) -> None:
        if connection := self._connection:
            connection.cancel()
            await asyncio.gather(connection, return_exceptions=True)

    async def poll(self) -> int | None:
        """An open tunnel shows that the server lives, so this costs the schedd nothing."""
        if not self._number:
            return 0
        if not self._connection:  # the hub has restarted
            with suppress(SessionError, TimeoutError):
                await asyncio.wait_for(self._connect(""), self.http_timeout)
        connection = self._connection
        if not connection or not connection.done() or connection.cancelled():
            return None
        error = connection.exception()
        self.log.warning("The server of %s has ended: %s", self.user.name, printable(error))
        self._last_ending = str(error)
        await self.stop()
        return 1

    async def stop(self, now: bool = False) -> None:
        await self._disconnect()
        try:
            if self._number:
                await self._client().stop()
        except SessionError as error:  # with no tunnel, the job ends after its idle timeout
            self.log.warning("Cannot stop the job of %s: %s", self.user.name, printable(error))
        self._number = 0

    async def progress(self) -> AsyncIterator[dict[str, Any]]:
        sent = 0
        while True:
            for message in self._messages[sent:]:
                sent += 1
                yield {"progress": min(15 * sent, 90), "message": message}
            await asyncio.sleep(0.2)

    def _tell(self, text: str) -> None:
        self.log.info("%s: %s", self.user.name, printable(text))
        if not self._is_ready.is_set():
            self._messages.append(text)

    def _account(self) -> Account:
        return Account.named(self.user.name, self.min_uid)

    def _client(self) -> Client:
        return Client(self._account(), self._number, self._tell)

    @property
    def _address(self) -> Address:
        """Each job has a loopback address of its own, and keeps it when the hub restarts."""
        # A host may have several hubs.
        offset = int(hashlib.sha256(self.hub.api_url.encode()).hexdigest(), 16)
        return str(IPv4Address("127.128.0.0") + (offset + self._number) % (2**23 - 1)), PORT


def folder_name(server_name: str) -> str:
    """A user chooses a server's name, so only its plain characters are used."""
    if not server_name:
        return "jupyterhub"
    plain = re.sub(r"[^a-z0-9]+", "-", server_name.lower())[:30].strip("-")
    digest = hashlib.sha256(server_name.encode()).hexdigest()[:8]
    return f"jupyterhub-{plain}" if plain == server_name else f"jupyterhub-{plain}--{digest}"


def start_script(env: Mapping[str, object], command: Sequence[str]) -> str:
    exports = (f"export {shlex.quote(f'{name}={value}')}\n" for name, value in env.items())
    return "".join(exports) + f"set -- {shlex.join(command)}\n"


def _failure(text: str) -> Exception:
    error: Exception = SpawnException(text, reason="htcondor")
    error.jupyterhub_message = text  # type: ignore[attr-defined]
    return error
