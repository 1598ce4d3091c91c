"""deploy/nginx.conf in a real nginx, in front of the real routes."""

import contextlib
import socket
import subprocess
from dataclasses import replace

import pytest
import requests
from typer.testing import CliRunner

from cycles import Script, jobs, served
from lab.host import wait_for
from paths import ROOT
from provisioner.cli import app

SECRET = "0123456789abcdef"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    service = {"user_header": "X-Forwarded-User", "operators": ["olga@example.org"]}
    return Script(service=service | {"proxy_secret_file": str(tmp_path / "secret")})


@pytest.fixture
def server(script):
    with served(script) as server:
        yield server


@contextlib.contextmanager
def nginx(folder, server, prefix):
    """Only the example's addresses and paths are changed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = (ROOT / "deploy/nginx.conf").read_text()
    for old, new in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "http://127.0.0.1:9410": server.url,
        "/etc/nginx/provisioner": str(folder),
        "location /pilots/": f"location {prefix}",
    }.items():
        assert old in example
        example = example.replace(old, new)
    temporary = "".join(f"{name}_temp_path {folder};" for name in TEMPORARY)
    main = (
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {temporary}"
    )
    (folder / "nginx.conf").write_text(f"{main}\n{example}}}")
    (folder / "secret.conf").write_text(f"proxy_set_header X-Proxy-Secret {SECRET};")
    (folder / "htpasswd").write_text("".join(f"{name}:{{PLAIN}}pw\n" for name in ("olga", "alice", "jürgen")))
    certificate = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", "key.pem", "-out", "certificate.pem"]
    subprocess.run(["openssl", *certificate.split(), *files], cwd=folder, check=True, capture_output=True)
    with subprocess.Popen(["/usr/sbin/nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_for(lambda: process.poll() is not None or (folder / "pid").exists(), "nginx")
            assert process.poll() is None
            yield f"https://127.0.0.1:{port}{prefix}"
        finally:
            process.kill()


@pytest.mark.parametrize("prefix", ["/pilots/", "/"])
def test_the_example_logs_people_in_and_passes_on_no_forged_name(
    script, server, tmp_path, monkeypatch, prefix
):
    names = [f"{name}@example.org" for name in ("alice", "bob", "jürgen")]
    server.show(script.next([replace(jobs(2, name), submitter=name) for name in names]))
    with nginx(tmp_path, server, prefix) as url, requests.Session() as session:
        session.trust_env, session.verify = False, str(tmp_path / "certificate.pem")

        def get(route, user, headers=None):
            return session.get(url + route, auth=user and (user.encode(), "pw"), headers=headers, timeout=30)

        def submitters(user, headers=None):
            return sorted(row["name"] for row in get("status", user, headers).json()["submitters"])

        assert [submitters(user) for user in ("olga", "alice", "jürgen")] == [names, names[:1], names[2:]]
        forged = dict.fromkeys(("X-Forwarded-User", "X_Forwarded_User"), "olga@example.org")
        assert submitters("alice", forged | {"X-Proxy-Secret": "guess"}) == names[:1]
        assert get("status", None, forged).status_code == get("status", "nobody").status_code == 401
        assert session.get(f"{server.url}/status", headers=forged).status_code == 403
        assert get("", "alice").content == server.routes.answer("/").body
        assert session.get(url.rstrip("/"), auth=("alice", "pw")).url == url
        assert len(get("status?pilots=all", "alice").json()["groups"]) == 1

        (tmp_path / "netrc").write_text("machine 127.0.0.1 login alice password pw")
        environment = {"NETRC": str(tmp_path / "netrc"), "REQUESTS_CA_BUNDLE": session.verify}
        for name, value in (environment | {"no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        text = CliRunner().invoke(app, ["status", "--url", url]).stdout
        assert "alice@example.org" in text and "bob" not in text
