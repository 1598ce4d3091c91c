"""Situations for the tests of planning, in which a test sets every pilot and job."""

import json
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path

from engines import Replay
from provisioner.accounting import Accounting
from provisioner.backend import make_backend
from provisioner.config.loading import validate
from provisioner.model import (
    Cause,
    Ending,
    Fit,
    Group,
    JobClass,
    Observation,
    Pilot,
    PoolView,
    Queue,
    Shape,
    Slot,
    SlotAd,
    Snapshot,
    State,
    Verdict,
)
from provisioner.reasons import Kind, wording_of

SMALL, BIG = Shape(1, 1024, 1024), Shape(8, 8192, 8192)
AD = SlotAd("ad", {}, frozenset())


@cache
def _configure(text):
    scaling, tables = json.loads(text)
    backends = {name: {"type": "kubernetes", **table} for name, table in tables.items()}
    document = {
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "x", "job_images": [r"docker\.io/.*"]},
        "scaling": scaling,
    }
    document["users"] = {"schedds": "ap", "domain": "lab"}
    settings = validate(document | {"backends": backends}, Path("x"))
    return settings, [flavor for name in backends for flavor in make_backend(settings, name).flavors()]


class Scene:
    """The engine with a backend `b`, and any `others`. Its pilots are of the first flavor by default."""

    def __init__(self, scaling=None, others=None, **backend):
        self.settings, self.flavors = _configure(
            json.dumps([scaling or {}, {"b": backend, **(others or {})}])
        )
        self.flavor = self.flavors[0].id
        self.now = datetime(2027, 1, 5, 12, tzinfo=UTC).timestamp()  # a Tuesday
        self.pilots, self.slots, self.classes, self.ceilings = {}, {}, {}, ()
        self.cannot_drain = Observation.cannot_drain
        self.accounting = Accounting()
        self._names = count()
        self.restart()

    def restart(self):
        self._service = Replay(self.settings)

    def jobs(self, number, shape=SMALL, key=None, submitter="", **fit):
        key = key or str(shape)
        fit = Fit(**{"verdict": Verdict.YES, "need": shape, "shape": shape, **fit})
        fits = {flavor.id: fit for flavor in self.flavors}
        self.classes[key] = JobClass(key, number, "ap", first_job="1.0", submitter=submitter, fits=fits)

    def add(self, number=1, shape=SMALL, age=0, flavor=None, **fields):
        fields = {
            "revision": self.settings.policy(flavor or self.flavor).revision,
            "job_class": str(shape),
            "drainable": True,
            **fields,
        }
        group = Group(*(flavor or self.flavor), shape)
        added = [
            Pilot(f"p{next(self._names):03}", group, created=self.now - age, **fields) for _ in range(number)
        ]
        self.pilots |= {pilot.name: pilot for pilot in added}
        return [pilot.name for pilot in added]

    def running(self, number=1, shape=SMALL, age=600, slot=None, **fields):
        names = self.add(number, shape, age, state=State.STARTING, started=self.now - age, **fields)
        self.slots |= dict.fromkeys(names, slot or Slot(AD, Shape(), running=1, jobs_started=1))
        return names

    def ended(self, number, cause, age=0, lived=0, jobs_run=None, busy=0, **fields):
        ending = Ending(cause, self.now - age, "why", jobs_run, busy)
        started = self.now - age - lived
        return self.add(number, age=age + lived, state=State.ENDED, started=started, ending=ending, **fields)

    def cycle(self, after=0, pool=None, queue=None, sources=(), **fields):
        self.now += after
        queues = (replace(Queue("ap", self.now, tuple(self.classes.values())), **(queue or {})),)
        backends = {
            name: Observation(
                tuple(flavor for flavor in self.flavors if flavor.backend == name),
                tuple(pilot for pilot in self.pilots.values() if pilot.group.backend == name),
                self.ceilings if name == "b" else (),
                cannot_drain=self.cannot_drain,
            )
            for name in self.settings.backends
        }
        snapshot = Snapshot(
            self.now,
            queues,
            PoolView(dict(self.slots), accounting=self.accounting, **(pool or {})),
            backends,
            **fields,
        )
        cycle = self._service.step(snapshot, sources)
        self.snapshot, self.evidence, self.plan = cycle.snapshot, cycle.evidence, cycle.plan
        self._check()
        return self

    def _check(self):
        """What is true of every plan."""
        assert self.reasons.total() == sum(each.count for each in self.classes.values())
        for job_class, jobs, group, why in self.plan.waiting:
            assert jobs > 0 and isinstance(why.reason, str) and isinstance(why.detail, str)
            if wording_of(why.reason).kind in (Kind.COMING, Kind.LIMITED):
                assert group.flavor_id in job_class.fits
        for pilot, reserve, *_ in self.plan.grants:
            assert (pilot.name, pilot.revision) == ("", self.settings.policy(pilot.group.flavor_id).revision)
            job_class = self.classes.get(pilot.job_class)
            fit = job_class.fits[pilot.group.flavor_id] if job_class else Fit(Verdict.YES)
            assert (pilot.gpu_models, reserve) == (fit.gpu_models, fit.reserve)
            assert pilot.made_for == fit.made_for or not job_class
            assert pilot.first_job == (job_class.first_job if job_class else pilot.job_class)
        granted = Counter(grant.pilot.group for grant in self.plan.grants)
        assert granted.keys() <= self.plan.groups.keys()
        for group, row in self.plan.groups.items():
            assert row.granted == granted[group] <= row.wanted > 0
            assert (row.why is None) == (row.granted == row.wanted)

    def change(self, key=str(SMALL), **fields):
        """Changes a job class."""
        self.classes[key] = replace(self.classes[key], **fields)

    @property
    def rows(self):
        """The waiting jobs: their number, the flavor's name, the reason and the detail."""
        return [(jobs, group and group.flavor, *why) for _, jobs, group, why in self.plan.waiting]

    @property
    def granted_on(self):
        """By the flavor's name."""
        return Counter(grant.pilot.group.flavor for grant in self.plan.grants)

    @property
    def granted(self):
        return Counter(grant.pilot.group.shape for grant in self.plan.grants)

    @property
    def reasons(self):
        return sum((Counter({each.why.reason: each.jobs}) for each in self.plan.waiting), Counter())

    @property
    def granted_to(self):
        """By submitter."""
        return Counter(self.classes[grant.pilot.job_class].submitter for grant in self.plan.grants)

    @property
    def wanted(self):
        return sum(row.wanted for row in self.plan.groups.values())

    def details(self, reason):
        return [each.why.detail for each in self.plan.waiting if each.why.reason == reason]

    def launch(self, **fields):
        """Queues the pilots that the last plan granted."""
        for pilot in (grant.pilot for grant in self.plan.grants):
            about = {"job_class": pilot.job_class, "purpose": pilot.purpose, "made_for": pilot.made_for}
            self.add(1, pilot.group.shape, flavor=pilot.group.flavor_id, **about | fields)

    def stuck(self, number, age=0, **fields):
        fields |= {"state": State.STARTING, "placed": self.now - age, "stuck": True, "detail": "ErrImagePull"}
        return self.add(number, age=age, **fields)

    def remove(self):
        """Carries out the last plan's removals."""
        for each in self.plan.removals:
            del self.pilots[each.pilot.name]

    def drain(self):
        """Stores the last plan's requests to drain. Returns the reason of each, by the pilot's name."""
        for pilot, reason in self.plan.drains:
            self.pilots[pilot.name] = replace(self.pilots[pilot.name], drain=reason)
        return {pilot.name: reason for pilot, reason in self.plan.drains}

    def removed(self, reason):
        return {each.pilot.name for each in self.plan.removals if each.reason == reason}


def proven(others=None, **backend):
    """No ramp limits it."""
    scene = Scene({"first_burst": 1000}, others, **backend)
    scene.ended(1, Cause.IDLE, jobs_run=1, busy=9000, job_class="")
    return scene


def one_of_many_started(shape=SMALL, **scaling):
    """The first of 5,001 jobs has just started, on a pilot that was launched for it a minute ago."""
    scene = Scene(scaling)
    scene.jobs(5001, shape)
    [name] = scene.running(1, shape, age=0, slot=Slot(AD, shape))
    scene.cycle().now += 60
    scene.slots[name] = Slot(AD, Shape(), 1, 1, claims=((scene.now - 3, shape),))
    scene.jobs(5000, shape)
    return scene
