"""Who is blamed for a slow evaluation, with real workers, and whose classes are evaluated first."""

import asyncio
import os
import signal
import time
from types import SimpleNamespace

import pytest

from provisioner.model import Fit, Flavor, JobClass, Queue, Shape, SlotTemplate, Verdict
from provisioner.pool import match_cache
from provisioner.pool.access import Access
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.match_cache import MatchCache
from provisioner.pool.workers import Overdue, Workers

FLAVORS = [FlavorDescription(Flavor("b", "f", Shape(8, 8192, 8192)), SlotTemplate({"requirements": "true"}))]


def job_class(name, requirements="true", submitter="alice"):
    ad = f'[Name = "{name}"; RequestCpus = 1; Requirements = {requirements}]'
    return JobClass(name, 1, ad=ad, submitter=submitter)


async def blocked(cache, *classes, wait_timeout=None):
    [queue] = await cache.attach([Queue("ap", 0, classes)], FLAVORS, wait_timeout)
    return {each.key: each.blocked for each in queue.classes}


def with_workers(test):
    async def run():
        workers = Workers(Access())
        try:
            return await test(workers)
        finally:
            await workers.close()

    return asyncio.run(run())


def test_a_class_that_takes_too_much_cpu_is_set_aside_and_the_next_is_evaluated(monkeypatch):
    monkeypatch.setattr(match_cache, "CPU_LIMIT", 0.3)
    slow = "true"
    for _ in range(7):
        slow = f"countMatches({slow}, {{{', '.join(['[a = 1]'] * 30)}}}) > 0"
    found = with_workers(
        lambda workers: blocked(MatchCache(workers), job_class("slow", slow), job_class("b"))
    )
    assert found == {"slow": ("set_aside", "evaluating it took over 0.3 s of CPU"), "b": None}


def test_a_blocked_event_loop_makes_no_call_late():
    async def test(workers):
        pid = await workers.call(60, os.getpid)
        # The request is longer than a pipe holds, so the worker can only answer after the block.
        asyncio.get_running_loop().call_soon(time.sleep, 2.2)
        assert await workers.call(2, len, bytes(10**6)) == 10**6
        assert await workers.call(60, os.getpid) == pid

    with_workers(test)


def test_frozen_workers_are_replaced_and_no_class_is_blamed(monkeypatch):
    monkeypatch.setattr(match_cache, "WORKER_TIMEOUT", 0.2)

    async def test(workers):
        for pid in await asyncio.gather(workers.call(60, os.getpid), workers.call(60, os.getpid)):
            os.kill(pid, signal.SIGSTOP)
        return await blocked(MatchCache(workers), job_class("a"))

    assert with_workers(test) == {"a": None}


@pytest.mark.parametrize(("deaths", "reason"), [(1, None), (2, "set_aside")])
def test_a_class_is_blamed_only_if_two_workers_die_on_it(deaths, reason):
    tries = []

    async def stream(timeout, store, *_):
        tries.append(timeout)
        if len(tries) <= deaths:
            raise Overdue("the worker process died")
        store(([Fit(Verdict.YES)], 0))

    cache = MatchCache(SimpleNamespace(stream=stream, replace_all=lambda: None))
    why = asyncio.run(blocked(cache, job_class("a")))["a"]
    assert (tries, why and why.reason) == ([match_cache.WORKER_TIMEOUT, match_cache.RETRY_TIMEOUT], reason)


class SlowForAlice:
    """Stands in for the workers. Each of Alice's classes takes a whole batch's time."""

    def __init__(self):
        self.order = ""

    async def stream(self, timeout, store, function, jobs, *_):
        await asyncio.sleep(0)
        for ad, _ in jobs:
            self.order += (who := "a" if "alice" in ad else "b")
            store(([Fit(Verdict.NO)], match_cache.BATCH_SECONDS if who == "a" else 0.001))
            if who == "a":
                return


ALICE = [job_class(f"alice{number}") for number in range(300)]
BOB = [job_class(f"bob{number}", submitter="bob") for number in range(50)]


def test_submitters_share_the_time_of_the_worker():
    workers = SlowForAlice()
    asyncio.run(blocked(MatchCache(workers), *ALICE, *BOB))
    assert workers.order == "a" + "b" * 50 + "a" * 299


def test_a_new_class_is_evaluated_in_its_first_cycle_behind_another_submitters_backlog():
    async def test():
        cache = MatchCache(SlowForAlice())
        await blocked(cache, *ALICE, wait_timeout=0)
        found = await blocked(cache, *ALICE, *BOB, wait_timeout=60)
        await cache.task
        return found

    found = asyncio.run(test())
    assert not any(found[each.key] for each in BOB)
    assert found[ALICE[-1].key] == ("not_evaluated", "")
