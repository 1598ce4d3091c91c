"""The service's two large queries, with nothing done to their replies. Runs in a worker."""

import time

import classad2
import htcondor2

from provisioner.pool import collector, schedd, slots


def queries(
    address: str, location: collector.Schedd, question: schedd.JobQuery, asked: frozenset[str]
) -> float:
    request = slots.Request("default", asked)
    began = time.monotonic()
    pilots = htcondor2.Collector(address).query(
        htcondor2.AdType.Startd, request.constraint, request.projection
    )
    classes = htcondor2.Schedd(classad2.ClassAd(location.ad)).query(
        schedd.IDLE, question.projection, opts=htcondor2.QueryOpt.GroupBy
    )
    took = time.monotonic() - began
    assert pilots and classes
    return took
