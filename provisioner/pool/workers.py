"""Long-lived worker processes, each killed if it misses a deadline."""

import asyncio
import contextlib
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from provisioner.pool.access import Access, PoolError, read_tokens
from provisioner.sources import cancel

START_TIMEOUT = 60
MOST_CALLS = 500  # a worker's memory grows a little with each query, so it is then replaced
TICK = 0.25  # seconds; a deadline is counted in these steps
P = ParamSpec("P")
T = TypeVar("T")


class Overdue(PoolError):
    """The worker missed its deadline and was killed, or it died."""


class WorkerTooSlow(PoolError):
    """The call used up a limit of CPU time that it had set itself, which ended the worker."""


def _ignore(value: object) -> None:
    pass


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, generation: int) -> None:
        self.process = process
        self.generation = generation
        self.calls = 0
        self._silent = 0.0  # seconds since the request or the last reply

    async def exchange(
        self,
        request: object,
        timeout: float,
        on_item: Callable[[Any], None] = _ignore,
        on_silence: Callable[[float], None] = _ignore,
    ) -> Any:
        """Time is counted in ticks, so a blocked event loop or a stalled machine uses up only one tick."""
        assert self.process.stdin
        self.process.stdin.write(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
        replies, tick = asyncio.create_task(self._receive(on_item)), min(TICK, timeout / 4)
        self._silent = 0
        try:
            while self._silent < timeout:
                await asyncio.wait([replies], timeout=tick)
                if replies.done():
                    return replies.result()
                self._silent += tick
                on_silence(self._silent)
            raise Overdue(f"no answer in {timeout:g} s")
        finally:
            await cancel([replies])

    async def _receive(self, on_item: Callable[[Any], None]) -> Any:
        stdout = self.process.stdout
        assert stdout
        while True:
            try:
                size = int.from_bytes(await stdout.readexactly(8))
                kind, value = pickle.loads(await stdout.readexactly(size))
            except asyncio.IncompleteReadError:
                if await self.process.wait() == -signal.SIGPROF:
                    raise WorkerTooSlow("it took too much CPU time") from None
                raise Overdue("the worker process died") from None
            if kind == "error":
                raise PoolError(value)
            if kind == "done":
                return value
            self._silent = 0
            on_item(value)

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.communicate()


class Workers:
    """Starts a process whenever none is free, so callers limit how many calls they make at once."""

    def __init__(self, access: Access) -> None:
        self._access = access
        # HTCondor takes tokens only from a directory, and only with its own owner and mode.
        self._directory = tempfile.TemporaryDirectory(prefix="provisioner-")
        self.tokens: tuple[str, ...] = ()
        self._generation = 0
        self._free: list[_Worker] = []

    def refresh_token(self) -> None:
        """Pick up a rotated token. Workers cache sessions and refusals, so they are replaced."""
        tokens = read_tokens(self._access.token_file) if self._access.token_file else self._access.tokens
        if tokens != self.tokens:
            (Path(self._directory.name) / "token").touch(0o600)
            (Path(self._directory.name) / "token").write_text("\n".join(tokens) + "\n")
            self.tokens = tokens
            self.replace_all()

    def replace_all(self) -> None:
        """Later calls get new processes. Calls that are under way go on."""
        self._generation += 1

    async def call(self, timeout: float, function: Callable[P, T], *args: P.args, **_: P.kwargs) -> T:
        result: T = await self.run(function, args, timeout)
        return result

    async def stream(
        self,
        timeout: float,
        on_item: Callable[[T], None],
        function: Callable[P, Iterator[T]],
        *args: P.args,
        **_: P.kwargs,
    ) -> None:
        """Run a generator. The deadline is for each item."""
        await self.run(function, args, timeout, on_item)

    async def run(
        self,
        function: Callable[..., Any],
        args: object,
        timeout: float,
        on_item: Callable[[Any], None] = _ignore,
        on_silence: Callable[[float], None] = _ignore,
    ) -> Any:
        """`on_silence` gets the seconds without a reply at every tick. If it raises, the call ends."""
        worker = await self._take()
        try:
            request = (function.__module__, function.__name__, args, timeout)
            result = await worker.exchange(request, timeout, on_item, on_silence)
        except BaseException as error:
            if type(error) is PoolError:  # it answered, so it can be used again
                self._free.append(worker)
            else:
                await worker.kill()
            raise
        self._free.append(worker)
        return result

    async def _take(self) -> _Worker:
        while self._free:
            worker = self._free.pop()
            worker.calls += 1
            current = worker.generation == self._generation and worker.calls < MOST_CALLS
            if current and worker.process.returncode is None:
                return worker
            await worker.kill()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "provisioner.pool.worker", self._directory.name),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the service, which ends its workers
        )
        worker = _Worker(process, self._generation)
        try:
            config = self._access.htcondor_config(Path(self._directory.name))
            await worker.exchange(config, START_TIMEOUT)
        except BaseException as error:
            await worker.kill()
            if isinstance(error, Overdue):  # not the fault of the call that it was for
                raise OSError(f"a worker could not start ({error}); check HTCondor's configuration") from None
            raise
        return worker

    async def close(self) -> None:
        """Calls under way must have been cancelled, which kills their workers."""
        while self._free:
            await self._free.pop().kill()
        self._directory.cleanup()
