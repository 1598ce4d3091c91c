"""The service's two large queries, with nothing done to their replies. Runs in a worker."""

import time

import classad2
import htcondor2

from provisioner.pool import collector, schedd


def queries(
    address: str, location: collector.Schedd, question: schedd.Question, asked: frozenset[str]
) -> float:
    began = time.monotonic()
    slots = htcondor2.Collector(address).query(
        htcondor2.AdType.Startd, *collector.slot_query("default", asked)
    )
    classes = htcondor2.Schedd(classad2.ClassAd(location.ad)).query(
        schedd.IDLE, question.projection, opts=htcondor2.QueryOpt.GroupBy
    )
    took = time.monotonic() - began
    assert slots and classes
    return took
