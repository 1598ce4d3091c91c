"""A stand-in for a schedd's queue and histories. HTCondor's own evaluator applies our constraints.

tests/lab/test_usage.py shows that a real schedd writes these attributes.
"""

import time

import classad2
import htcondor2

from provisioner.pool.collector import Schedd

SCHEDD = Schedd("ap1", "", '[MyAddress = "<127.0.0.1:9>"]', None)
OFF = "HISTORY undefined in remote configuration. No such related history to be queried."


class StandInSchedd:
    """Times are those of `time.time`, which a test may replace."""

    def __init__(self, monkeypatch, *, epochs=True):
        self.queue, self.records = {}, {"history": [], "epochs": [] if epochs else None}
        self.scanned = self.sent = 0  # records of its histories; ads of any kind
        self.error = None  # raised by each call in a worker
        monkeypatch.setattr(htcondor2, "Schedd", lambda _: self)

    def start(self, cluster, pilot, user="alice@x", **attributes):
        now = int(time.time())
        job = self.queue.setdefault(cluster, {"ClusterId": cluster, "ProcId": 0, "JobStartDate": now})
        if "JobCurrentStartDate" in job:
            job["JobLastStartDate"] = job["JobCurrentStartDate"]
        job.update(
            User=user, RemoteHost=f"slot1_1@{pilot}", JobCurrentStartDate=now, EnteredCurrentStatus=now
        )
        job.update(
            NumShadowStarts=job.get("NumShadowStarts", 0) + 1, CpusProvisioned=1, MemoryProvisioned=512
        )
        job.update(attributes)

    def evict(self, cluster):
        job, now = self.queue[cluster], int(time.time())
        self._append("epochs", job | {"EpochWriteDate": now})
        wall = now - job["JobCurrentStartDate"]
        job.update(
            LastRemoteHost=job.pop("RemoteHost"), LastRemoteWallClockTime=wall, EnteredCurrentStatus=now
        )
        job["RemoteWallClockTime"] = job.get("RemoteWallClockTime", 0) + wall

    def complete(self, cluster, **attributes):
        self.evict(cluster)
        self._append("history", self.queue.pop(cluster) | {"CompletionDate": int(time.time())} | attributes)

    def _append(self, kind, record):
        if self.records[kind] is not None:
            self.records[kind].append(record)

    async def call(self, function, *arguments, **_):
        if self.error:
            raise self.error
        return function(*arguments)

    def query(self, constraint, projection, **_):
        return self._select(
            self.queue.values(), constraint.replace("time()", str(int(time.time()))), projection
        )

    def history(self, *arguments):
        return self._scan(self.records["history"], *arguments)

    def jobEpochHistory(self, *arguments):
        return self._scan(self.records["epochs"], *arguments)

    def _scan(self, records, constraint, projection, match, since):
        if records is None:
            raise htcondor2.HTCondorException(OFF)
        found = []
        for record in reversed(records):
            self.scanned += 1
            if since is not None and since.eval(classad2.ClassAd(record)) is True:
                break
            found += self._select([record], constraint, projection)
            if len(found) == match:
                break
        return found

    def _select(self, jobs, constraint, projection):
        test = classad2.ExprTree(constraint)
        chosen = [job for job in jobs if test.eval(classad2.ClassAd(job)) is True]
        self.sent += len(chosen)
        return [classad2.ClassAd({name: job[name] for name in projection if name in job}) for job in chosen]
