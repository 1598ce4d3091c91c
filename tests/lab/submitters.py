"""Ways to submit with newer HTCondor than the lab's: conda-forge's condor_submit, and the Python bindings."""

import sys

import classad2

from lab import host
from lab.daemons import DOMAIN
from lab.pool import SUBMIT_DEFAULTS
from lab.recipe import Conda

TOOLS = {
    version: Conda(f"htcondor-{version}", (f"htcondor-utils {version}.*",))
    for version in ("24.0.10", "24.12.4", "25.7.2")
}

_WITH_BINDINGS = """
import sys, htcondor2
location = htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, sys.argv[1])
print(htcondor2.Schedd(location).submit(htcondor2.Submit(sys.stdin.read())).cluster())
"""


def _program(version):
    return TOOLS[version].path() / "bin" / "condor_submit"


def dry_run(version, text, folder):
    """The ad of the one job that this condor_submit makes, with its default settings and no schedd."""
    options = {"cwd": folder, "env": {"CONDOR_CONFIG": "/dev/null"}, "input": SUBMIT_DEFAULTS + text + "\n"}
    host.run(_program(version), "-dry-run", "job.ad", "-", **options)
    return classad2.parseOne((folder / "job.ad").read_text(), classad2.ParserType.Old)


def submit(version, pool, text):
    """Submits to the pool's first schedd, and returns the cluster id."""
    command = ("env", f"--chdir={pool.schedd.home()}", _program(version), "-terse")
    return int(pool.schedd.condor(*command, user="alice", input=SUBMIT_DEFAULTS + text + "\n").split(".")[0])


def submit_with_bindings(pool, text, folder):
    """Likewise, with the bindings that the service uses. They read their settings once for each process."""
    (folder / "tokens").mkdir(exist_ok=True)
    host.write_secret(folder / "tokens" / "alice", pool.token("alice", "READ", "WRITE"))
    settings = {
        "COLLECTOR_HOST": pool.address,
        "UID_DOMAIN": DOMAIN,
        "SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS",
        "SEC_TOKEN_DIRECTORY": str(folder / "tokens"),
    }
    env = {"CONDOR_CONFIG": "/dev/null", **{f"_CONDOR_{name}": value for name, value in settings.items()}}
    command = (sys.executable, "-c", _WITH_BINDINGS, pool.schedd.name)
    return int(host.run(*command, cwd=pool.schedd.home(), env=env, input=SUBMIT_DEFAULTS + text + "\n"))
