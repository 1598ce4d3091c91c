"""What a backend's tests supply to the contract, and helpers for writing it."""

import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from provisioner.backend import Backend, Program, Refusal, backend_class

T = TypeVar("T")


class Site(ABC):
    """The system behind a backend, real or not, as its administrator sees it. Each test gets an empty one.

    A launched pilot must stay queued until `start` is called, and then run until `finish` is.
    """

    token: str = ""  # the pilots' token, if the backend can read it: it must show in no output
    patience: float = 60  # the longest that a change may take to show in `observe`
    can_be_priced: bool = False  # a pilot says when it got its node, also after it has ended
    passes_exit_record: bool = True  # if not, a pilot's exit code alone says how it ended

    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """The backend's table, as parsed TOML, with its `type`."""

    @abstractmethod
    def program(self) -> Program:
        """What the pilots run. It need not be a real pilot."""

    @abstractmethod
    def pilots(self) -> list[str]:
        """The name of each pilot of any owner that the site holds, ended or not, read without the backend.

        A pilot that was made twice is listed twice.
        """

    @abstractmethod
    def start(self, name: str) -> None:
        """Let a queued pilot run, and return once it does."""

    @abstractmethod
    def finish(self, name: str, last_line: str, exit_code: int) -> None:
        """Make a running pilot print `last_line` and exit."""

    @abstractmethod
    def refusing(self) -> AbstractContextManager[type[Refusal]]:
        """While in this context, the site refuses launches. It gives the kind of refusal to expect."""

    @abstractmethod
    def hanging(self) -> AbstractContextManager[Mapping[str, Any]]:
        """Gives settings to override, with which the backend's calls get no answer. See `silent_server`."""

    # The contract calls each of these only if the backend says that it has the ability.

    def drain_file(self, name: str) -> str:
        """The text of the file that PILOT_DRAIN_FILE names in a running pilot; empty if there is none."""
        raise NotImplementedError("the backend can drain, so give its Site a method `drain_file`")

    def images(self, name: str) -> list[str]:
        """The image of each container that the site will run for a queued pilot, in their order."""
        raise NotImplementedError("the backend can use other images, so give its Site a method `images`")

    def ids(self, name: str) -> tuple[int | None, ...]:
        """The uid, the gid and then the other groups with which the site will start a queued pilot."""
        raise NotImplementedError("the backend can choose a pilot's uid, so give its Site a method `ids`")

    def token_mode(self, name: str) -> int:
        """The permission bits that the token's file will have in a queued pilot."""
        raise NotImplementedError("the backend can separate users, so give its Site a method `token_mode`")


def make_backend(table: Mapping[str, Any], name: str = "site", service: str = "contract") -> Backend[Any]:
    """A new backend from its table, found through its entry point, as the service does it."""
    kind = backend_class(table["type"])
    return kind(name, kind.settings_model.model_validate(table, context={"base": Path.cwd()}), service)


def wait_for(condition: Callable[[], T | None], what: str, patience: float = 60) -> T:
    """The first true value of `condition`."""
    deadline, pause = time.monotonic() + patience, 0.02
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {patience:g} s for {what}")
        time.sleep(pause)
        pause = min(0.5, pause * 1.5)
    return value


@contextmanager
def silent_server() -> Iterator[int]:
    """A port on 127.0.0.1 that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as server:
        yield server.getsockname()[1]
