"""Long-lived worker processes, each killed if it misses a deadline."""

import asyncio
import contextlib
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from provisioner.pool.access import Access, PoolError, read_tokens

START_TIMEOUT = 60
MOST_CALLS = 500  # a worker's memory creeps up with each query, so it is then replaced
P = ParamSpec("P")
T = TypeVar("T")


class Overdue(PoolError):
    """The worker missed its deadline, or died, and has been killed."""


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, generation: int) -> None:
        self.process = process
        self.generation = generation
        self.calls = 0

    async def exchange(self, request: object, timeout: float, on_item: Callable[[Any], None]) -> Any:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        stdin.write(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
        while True:
            try:
                async with asyncio.timeout(timeout):
                    size = int.from_bytes(await stdout.readexactly(8))
                    kind, value = pickle.loads(await stdout.readexactly(size))
            except TimeoutError:
                raise Overdue(f"no answer in {timeout:g} s") from None
            except asyncio.IncompleteReadError:
                raise Overdue("the worker process died") from None
            if kind == "error":
                raise PoolError(value)
            if kind == "done":
                return value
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
            self._generation += 1

    async def call(self, timeout: float, function: Callable[P, T], *args: P.args, **_: P.kwargs) -> T:
        result: T = await self._run(function, args, timeout, lambda item: None)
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
        await self._run(function, args, timeout, on_item)

    async def _run(
        self, function: Callable[..., Any], args: object, timeout: float, on_item: Callable[[Any], None]
    ) -> Any:
        worker = await self._take()
        try:
            result = await worker.exchange(
                (function.__module__, function.__name__, args, timeout), timeout, on_item
            )
        except BaseException as error:
            if type(error) is PoolError:  # it answered, so it is sound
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
            await worker.exchange(config, START_TIMEOUT, lambda item: None)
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
