"""The wheel's unit files, under a booted systemd on a host that has no procps."""

import base64
import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import tomlkit
from queues import (
    backend,
    jobs,
    let_cycles_pass,
    pilots,
    wait_for_history,
    wait_for_readings,
    wait_for_reasons,
)

from lab import host, node, recipe, release
from lab.access_point import JUPYTER
from lab.daemons import new_port
from lab.host import CHECKOUT, LabError, wait_for
from lab.machine import SMALLEST, booted
from lab.service import merge

FILES = "/opt/pilot-provisioner/share/pilot-provisioner"
# To save a download, the libraries are those of the tests. `make install-check` installs them with pip.
INSTALL = f"""
/mnt/python/bin/python -m venv --without-pip /opt/pilot-provisioner
echo /mnt/libraries >"$(echo /opt/pilot-provisioner/lib/*/site-packages)/libraries.pth"
/opt/pilot-provisioner/bin/python -m pip install --no-index --no-deps --ignore-installed /mnt/wheel/*.whl
install -D /dev/null /usr/local/bin/provisioner
ln -sf /opt/pilot-provisioner/bin/provisioner /usr/local/bin/
useradd --system --user-group --no-create-home --shell /usr/sbin/nologin pilot-provisioner
install -m 644 {FILES}/systemd/*.service /etc/systemd/system/
"""


@pytest.fixture
def machine(sandbox):
    wheel = sandbox.folder / "wheel"
    host.run(
        sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={wheel}", cwd=CHECKOUT
    )
    libraries = Path(sysconfig.get_path("purelib"))
    shared = {"/mnt/python": JUPYTER.path(), "/mnt/libraries": libraries, "/mnt/wheel": wheel}
    with booted(sandbox.folder / "machine", SMALLEST.path(), shared) as machine:
        machine.run(INSTALL)
        yield machine
        print(machine.journal())  # shown if the test failed


class Unit:
    """A service of the sandbox, with its files where its unit expects them."""

    def __init__(self, machine, name, service, pool, namespace):
        self.machine, self.name, self.service, self.folder = machine, name, service, f"/etc/{name}"
        machine.run(f"install -d -m 750 -g pilot-provisioner {self.folder}")
        kubeconfig = json.loads(namespace.kubeconfig.read_text())
        authority = base64.b64encode(node.CA_FILE.read_bytes()).decode()
        kubeconfig["clusters"][0]["cluster"] = {
            "server": node.API_SERVER,
            "certificate-authority-data": authority,
        }
        self.install("kubeconfig", json.dumps(kubeconfig))
        self.install("read.token", pool.read_token_file.read_text())
        service.configure({"pool": {"token_file": "read.token"}} | backend(kubeconfig="kubeconfig"))
        self.write()

    def install(self, name, text):
        self.machine.run(
            f"cat >/new; install -m 640 -g pilot-provisioner /new {self.folder}/{name}", input=text
        )

    def write(self, changes=None):
        """The first settings, with these changes."""
        self.install("provisioner.toml", tomlkit.dumps(merge(self.service.settings, changes or {})))

    def systemctl(self, verb):
        self.machine.run(f"systemctl {verb} {self.name}")

    def show(self, *properties):
        return self.machine.show(self.name, *properties)

    def log(self):
        return self.machine.journal(self.name)

    def fails(self, verb, message):
        before = self.log().count(message)
        with pytest.raises(LabError, match="failed"):
            self.systemctl(verb)
        wait_for(lambda: self.log().count(message) > before, f"the journal to say {message!r}")

    def reload(self, changes=None):
        before = self.log().count("reloaded the settings")
        self.write(changes)
        self.systemctl("reload")
        wait_for(lambda: self.log().count("reloaded the settings") > before, "the reload")

    def keep_credentials_for_root(self, drop_ins):
        self.machine.run(f"""
            install -D -m 644 -t /etc/systemd/system/{drop_ins} {FILES}/systemd/credentials.conf
            chmod 600 {self.folder}/{{read.token,kubeconfig}}
            systemctl daemon-reload""")

    def command(self, line):
        return json.loads(self.machine.run(f"provisioner {line} --json -c {self.folder}/provisioner.toml"))


