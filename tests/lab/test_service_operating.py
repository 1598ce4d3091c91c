"""What an operator does: check, reload and stop."""

import json
import os
import shutil
import socket
from pathlib import Path

from queues import NOWHERE, backend, jobs, let_cycles_pass, pilots, settled_pilots, wait_for_reasons

from lab import node
from lab.daemons import new_port
from lab.host import wait_for


def failures(service, changes=None):
    """What `check` finds wrong, with its remedies."""
    before = service.settings
    result = service.configure(changes).command("check", "--json")
    service.settings = before
    failed = [row for row in json.loads(result.stdout)["checks"] if row["result"] == "failed"]
    assert result.returncode == (1 if failed else 0)
    assert all(row["remedy"] for row in failed)
    return "\n".join(f"{row['subject']}: {row['problem']}; {row['remedy']}" for row in failed)


def test_check_names_each_fault_with_its_remedy(sandbox, pool, namespace, service):
    assert failures(service) == ""

    forged = sandbox.folder / "forged.token"
    forged.write_text(pool.read_token_file.read_text().strip()[:-8] + "AAAAAAAA")
    found = failures(service, {"pool": {"token_file": str(forged)}} | backend(priority_class="no-such-class"))
    assert "did not accept our credentials" in found
    assert "condor_token_create" in found
    assert "no-such-class" in found

    dead = {"pool": {"collectors": [f"{node.ADDRESS}:{new_port()}"]}}
    found = failures(service, dead | backend(namespace="no-such-namespace"))
    assert "cannot connect" in found
    assert "no-such-namespace" in found

    found = failures(
        service, {"pool": {"token_file": "absent.token"}} | backend(kubeconfig="absent.kubeconfig")
    )
    assert "absent.token" in found
    assert "absent.kubeconfig" in found

    namespace.set_token(pool.token("pilot", "READ"))
    assert "ADVERTISE_STARTD" in failures(service)

    namespace.delete("Secret", "pilot-token")
    role = namespace.get("Role", "pilot-provisioner")
    role["rules"][0]["verbs"].remove("delete")
    namespace.patch("Role", "pilot-provisioner", {"rules": role["rules"]})
    found = wait_for(lambda: "delete" in (text := failures(service)) and text, "the right to go")
    assert "pilot-token" in found


def test_plan_fails_if_no_collector_or_no_backend_answers(pool, service):
    pool.submit(jobs(2))
    result = service.configure(backend(kubeconfig="absent")).command("plan", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["groups"][0]["reason"] == "backend_unread"
    pool.stop("collector")
    result = service.command("run", "--once")
    assert (result.returncode, "no collector and no backend answered" in result.stderr) == (1, True)


def test_under_systemd_it_notifies_reloads_and_stops_cleanly(sandbox, pool, namespace, service):
    credentials = sandbox.folder / "credentials"
    credentials.mkdir()
    shutil.copy(namespace.kubeconfig, credentials / "kubeconfig")
    (credentials / "read.token").write_bytes(
        f"\ufeff{pool.read_token_file.read_text().strip()} \r\n".encode()
    )
    service.configure({"pool": {"token_file": "read.token"}} | backend(**NOWHERE, kubeconfig="kubeconfig"))
    service.configure(backend(quota={"pilots": 1}))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(sandbox.folder / "notify"))
        manager.settimeout(120)

        def receive(message):
            while message not in (text := manager.recv(4096).decode()):
                assert "STOPPING" not in text
            return text

        told = {
            "NOTIFY_SOCKET": address,
            "WATCHDOG_USEC": "15000000",
            "CREDENTIALS_DIRECTORY": str(credentials),
        }
        service.start(env=os.environ | told)
        receive("READY=1")
        receive("WATCHDOG=1")
        receive("WATCHDOG=1")
        pool.submit(jobs(3))
        wait_for(lambda: pilots(namespace), "a pilot")

        service.reload(backend(quota={"pilots": 2, "pilot": 3}))
        receive("RELOADING=1")
        assert "refused" in receive("READY=1")
        let_cycles_pass(service, 2)
        assert "did you mean `pilots`" in service.log()
        assert "did you mean `pilots`" in service.status()["warnings"][0]
        assert len(pilots(namespace)) == 1

        service.reload(backend(quota={"pilots": 3, "pilot": None}) | {"pool": {"timeout": "30s"}})
        assert wait_for_reasons(service, pilot_on_its_way=3)["warnings"] == []
        settled_pilots(service, namespace, 3, cycles=1)
        receive("READY=1")  # the socket holds only a few messages

        # It stops while a query hangs, and takes its workers along.
        pool.schedd.freeze("schedd")
        let_cycles_pass(service, 2)
        workers = Path(f"/proc/{service.process.pid}/task/{service.process.pid}/children").read_text().split()
        assert workers
        assert service.stop() == 0
        receive("STOPPING=1")
    assert not [pid for pid in workers if Path(f"/proc/{pid}").exists()]
    assert "Traceback" not in service.log()
    assert pool.read_token_file.read_text().strip() not in service.log()
    assert len(pilots(namespace)) == 3
