"""Who sent a request. docs/access.md has the rules."""

import hmac
import ipaddress
import re
from collections.abc import Iterator
from pathlib import Path

from provisioner.backend import Finding
from provisioner.config.settings import ServiceSettings, Settings
from provisioner.files import Unreadable, read_text
from provisioner.model import PoolView
from provisioner.reporting.viewer import OPERATOR, Viewer, canonical
from provisioner.service.replies import Incoming, Refusal

SECRET_HEADER = "X-Proxy-Secret"
_NEW_SECRET = "make one with `openssl rand -hex 32`"


def read_secret(path: Path) -> str:
    """Raises Unreadable."""
    if not re.fullmatch(r"[!-~]{16,1000}", secret := read_text(path).strip()):
        raise Unreadable(f"must hold one word of 16 to 1000 ASCII characters; {_NEW_SECRET}")
    return secret


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Identities:
    """`viewer` reads no file, so that the server's thread may call it."""

    def __init__(self, settings: Settings) -> None:
        self._seen_domains: set[str] = set()
        self.refresh(settings, PoolView())

    def refresh(self, settings: Settings, pool: PoolView) -> None:
        # A domain is not forgotten, or another would take its place while its schedds are down.
        self._seen_domains |= {domain.lower() for domain in pool.uid_domains.values() if domain}
        only = min(self._seen_domains) if len(self._seen_domains) == 1 else None
        path = settings.service.proxy_secret_file
        try:
            secret = read_secret(path).encode() if path else None
        except Unreadable:
            secret = None
        self._known = settings.service, secret, settings.users.domain if settings.users else only

    def viewer(self, request: Incoming) -> Viewer:
        """Raises Refusal if the request names a user, and cannot be believed."""
        service, secret, domain = self._known
        if not service.user_header:
            return OPERATOR
        if secret and _has(request, "Authorization", b"Bearer " + secret):
            return OPERATOR
        if not any(names := request.header(service.user_header)):
            return Viewer()
        if doubt := _doubt(request, service, secret):
            raise Refusal(403, f"the header {service.user_header} is believed only from the proxy: {doubt}")
        if len(names) > 1:
            raise Refusal(400, f"the header {service.user_header} came twice; the proxy must replace it")
        try:
            name = names[0].decode()
        except UnicodeDecodeError:
            raise Refusal(400, f"the header {service.user_header} must be in UTF-8") from None
        user = name if "@" in name else domain and f"{name}@{domain}"
        return Viewer(name=name, user=user and canonical(user), sees_all=name in service.operators)


def _has(request: Incoming, header: str, value: bytes) -> bool:
    return any(hmac.compare_digest(each, value) for each in request.header(header))


def _doubt(request: Incoming, service: ServiceSettings, secret: bytes | None) -> str:
    if not service.proxy_secret_file:
        return "" if is_loopback(request.address) else "one on another host needs [service] proxy_secret_file"
    if not secret:
        return "the service cannot use [service] proxy_secret_file; run `provisioner check`"
    return "" if _has(request, SECRET_HEADER, secret) else f"it must send the secret as {SECRET_HEADER}"


def operator_headers(service: ServiceSettings) -> dict[str, bytes]:
    """What a command sends in order to see everything. Raises Unreadable."""
    if service.proxy_secret_file:
        return {"Authorization": f"Bearer {read_secret(service.proxy_secret_file)}".encode()}
    return (
        {service.user_header: service.operators[0].encode()}
        if service.user_header and service.operators
        else {}
    )


def findings(service: ServiceSettings) -> Iterator[Finding]:
    """For `check`."""
    if service.proxy_secret_file:
        try:
            read_secret(service.proxy_secret_file)
            yield Finding("[service] proxy_secret_file")
        except Unreadable as error:
            yield Finding("[service] proxy_secret_file", str(error))
    elif service.listen and service.user_header:
        yield Finding(
            "[service] user_header",
            "it is believed from every process on this host, whoever runs it, and from no other host",
            f"set proxy_secret_file, and let the proxy send that secret as {SECRET_HEADER}; {_NEW_SECRET}",
            warning=True,
        )
    elif service.listen and not is_loopback(service.listen.rpartition(":")[0]):
        yield Finding(
            "[service] listen",
            f"anybody who can reach {service.listen} sees all users' jobs and usage, and pilots' logs",
            "listen on 127.0.0.1, or put a proxy in front and set user_header; see docs/access.md",
            warning=True,
        )
