"""The lab's image registry. It starts on first use, and ends with the lab."""

import base64
import json
import re
import socket
import tempfile
from pathlib import Path
from typing import Any

from lab import host, images, job_images, node, recipe
from lab.cluster import Namespace
from lab.host import RUN, wait_for

PORTS = (5000, 5001)
PUBLIC, PRIVATE = (f"{node.ADDRESS}:{port}" for port in PORTS)
"""Both have the same images. The second asks for a password."""
PATTERN = rf"({re.escape(PUBLIC)}|{re.escape(PRIVATE)})/.*"
"""For `job_images`."""
USER, PASSWORD = "lab", "lab-registry-password"
FOLDER = RUN / "registry"
CERTIFICATE = FOLDER / "trusted/registry.crt"
# Programs that are written in Go read every file in this folder.
TRUSTED_AT = "/etc/ssl/certs/lab-registry.crt"


def image(name: str, *, private: bool = False, tag: str = "1") -> str:
    """The full name of one of `job_images.BY_NAME`, pushed if need be. Its tags are "1" and "latest"."""
    start()
    with host.lock(f"registry-{name}"):
        if not (pushed := FOLDER / f"{name}.pushed").exists():
            with tempfile.TemporaryDirectory() as root:
                Path(root).chmod(0o755)
                settings = job_images.BY_NAME[name](Path(root))
                names = [f"{PUBLIC}/{name}:{each}" for each in ("1", "latest")]
                images.push(Path(root), settings, names, CERTIFICATE.parent)
            pushed.touch()
    return f"{PRIVATE if private else PUBLIC}/{name}:{tag}"


def trust(namespace: Namespace) -> dict[str, Any]:
    """Settings for a backend in this namespace, with which its pilots trust the registry's certificate."""
    start()
    body = {"metadata": {"name": "registry"}, "data": {"ca.crt": CERTIFICATE.read_text()}}
    namespace.apply({"apiVersion": "v1", "kind": "ConfigMap", **body})
    return {"volumes": [{"mount_path": TRUSTED_AT, "config_map": "registry", "sub_path": "ca.crt"}]}


def login(repository: str = "") -> str:
    """The text of Docker's config.json, for the private registry or for only one repository in it."""
    auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    return json.dumps({"auths": {f"{PRIVATE}/{repository}".rstrip("/"): {"auth": auth}}})


def add_pull_secret(namespace: Namespace, repository: str = "") -> str:
    """Returns its name."""
    body = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": login(repository)}}
    namespace.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "registry-login"}, **body})
    return "registry-login"


def start() -> None:
    program = recipe.REGISTRY.path() / "usr/bin/docker-registry"
    with host.lock("registry"):
        if not (FOLDER / "passwords").exists():
            _make_credentials()
        for port in (port for port in PORTS if not _listens(port)):
            settings = FOLDER / f"{port}.json"
            settings.write_text(json.dumps(_settings(port)))
            log = RUN / f"logs/registry-{port}.log"
            node.run("sh", "-c", f"setsid --fork {program} serve {settings} >>{log} 2>&1")
        wait_for(lambda: all(map(_listens, PORTS)), f"the registry (its logs are in {RUN / 'logs'})", 60)


def _make_credentials() -> None:
    CERTIFICATE.parent.mkdir(parents=True, exist_ok=True)
    node.run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-subj", "/CN=lab registry", "-addext", f"subjectAltName=IP:{node.ADDRESS}"),
        *("-keyout", FOLDER / "key", "-out", CERTIFICATE),
    )
    node.run("install", "-D", "--mode=644", CERTIFICATE, TRUSTED_AT)  # for containerd, and for Slurm's jobs
    bcrypt = node.run("perl", "-e", "print crypt(shift, shift)", PASSWORD, f"$2b$04${'.' * 22}")
    (FOLDER / "passwords").write_text(f"{USER}:{bcrypt}\n")


def _settings(port: int) -> dict[str, Any]:
    tls = {"certificate": str(CERTIFICATE), "key": str(FOLDER / "key")}
    auth = {"auth": {"htpasswd": {"realm": "lab", "path": str(FOLDER / "passwords")}}}
    return {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(FOLDER / "images")}},
        "http": {"addr": f"{node.ADDRESS}:{port}", "tls": tls},
        **(auth if port == PORTS[1] else {}),
    }


def _listens(port: int) -> bool:
    if not node.in_network():
        raise host.LabError("the registry is only in the lab's network: use `python -m lab run`")
    with socket.socket() as probe:
        return probe.connect_ex((node.ADDRESS, port)) == 0
