"""Credentials that are replaced while the service runs."""

from lab import host, node
from lab.cluster import RBAC
from lab.host import wait_for


def test_rotated_credentials_are_picked_up_and_short_lived_ones_are_warned_of(
    sandbox, pool, namespace, service
):
    def token(identity, seconds):
        return pool.condor("condor_token_create", "-identity", f"{identity}@lab", "-lifetime", str(seconds))

    def unread():
        return {source["kind"] for source in service.status()["sources"] if not source["ok"]}

    def warned(text):
        return any(text in warning for warning in service.status()["warnings"])

    token_file = sandbox.folder / "read.token"
    host.write_secret(token_file, token("provisioner", 3600))
    namespace.set_token(token("pilot", 3600))
    service.configure(
        {
            "service": {"leader_election": "lab"},
            "pool": {"token_file": str(token_file)},
            "pilot": {"image": "none"},
            "backends": {"lab": {"node_selector": {"no": "node"}}},
        }
    ).start()
    wait_for(lambda: warned("the pilots' token expires") and warned("token_file expires"), "both warnings")

    # The pool stops accepting the old token, and the cluster the old account.
    pool.reconfigure({"DENY_READ": "provisioner@lab"})
    namespace.delete("ServiceAccount", "pilot-provisioner")
    wait_for(lambda: {"collector", "backend"} <= unread(), "the old credentials to be refused")

    namespace.apply(RBAC.read_text())
    host.write_secret(namespace.kubeconfig, node.kubeconfig(namespace.account_token(), namespace.name))
    host.write_secret(token_file, pool.token("successor", "READ"))
    pool.submit("executable = /bin/true\nqueue")
    wait_for(namespace.pods, "a launch with the new credentials")
    wait_for(lambda: not unread() and not warned("token_file"), "all to be well")
    assert service.process.poll() is None
