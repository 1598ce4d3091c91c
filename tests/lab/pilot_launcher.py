"""Starts pilots through the Kubernetes backend, with no service, and reads what becomes of them."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import classad2

from lab import images
from lab.daemons import DOMAIN
from lab.host import wait_for
from lab.service import backend_settings, merge
from provisioner.backend import Launch, backend_class, read_exit_record
from provisioner.config.loading import validate
from provisioner.model import Group, MadeFor, Pilot, Shape
from provisioner.pilot import program, slot_template

SMALL = Shape(1, 512, 256)


def job(script, **commands):
    """A submit file for a shell command that has no single quote."""
    commands = {"request_memory": "128M", "request_disk": "16M", **commands}
    count = commands.pop("queue", 1)
    lines = [f"{name} = {value}" for name, value in commands.items()]
    arguments = script.replace('"', '""')
    return "\n".join(["executable = /bin/sh", f"arguments = \"-c '{arguments}'\"", *lines, f"queue {count}"])


def already_asked(program):
    """A `change` with which a pilot finds a request to drain when it starts."""
    env = {**program.env, program.drain_path_env: "/request"}
    return {"files": {**program.files, "/request": 'a "reason"\n'}, "env": env, "drain_path_env": ""}


class Launcher:
    def __init__(self, pool, namespace):
        self.pool, self.namespace = pool, namespace
        self.templates = {}

    def launch(self, name, shape=SMALL, *, change=None, **options):
        """`change` maps the program to the fields to replace in it."""
        cluster, launch = self.prepare(name, shape, **options)
        if change:
            launch = replace(launch, program=replace(launch.program, **change(launch.program)))
        try:
            cluster.launch(launch)
        finally:
            cluster.close()

    def prepare(
        self, name, shape=SMALL, *, pilot=None, backend=None, idle=600, above=None, wait=0, **made_for
    ):
        """`made_for` may have the jobs' `image`, and the `account` of their owner."""
        image, account = made_for.get("image", ""), made_for.get("account")
        base = {
            "pool": {"collectors": [self.pool.address]},
            "pilot": {"image": images.PILOT.load()},
            "backends": {"lab": backend_settings(self.namespace)},
        }
        if account:
            base["users"] = {"schedds": ".*", "domain": DOMAIN}
            base["backends"]["lab"]["flavors"] = {"own": {"as_user": True}}
        settings = validate(
            merge(base, {"pilot": pilot or {}, "backends": {"lab": backend or {}}}), Path("x")
        )
        cluster = backend_class("kubernetes")("lab", settings.backends["lab"], settings.service.name)
        [flavor] = cluster.flavors()
        user = f"{account.name}@{DOMAIN}" if account else ""
        one = Pilot(name, Group("lab", flavor.name, shape), made_for=MadeFor(image, user))
        told = program(
            settings, flavor, one, idle_timeout=idle, reserve_above=above, wait=wait, account=account
        )
        self.templates[name] = slot_template(settings, flavor, in_job_image=bool(image))
        return cluster, Launch(one, told)

    def drain(self, name, reason="operator"):
        with closing(self.prepare(name)[0]) as cluster:
            cluster.drain(next(pilot for pilot in cluster.observe().pilots if pilot.name == name), reason)

    def slot(self, name):
        """The partitionable slot's ad, once there is one."""

        def ads():
            if self._terminated(name):
                raise RuntimeError(f"{name} ended:\n{self.namespace.logs(name)}")
            return self.pool.slots(f'PilotName == "{name}" && PartitionableSlot')

        return wait_for(ads, f"the slot of {name}")[0]

    def ending(self, name):
        """The exit record, which the termination message and the output must agree on, and the exit code."""
        state = wait_for(lambda: self._terminated(name), f"{name} to end")
        log = self.namespace.logs(name)
        record = read_exit_record(state.get("message", ""), 0)
        assert record, log
        assert record == read_exit_record(log, 0), log
        assert self.pool.pilot_token_file.read_text().strip().split(".")[-1] not in log
        return record, state["exitCode"]

    def observed_ending(self, name):
        """How the backend says that a pilot ended."""
        with closing(self.prepare(name)[0]) as cluster:
            return wait_for(
                lambda: next((p.ending for p in cluster.observe().pilots if p.name == name), None),
                f"{name} to end",
            )

    def running(self, cluster):
        wait_for(lambda: self.pool.jobs(f"ClusterId == {cluster} && JobStatus == 2"), f"job {cluster} to run")

    def completed(self, cluster):
        """The ad of a job that has succeeded."""
        ad = wait_for(lambda: self.pool.history(f"ClusterId == {cluster}"), f"job {cluster} to end")[0]
        assert (ad["JobStatus"], ad.get("ExitCode")) == (4, 0), ad
        return ad

    def held(self, cluster):
        """The reason."""
        query = f"ClusterId == {cluster} && JobStatus == 5"
        return wait_for(lambda: self.pool.jobs(query), f"job {cluster} to be held")[0]["HoldReason"]

    def refused(self, cluster):
        """Wait until the negotiator has found no slot for a job."""
        query = f"ClusterId == {cluster} && JobStatus == 1 && LastRejMatchTime > 0"
        wait_for(lambda: self.pool.jobs(query), f"job {cluster} to be turned down")

    def _terminated(self, name):
        statuses = self.namespace.get("Pod", name)["status"].get("containerStatuses")
        return statuses and statuses[0]["state"].get("terminated")

    def disagreements(self, name):
        """The attributes whose real value, or expression, is not the template's."""
        self.slot(name)
        query = ("-long:new", "-constraint", f'PilotName == "{name}" && PartitionableSlot')
        real = classad2.ClassAd(self.pool.condor("condor_status", *query).strip().strip("{}"))
        return {
            key: (text, str(real.get(key)))
            for key, text in self.templates[name].attributes.items()
            if key not in real or _plain(real.lookup(key)) != _plain(classad2.ExprTree(text))
        }


def _plain(expression):
    """Its text, with the strings that travel as eval("...") written out, and lists in order."""
    quoted = r'eval\(("(?:[^"\\]|\\.)*")\)'
    text = re.sub(
        quoted, lambda found: str(classad2.ExprTree(classad2.ExprTree(found[1]).eval())), str(expression)
    )
    text = re.sub(r'^"\$CondorVersion: (\S+) .*', r"\1", text)  # the date is that of the build
    return sorted(text.strip('"').split(",")) if re.fullmatch(r'"[\w,]+"', text) else text
