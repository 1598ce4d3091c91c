"""Where the API server is, and how to sign in to it."""

import json
import os
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from provisioner.backend import BackendError, Deadline, time_left
from provisioner.files import Unreadable, read_text

IN_CLUSTER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
RENEW_EARLY = 60
RENEW_REFUSED_AFTER = 10  # so that wrong credentials are not renewed for every request
CHECK_EVERY = 0.05  # seconds between checks for changed files


class CredentialsError(BackendError):
    """Nothing was sent to the API server."""


@dataclass(frozen=True)
class Access:
    server: str
    tls: ssl.SSLContext  # connections are kept for as long as this is the same object
    authorization: str = field(default="", repr=False)  # the header's value
    namespace: str = ""  # used if the settings name none
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)  # None: as the environment says; empty: none


class Credentials(Protocol):
    def access(self, refused: Access | None = None) -> Access:
        """Called for each request, by many threads. `refused` has just been answered with 401."""


class FileCredentials:
    """A kubeconfig, or the pod's service account. Read again when a file changes or a token expires."""

    def __init__(self, kubeconfig: Path | None, context: str | None, timeout: float) -> None:
        self._kubeconfig, self._context, self._timeout = kubeconfig, context, timeout
        self._lock = threading.Lock()
        self._access: Access | None = None
        self._file_versions: dict[str, object] = {}
        self._read_at = self._checked_at = self._expires = 0.0

    def access(self, refused: Access | None = None) -> Access:
        with Deadline(self._timeout):
            if not self._lock.acquire(timeout=time_left()):
                raise CredentialsError("the credentials are still being read; does their plug-in hang?")
            try:
                if self._access is None or self._outdated(refused):
                    self._access = self._read()
                return self._access
            finally:
                self._lock.release()

    def _outdated(self, refused: Access | None) -> bool:
        if refused or time.monotonic() - self._checked_at >= CHECK_EVERY:
            if any(_file_version(path) != version for path, version in self._file_versions.items()):
                return True
            self._checked_at = time.monotonic()
        age = time.monotonic() - self._read_at
        if refused is self._access or time.time() > self._expires - RENEW_EARLY:
            return age > RENEW_REFUSED_AFTER or time.time() > self._expires
        return False

    def _read(self) -> Access:
        in_cluster = not (self._kubeconfig or self._context) and "KUBERNETES_SERVICE_HOST" in os.environ
        paths = str(self._kubeconfig or os.environ.get("KUBECONFIG") or Path("~/.kube/config").expanduser())
        try:
            if in_cluster and (IN_CLUSTER / "token").exists():
                paths = str(IN_CLUSTER)
                return self._make_access(_service_account())
            # The library writes embedded keys to files, because `ssl` reads keys only from files.
            with tempfile.TemporaryDirectory() as directory:
                return self._make_access(_run_reader(paths, self._context or "", directory))
        except (OSError, ValueError, Unreadable) as error:
            raise CredentialsError(f"kubeconfig {paths} cannot be used: {error}") from None

    def _make_access(self, found: dict[str, Any]) -> Access:
        if not str(found["host"]).startswith(("https://", "http://")):
            raise ValueError("its cluster has no `server` that begins with https://")
        authorization = (found.get("token") or "").strip()
        if not (authorization.isascii() and authorization.isprintable()):
            raise ValueError("its token has a line break or another invalid character in it")
        tls = ssl.create_default_context(cafile=found.get("ssl_ca_cert"))
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the CAs of many older clusters fail it
        if found.get("verify_ssl") is False:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if found.get("cert_file"):
            tls.load_cert_chain(found["cert_file"], found["key_file"], password="")
        self._file_versions = {path: _file_version(path) for path in found["files"]}
        self._read_at, self._expires = time.monotonic(), found.get("expires") or float("inf")
        namespace = found["namespace"] or ""
        return Access(
            found["host"], tls, authorization, namespace, found.get("tls_server_name"), found.get("proxy")
        )


def _file_version(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _service_account() -> dict[str, Any]:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return {
        "host": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "token": "Bearer " + read_text(IN_CLUSTER / "token"),
        "ssl_ca_cert": str(IN_CLUSTER / "ca.crt"),
        "namespace": read_text(IN_CLUSTER / "namespace").strip(),
        "proxy": "",  # the pod's proxy variables are for servers outside its cluster
        "files": [str(IN_CLUSTER / "token"), str(IN_CLUSTER / "ca.crt")],
    }


def _run_reader(paths: str, context: str, directory: str) -> dict[str, Any]:
    if not any(Path(path).expanduser().exists() for path in paths.split(os.pathsep) if path):
        raise ValueError("there is no such file; set `kubeconfig` to the right path")
    script = Path(__file__).with_name("read_kubeconfig.py")
    with subprocess.Popen(
        [sys.executable, "-P", script, paths, context, directory],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as reader:
        try:
            output, errors = reader.communicate(timeout=time_left())
        except subprocess.TimeoutExpired:
            os.killpg(reader.pid, signal.SIGKILL)
            raise ValueError("it was not read in time; does its credential plug-in hang?") from None
    if reader.returncode:
        raise ValueError(" ".join(errors.decode(errors="replace").split())[-500:])
    found: dict[str, Any] = json.loads(output)
    return found
