"""How a worker authenticates to the pool."""

import base64
import json
import math
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from provisioner import files
from provisioner.errors import CallError

UNREACHABLE = "cannot connect"
_TOKEN = re.compile(r"[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}", re.ASCII)


class PoolError(CallError):
    """A query or an evaluation failed. The text is for the operator."""


@dataclass(frozen=True)
class Access:
    anonymous: bool = False  # whether to go on when authentication fails
    timeout: float = 20
    config: tuple[tuple[str, str], ...] = ()
    token_file: Path | None = None
    tokens: tuple[str, ...] = field(default=(), repr=False)  # in place of a file

    def htcondor_config(self, token_directory: Path) -> dict[str, str]:
        seconds = str(max(1, round(self.timeout)))
        config = {"Q_QUERY_TIMEOUT": seconds, "QUERY_TIMEOUT": seconds}
        # The bindings give a schedd 20 s whatever Q_QUERY_TIMEOUT says, and a million jobs take longer.
        config["TIMEOUT_MULTIPLIER"] = str(math.ceil(self.timeout / 20))
        if self.anonymous:
            config |= {
                "SEC_CLIENT_AUTHENTICATION": "PREFERRED",
                "SEC_CLIENT_ENCRYPTION": "OPTIONAL",
                "SEC_CLIENT_INTEGRITY": "OPTIONAL",
            }
        else:
            config["SEC_CLIENT_AUTHENTICATION"] = "REQUIRED"
        if self.token_file or self.tokens:
            # HTCondor reads the system directory as root, and the other as any other user.
            config["SEC_TOKEN_DIRECTORY"] = config["SEC_TOKEN_SYSTEM_DIRECTORY"] = str(token_directory)
        return config | dict(self.config)


def tokens_in(text: str) -> tuple[str, ...]:
    return tuple(line for line in map(str.strip, text.splitlines()) if _TOKEN.fullmatch(line))


def read_tokens(path: Path) -> tuple[str, ...]:
    try:
        if tokens := tokens_in(files.read_text(path)):
            return tokens
    except files.Unreadable as error:
        raise PoolError(f"token file {path} {error}") from None
    raise PoolError(f"token file {path} holds no token; a token is one line, with two dots in it")


def expiry(token: str) -> float | None:
    """When a token says that it expires, if it ever does."""
    try:
        return float(int(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"]))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


def diagnosed(error: Exception, address: str) -> PoolError:
    """HTCondor's errors for a closed port and a refused token look alike. A TCP connection shows which."""
    found = urlsplit("//" + address.strip("<>"))
    try:
        socket.create_connection((found.hostname, found.port or 9618), timeout=2).close()
    except (OSError, ValueError) as cause:
        return PoolError(f"{UNREACHABLE}: {getattr(cause, 'strerror', None) or cause}")
    return PoolError(
        f"it is up, but did not accept our credentials or our query, or is restarting ({str(error).strip()})"
    )