def test_the_units_run_reload_restart_and_stop(sandbox, machine, pool, namespace, service):
    assert not machine.path("/bin/kill").exists()
    assert machine.run("systemd-analyze verify --man=no pilot-provisioner{,@two}.service 2>&1") == ""
    main = Unit(machine, "pilot-provisioner", service, pool, namespace)
    main.systemctl("start")
    assert service.get("/healthz").ok  # `start` has waited for it
    machine.run(
        "systemd-analyze security --offline=true --threshold=20 /etc/systemd/system/pilot-provisioner.service"
    )
    [pid] = main.show("MainPID")
    status = machine.path(f"/proc/{pid}/status").read_text()
    assert all(line in status for line in ("NoNewPrivs:\t1", "Seccomp:\t2", "CapBnd:\t0000000000000000"))
    assert "Uid:\t0" not in status

    main.reload(backend(paused=True))
    pool.submit(jobs())
    wait_for_reasons(service, paused=1)

    # Neither of these files pauses the backend, and neither takes effect.
    main.write(backend(quota={"pilot": 3}))
    main.fails("reload", "did you mean `pilots`")
    main.write({"service": {"name": "other"}})
    main.fails("reload", "[service] name: changing it takes a restart")
    let_cycles_pass(service, 2)
    wait_for_reasons(service, paused=1)
    assert (main.show("ActiveState", "MainPID"), pilots(namespace)) == (["active", pid], [])

    # It comes back after kill -9, now with credentials that only root can read.
    main.write(backend(paused=True))
    main.keep_credentials_for_root("pilot-provisioner.service.d")
    machine.run(f"kill -9 {pid}")
    wait_for(lambda: main.show("NRestarts", "SubState") == ["1", "running"], "the restart")
    wait_for_reasons(service, paused=1)
    main.write(backend(quota={"pilot": 3}))
    main.fails("reload", "did you mean `pilots`")
    main.reload()
    wait_for_history(pool, 1)

    second = run_an_instance(sandbox, machine, main)

    def users(unit):
        return {row["user"] for row in unit.command("report")["rows"]}

    wait_for(lambda: "alice@lab" in users(main), "the job to be in the ledger")
    assert users(second) == set()
    assert machine.run("find /var/lib/pilot-provisioner* ! -user pilot-provisioner") == ""
    assert all(source["ok"] for source in wait_for_readings(service)["sources"] if source["kind"] == "ledger")

    for unit in (main, second):
        unit.systemctl("stop")
        assert unit.show("ActiveState", "Result") == ["inactive", "success"]
        assert "Traceback" not in unit.log()
    assert machine.run("find /proc -maxdepth 1 -user pilot-provisioner -ignore_readdir_race") == ""

    second.write({"pool": {"collectors": []}})
    second.fails("start", "[pool] collectors")
    assert second.show("SubState", "ExecMainStatus") == ["failed", "2"]  # and not "auto-restart"

    # The last release's unit, on a host that has /bin/kill.
    shutil.copy(recipe.NODE.path() / "usr/bin/busybox", machine.path("/bin/kill"))
    shutil.copy(release.source() / "systemd/pilot-provisioner.service", machine.path("/etc/systemd/system"))
    machine.run("systemctl daemon-reload")
    assert main.show("StateDirectory") == [""]
    main.systemctl("start")
    main.reload(backend(paused=True))
    wait_for_readings(service)


def run_an_instance(sandbox, machine, main):
    """For another pool, beside the main unit."""
    pool = sandbox.pool()
    namespace = sandbox.namespace(pool)
    service = sandbox.service(pool, namespace)
    service.settings["service"] |= {"name": "two", "listen": f"127.0.0.1:{new_port()}"}
    unit = Unit(machine, "pilot-provisioner@two", service, pool, namespace)
    unit.keep_credentials_for_root("pilot-provisioner@.service.d")

    unit.write({"service": {"listen": main.service.settings["service"]["listen"]}})
    unit.fails("start", "change [service] listen")
    unit.systemctl("stop")

    unit.write()
    unit.systemctl("start")
    unit.reload(backend(paused=True))
    pool.submit(jobs(2), user="bob")
    wait_for_reasons(service, paused=2)
    assert pool.address in {source["name"] for source in unit.command("status")["sources"]}
    found = {row["subject"]: row["result"] for row in unit.command("check")["checks"]}
    assert found["ledger /var/lib/pilot-provisioner@two/ledger.db"] == "ok"
    return unit
